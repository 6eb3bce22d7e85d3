"""What `tune --plan` would maximise and search, the input that it refuses, and who points to it."""

import json
import re

import pytest
from fake_nvml import FakeCard, fake_nvml
from sweeps import bandwidth, loop

from gratbench.load import datasets
from gratbench.runner import device
from gratbench.runner.tune.request import read_request
from gratbench.runner.tune.story import run_tune
from gratbench.verdicts.gap import explain_sweep

QWEN = ["profile=gpu", "model=qwen3-8b", "model.weights=random"]
LONG_PROMPTS = ["serving.input_len=4096", "serving.output_len=128"]
H200 = FakeCard("NVIDIA H200", memory_gib=140)


@pytest.fixture
def planned(cli):
    def plan(*arguments):
        run = cli("tune", "--plan", *arguments)
        assert run.code == 0, run.out + run.err
        return run.out

    return plan


@pytest.fixture
def on_card(monkeypatch):
    monkeypatch.setattr(device, "require_torch_on_card", lambda card: None)
    return fake_nvml


@pytest.fixture
def llamacpp(tiny_architecture):
    return ["profile=cpu", "engine=llamacpp", f"model.id={tiny_architecture}", "model.weights=random"]


@pytest.fixture
def vllm(engine):
    return ["profile=cpu", *(word for word in engine if word.startswith(("engine", "model")))]


def values_to_try(plan):
    """Returns the plan's table, as the values of each setting."""
    table = plan.partition("To try\n")[2]
    rows = re.findall(r"(?m)^ *([\w.-]+) {2,}\S+ {2,}(.*?)(?: \(must.*)?$", table)
    return {name: values.split(", ") for name, values in rows}


@pytest.mark.parametrize(
    ("load", "sentence"),
    [
        (["serving.slo.ttft_ms=500"], "the sustainable rate: the highest at which 99%"),
        (["serving.rate=6", "serving.slo.tpot_ms=25"], "goodput: of 6 requests per second"),
        (
            ["serving.rate=6", "serving.slo.tpot_ms=25", "serving.turns=3"],
            "at 6 new conversations per second",
        ),
        (["serving.concurrency=8"], "the output throughput of 8 users."),
        (["serving.concurrency=8", "serving.slo.tpot_ms=25"], "8 users, while 99% of the requests"),
        (["stages=[training]", "training.dataset=synthetic-short"], "the real tokens trained on"),
    ],
)
def test_what_is_maximised_follows_from_the_load(planned, load, sentence):
    assert sentence in planned(*QWEN, "training.weights=random", *load)


@pytest.mark.parametrize(("turns", "unit"), [(1, "req/s"), (3, "conversations/s")])
def test_the_sustainable_rate_counts_what_arrives(cli, turns, unit):
    keys = [*QWEN, "serving.slo.ttft_ms=500", f"serving.turns={turns}"]
    assert run_tune(keys, flags={}, minutes=30, arguments=[], only_plan=True).unit == unit


@pytest.mark.parametrize(
    ("load", "windows"),
    [
        (["serving.concurrency=8"], (3, 8)),
        (["serving.rate=6"], (1, 24)),
        (["serving.rate=0.5"], (1, 48)),
        (["serving.rate=6", "serving.duration_s=60"], (1, 60)),
        (["serving.rate=6", "repeats=2"], (2, 24)),
    ],
)
def test_a_trial_at_a_rate_has_one_long_window(load, windows):
    own = read_request([*QWEN, "serving.slo.tpot_ms=25", *load], minutes=30).own
    assert (own.repeats, own.serving.duration_s) == windows


@pytest.mark.parametrize(("minutes", "window_s"), [(5, 9), (60, 48), (1000, 120)])
def test_the_window_at_a_rate_follows_the_budget(minutes, window_s):
    own = read_request([*QWEN, "serving.slo.tpot_ms=25", "serving.rate=6"], minutes).own
    assert own.serving.duration_s == window_s


def test_a_trial_that_outlasts_the_budget_is_refused(cli):
    run = cli("tune", "--plan", "--minutes", "5", *QWEN, "serving.slo.tpot_ms=25", "serving.rate=0.05")
    assert run.code == 2
    assert "one trial alone measures for 480 s" in run.err


def test_a_row_that_only_a_pair_would_draw_is_refused_before_the_first_start(
    cli, vllm, monkeypatch, tmp_path
):
    monkeypatch.setattr(datasets, "STEADY_SAMPLE_REQUESTS", 2)
    rows = [{"prompt": "short"}] * 3 + [{"prompt": "long " * 3000}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = [*vllm, "serving.dataset=rows.jsonl", "engine.max_model_len=1024", "serving.slo.tpot_ms=25"]
    seed = next(
        seed
        for seed in range(20)
        if cli("tune", "--plan", *keys, "serving.concurrency=2", f"seed={seed}").code == 0
    )
    run = cli("tune", "--plan", *keys, "serving.rate=6", f"seed={seed}")
    assert run.code == 2
    assert "rows.jsonl" in run.err


def test_it_begins_at_a_smaller_step_for_long_prompts_and_a_tight_tpot(planned, on_card):
    limits = ["serving.slo.ttft_ms=1500", "serving.slo.tpot_ms=25"]
    with on_card(H200):
        plan = planned(*QWEN, *LONG_PROMPTS, "serving.rate=6", *limits)
    start = re.search(r"The search begins at max-num-batched-tokens=(\d+)", plan)
    assert int(start[1]) < 8192


def test_what_cannot_fit_is_left_out(planned, on_card):
    with on_card(FakeCard()):
        plan = planned(*QWEN, "serving.concurrency=4", "engine.gpu_memory_utilization=0.9,0.3,0.95")
    assert values_to_try(plan)["gpu_memory_utilization"] == ["0.95"]
    assert "Left out: gpu_memory_utilization=0.3: the model will not fit" in plan


def test_llama_cpp_gets_a_slot_for_each_user(planned, llamacpp):
    assert values_to_try(planned(*llamacpp, "engine.slots=1", "serving.concurrency=8"))["slots"][0] == "8"


def test_each_replica_gets_slots_for_its_own_users(planned, llamacpp):
    plan = planned(*llamacpp, "engine.slots=1", "engine.replicas=2", "serving.concurrency=8")
    assert values_to_try(plan)["slots"][0] == "4"


def test_speculation_is_not_tried_on_random_words(planned, vllm):
    assert "Left out: speculate: random words" in planned(*vllm, "serving.concurrency=8")


def test_speculation_is_tried_on_the_users_prompts(planned, vllm, tmp_path):
    (tmp_path / "prompts.txt").write_text("Name a river.\nName a lake.\n")
    plan = planned(*vllm, "serving.concurrency=8", "serving.dataset=prompts.txt")
    assert values_to_try(plan)["speculate"] == ["true"]


def test_named_flags_replace_the_usual_ones_and_a_key_joins_them(planned, vllm):
    plan = planned(*vllm, "serving.concurrency=8", "precision=bf16,fp16", "--flag", "max-num-seqs=64,256")
    assert values_to_try(plan) == {"precision": ["fp16"], "max-num-seqs": ["64", "256"]}
    assert "fp16 (must pass the fidelity gate)" in plan


def test_a_split_keeps_the_rows_of_a_step(planned):
    plan = planned(*QWEN, "stages=[training]", "training.dataset=synthetic-short")
    assert values_to_try(plan)["split"] == ["8x1", "4x2", "1x8"]
    assert "check your learning rate" in plan


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "tune needs your load"),
        (["serving.rate=4"], "needs a limit to tune for"),
        (["serving.concurrency=4,8"], "serving.concurrency has several values"),
        (["serving.concurrency=4", "serving.requests=10"], "steady points"),
        (["serving.concurrency=4", "starts=3"], "starts: tune chooses"),
        (["serving.concurrency=4", "launcher.cards=2"], "launcher.cards: tune runs"),
        (
            ["serving.concurrency=4", "engine=command", "engine.command=srv {port}", "engine.slots=1,4"],
            "does not change engine.command",
        ),
        (["serving.concurrency=4", "--minutes", "0"], "--minutes 0"),
        (["serving.concurrency=4", "--minutes", "nan"], "--minutes nan"),
        (["serving.concurrency=4", "--flag", "max-num-seqs"], "give its values"),
        (["serving.concurrency=4", "--flag", "a=1", "--flag", "a=2"], "given twice"),
        (["serving.concurrency=4", "--flag", "port=1,2"], "--port cannot be set"),
        (["serving.concurrency=4", "--flag", "quantization=fp8"], "precision"),
        (["serving.concurrency=4", "engine=endpoint", "engine.url=http://127.0.0.1:1"], "has to restart"),
        (["training.dataset=synthetic", "--flag", "nothing=1"], "name a key of `training`"),
    ],
)
def test_bad_input_is_refused_in_one_line(cli, arguments, said):
    run = cli("tune", "--plan", *QWEN, *arguments)
    assert run.code == 2
    assert said in run.err
    assert run.err.count("\n") == 1


@pytest.mark.parametrize(("tpot_ms", "points_to_tune"), [(10, False), (20, True)])
def test_only_a_large_loss_in_the_gap_points_to_tune(tpot_ms, points_to_tune):
    (explanation,) = explain_sweep([bandwidth(), loop(tpot=tpot_ms)])
    assert ("gratbench tune" in explanation.sentence) == points_to_tune
