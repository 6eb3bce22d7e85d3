"""engine=command: a real llama-server through `ab`, the command line's grammar, and SGLang's metrics."""

import shutil
from pathlib import Path

import psutil
import pytest
from fake_nvml import FakeCard, fake_nvml
from stand_in import starts, survivors

from gratbench.arguments.overrides import read_overrides
from gratbench.config import Variant
from gratbench.engines.command import Command
from gratbench.load.metrics_page import parse_page
from gratbench.private.vault import revealed
from gratbench.runner import device
from gratbench.runner.compose import compose_jobs

SGLANG = "engine.command=python3 -m sglang.launch_server --model-path {model} --port {port}"


def engines(*overrides):
    configs = compose_jobs(read_overrides(["profile=cpu", "engine=command", *overrides], multirun=True))
    return [Command(Variant(c.profile, c.model, c.precision, c.kv_precision, c.engine)) for c in configs]


@pytest.mark.slow
@pytest.mark.timed
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on PATH")
def test_a_real_llama_server_goes_through_ab(cli, tiny_architecture, tmp_path):
    line = "engine.command=llama-server -m {model} --port {port} -np {slots} -c 512 -t 1 --metrics"
    model = [f"model.id={tiny_architecture}", "model.weights=random", "precision=q8_0"]
    load = [
        "stages=[serving]",
        "repeats=1",
        "serving.warmup=0",
        "serving.requests=1",
        "serving.concurrency=1",
    ]
    sweep = ["profile=cpu", "starts=3", "mlflow.enabled=false", "report.html=false"]
    sides = ["--a", "engine.slots=1", "--b", "engine.slots=2"]
    run = cli("ab", "engine=command", line, *model, *load, *sweep, "output_dir=ab", *sides)
    run.folder = tmp_path / "ab"
    slots = [(record["side"], record["details"]["command"][6]) for record in run.records]
    assert sorted(slots) == [("A", "1")] * 3 + [("B", "2")] * 3, run.out + run.err
    assert {record["metrics"]["server_output_tokens"]["value"] for record in run.records} == {16}
    assert all(record["environment"]["engine_version"] for record in run.records)
    assert "llama-server" not in [process.name() for process in psutil.Process().children(recursive=True)]


@pytest.mark.timed
def test_an_unknown_server_is_pinned_and_runs_again_only_if_trusted(gratbench_here, cli, engine):
    keys = [word for word in engine if not word.startswith("engine")]
    line = "engine.command=./vllm --port {port}"
    run = gratbench_here(*keys, "engine=command", line)
    assert run.record["status"] == "ok", run.record["reason"]
    assert run.record["variant"] == "vllm command"
    assert not survivors()

    assert cli("pin", run.folder).code == 0
    assert "./vllm --port 8000" in cli("rerun", "--local", "model", "--plan").out
    assert "add --trust" in cli("rerun", "--local", "model").err
    assert len(starts()) == 1


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("srv --split 3,1 --port={port}", ["srv", "--split", "3,1", "--port=7"]),
        ("srv {model} {port} --tp {tensor_parallel}", ["srv", "/my models", "7", "--tp", "1"]),
        ("PORT={port} NOTE='two words' srv", ["env", "PORT=7", "NOTE=two words", "srv"]),
        ("sh -c 'exec srv {model} {port} | tee log'", ["sh", "-c", "exec srv '/my models' 7 | tee log"]),
        ('srv {port} --json {"a": 1, "b": 2}', ["srv", "7", "--json", '{"a": 1, "b": 2}']),
        ("~/srv {port} --file=~/a", [f"{Path.home()}/srv", "7", f"--file={Path.home()}/a"]),
    ],
)
def test_the_placeholders_are_filled(line, words):
    (engine,) = engines(f"engine.command={line}")
    assert list(map(revealed, engine.command(Path("/my models"), 7))) == words


def test_a_server_that_leaves_a_card_of_its_layout_unused_fails(gratbench_here, engine, monkeypatch):
    monkeypatch.setattr(device, "require_torch_on_card", lambda _: None)
    keys = [word for word in engine if not word.startswith("engine")]
    command = ["engine=command", "engine.command=./vllm --port {port}", "engine.tensor_parallel=2"]
    with fake_nvml(FakeCard(uuid="GPU-used", pids=(1,)), FakeCard(uuid="GPU-unused")):
        run = gratbench_here(*keys, *command, "profile=gpu")
    assert "the server leaves card 1 unused" in run.record["reason"]


def test_a_command_may_quantize_the_model_itself(tiny_architecture):
    (engine,) = engines(f"{SGLANG} --quantization fp8", f"model.id={tiny_architecture}", "precision=fp8")
    assert engine.revision()


def test_commands_can_be_swept():
    swept = engines("engine.command=one --port {port},two --port {port}")
    assert [engine.served(ask=False) for engine in swept] == [("one", "unknown"), ("two", "unknown")]


def test_swept_commands_are_named_by_the_flags_that_differ(cli, tiny_architecture):
    line = "python3 -m sglang.launch_server --model-path other/model --port {port} --tp 3 --schedule-policy"
    swept = f"engine.command={line} lpm,{line} fcfs"
    run = cli("-m", "profile=gpu", "engine=command", f"model.id={tiny_architecture}", swept, "--plan")
    assert "serving sglang command tp3 command=--schedule-policy lpm" in run.out, run.err


@pytest.mark.parametrize(
    ("line", "speculates"),
    [
        ("srv {port} --speculative-algorithm EAGLE", True),
        ("llama-server --port {port} --spec-type ngram-simple", True),
        ("llama-server --port {port} --special", False),
        ("vllm serve --port {port} --spec-method ngram", True),
    ],
)
def test_the_plan_knows_of_speculation(line, speculates):
    (engine,) = engines(f"engine.command={line}")
    assert engine.speculates(ask=False) is speculates


@pytest.mark.parametrize("flags", ["--tp 2 --pp-size 2", "--tp_size 2 --pp_size=2", "-tp 4"])
def test_a_command_gets_the_cards_that_its_flags_ask_for(flags):
    (engine,) = engines("profile=gpu", f"{SGLANG} {flags}")
    assert engine.description.cards == 4


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([], "needs a command line"),
        (["engine.command=srv --port 8000"], "needs {port}"),
        (["engine.command=srv {port} {host}"], "has {host}, but gratbench fills in only"),
        (["engine.command=srv {port} > log"], "runs without a shell"),
        (["engine.command=docker run image --port {port}"], "put the image in engine.image"),
        (["engine.command=CUDA_VISIBLE_DEVICES=1 srv {port}"], "may not choose cards"),
        (["engine.command=srv {port} --api-key letmein"], "may hold no secret"),
        (["engine.command=srv {port} --auth-token letmein"], "may hold no secret"),
        (["engine.command=srv {port} --ssl-keyfile-password=letmein"], "may hold no secret"),
        ([SGLANG, "engine.extra_body.api_key=letmein"], "api_key would be recorded"),
        (["engine.command=HF_TOKEN=letmein srv {port}"], "may hold no secret"),
        (["engine.command=no-such-server {port}"], "no such program: no-such-server"),
        ([SGLANG, "engine=llamacpp"], "engine.command is for engine=command"),
        ([SGLANG, "engine.slots=1,2"], "engine.slots takes several values, but does not change"),
        ([SGLANG, "precision=bf16,fp8"], "precision takes several values, but does not change"),
        ([SGLANG, "precision=fp8"], "engine.command does not quantize it"),
        ([f"{SGLANG} --tp 4", "engine.tensor_parallel=2"], "lays the model out in another way"),
    ],
)
def test_refusal(overrides, words, cli, tiny_architecture):
    run = cli("-m", "profile=cpu", "engine=command", f"model.id={tiny_architecture}", *overrides)
    assert run.code == 2
    assert words in run.err


@pytest.mark.parametrize("separator", [":", "_"])
def test_sglangs_requests_are_counted_once(separator):
    page = """
sglang:generation_tokens_total{model_name="m",is_streaming="true"} 30
sglang:generation_tokens_total{model_name="m",is_streaming="false"} 2
sglang:num_running_reqs{dp_rank="0",tp_rank="0",priority=""} 3
sglang:num_running_reqs{dp_rank="0",tp_rank="0",priority="1"} 3
sglang:num_running_reqs{dp_rank="0",tp_rank="1",priority=""} 3
sglang:num_running_reqs{dp_rank="1",tp_rank="0",priority=""} 4
sglang:token_usage{tp_rank="0"} 0.25
""".replace(":", separator)
    assert parse_page(page, Command.metric_names) == {"output": 32, "running": 7, "kv_share": 0.25}
