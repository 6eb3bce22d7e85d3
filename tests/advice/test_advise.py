import json
import math
import re
import shlex
import subprocess
import sys
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import pytest
from fake_nvml import FakeCard, fake_nvml
from sweeps import bandwidth, loop, save

from gratbench import api
from gratbench.advice import candidate as proposing
from gratbench.advice.deployment import Load
from gratbench.advice.learn import FIGURES, learn
from gratbench.advice.model import read_model
from gratbench.arguments.overrides import read_overrides
from gratbench.baseline.pin import make_pin
from gratbench.baseline.pin_file import encode
from gratbench.hardware.catalogue import find_card
from gratbench.models.source import model_config, presets, short_name
from gratbench.runner.compose import compose_jobs
from gratbench.sizing.predict import Setup, simulate
from gratbench.sizing.step import Gpu, Overheads, catalogued_gpu
from gratbench.stages.serving import Serving

QUESTION = {"gpu": "5090", "input_len": "4k", "output_len": 512, "concurrency": 8, "tpot_ms": 50}
BENCH_SERVE = Path(__file__).parents[1] / "captures/vllm/bench_serve.json"
FIGURE_KEYS = ("mean_ttft_ms", "mean_tpot_ms", "decode_step_ms", "output_throughput")


def ask(*models, **changes):
    return api.advise(models, **QUESTION | changes)


def typed(**changes):
    given = {key: value for key, value in (QUESTION | changes).items() if value is not None}
    return [f"--{key.replace('_', '-').replace('measured', 'from')}={value}" for key, value in given.items()]


def picked(advice):
    return advice.candidates[advice.pick]


@pytest.fixture
def folder(tmp_path):
    def holding(config, name="my model, v2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return tmp_path / name

    return holding


def test_the_pick_is_the_largest_model_at_the_widest_precision_that_meets_the_limits(cli):
    run = cli("advise", *typed(tpot_ms=25), "--json")
    answer = json.loads(run.out)
    assert run.code == 0
    assert answer == json.loads(json.dumps(asdict(ask(tpot_ms=25))))
    candidates = answer["candidates"]
    assert {candidate["model"] for candidate in candidates} == set(presets())
    pick = candidates[answer["pick"]]
    meeting = [candidate for candidate in candidates if candidate["meets"]]
    assert pick == max(meeting, key=lambda candidate: (candidate["parameters"], candidate["weights_bytes"]))
    for candidate in candidates:
        assert candidate["meets"] == (candidate["fits"] and candidate["mean_tpot_ms"]["high"] <= 25)
        for figure in (candidate[key] for key in FIGURE_KEYS):
            if figure:
                assert figure["low"] <= figure["value"] <= figure["high"]
            else:
                assert candidate["requests_held"] == 0


def test_the_terminal_says_that_it_predicts_and_ends_on_the_lines_to_paste(cli):
    shown, advice = cli("advise", *typed()).out, ask()
    assert "not measured" in shown
    assert "8 users at once, 4,096 tokens in" in shown
    assert f"\n  {picked(advice).command}\n" in shown
    assert f"\n  {picked(advice).verify}\n" in shown
    assert advice.reason in shown
    assert f"carry {advice.most_users} users" in shown
    assert "quality" in shown


def test_only_a_narrower_precision_asks_for_a_quality_check():
    wide, narrow = ask("qwen3-8b"), ask("qwen3-8b", precision="fp8")
    assert (picked(wide).precision, picked(wide).kv_precision) == ("bf16", "auto")
    assert ["quality" in " ".join(advice.notes) for advice in (wide, narrow)] == [False, True]


@pytest.mark.parametrize("limits", [{"tpot_ms": 25}, {"tpot_ms": None}])
def test_one_user_more_than_the_most_fails(limits):
    options = {"precision": "bf16", "kv_precision": "auto"} | limits
    most = ask("qwen3-8b", **options, concurrency=1).most_users
    assert [ask("qwen3-8b", **options, concurrency=users).pick for users in (most, most + 1)] == [0, None]


def test_when_nothing_meets_the_limits_the_nearest_and_its_limit_are_named(cli):
    run, advice = cli("advise", "qwen3-8b", *typed(ttft_ms=5)), ask("qwen3-8b", ttft_ms=5)
    nearest = advice.candidates[advice.nearest]
    assert nearest == min(advice.candidates, key=lambda candidate: candidate.mean_ttft_ms.high)
    assert run.code == 1
    assert f"{nearest.label} comes nearest, but its TTFT" in run.out
    assert "vllm serve" not in run.out
    assert "its TPOT" not in run.out


def test_overload_is_said_as_such_even_without_limits():
    options = {"precision": "bf16", "kv_precision": "auto", "concurrency": None, "tpot_ms": None}
    calm, swamped = (ask("qwen3-8b", **options, rate=rate) for rate in (0.2, 20))
    assert calm.pick == 0
    assert not calm.candidates[0].overloaded
    assert swamped.pick is None
    assert swamped.candidates[0].overloaded
    assert "is overloaded" in swamped.reason


def test_long_replies_are_judged_by_the_batch_that_they_build_up():
    load = {"input_len": 128, "output_len": 4096, "concurrency": None, "rate": 2, "gpu": "h200"}
    options = load | {"precision": "bf16", "kv_precision": "fp8"}
    busy, nearly_idle = (ask("qwen3-4b", **options | {"rate": rate}).candidates[0] for rate in (2, 0.01))
    assert busy.mean_tpot_ms.value > 1.5 * nearly_idle.mean_tpot_ms.value
    assert busy.output_throughput.value == pytest.approx(2 * 4096)


AT_A_RATE = {"input_len": "1k", "concurrency": None, "precision": "fp8", "kv_precision": "auto"}


def test_an_overload_by_long_replies_has_no_latencies(cli):
    load = AT_A_RATE | {"output_len": "4k", "rate": 1}
    (candidate,), shown = ask("qwen3-8b", **load).candidates, cli("advise", "qwen3-8b", *typed(**load)).out
    assert candidate.overloaded
    assert (candidate.mean_ttft_ms, candidate.mean_tpot_ms) == (None, None)
    assert re.search(r"auto +grows .* overload", shown)


def test_the_headroom_of_a_rate_is_a_rate(cli):
    load = AT_A_RATE | {"output_len": 256, "ttft_ms": 500}
    highest = ask("qwen3-8b", **load, rate=2).highest_rate
    assert [ask("qwen3-8b", **load, rate=rate).pick for rate in (highest, highest + 0.1)] == [0, None]
    shown = cli("advise", "qwen3-8b", *typed(**load, rate=2)).out
    assert f"carry {highest:g} requests per second" in shown


def test_the_flag_that_the_most_users_need_is_named():
    advice = ask("qwen3-8b", input_len=256, output_len=256, precision="fp8", kv_precision="fp8", tpot_ms=100)
    assert f"--max-num-seqs={advice.most_users}" in " ".join(advice.notes)


def test_a_load_that_cannot_fit_names_the_cache_that_holds_most():
    advice = ask(input_len="100k", concurrency=12)
    assert "not even with gpt-oss-20b" in advice.reason
    assert "only 10 of the 12" in advice.reason


def test_at_the_end_of_the_context_the_verify_line_leaves_room_for_the_template():
    verify = picked(ask("qwen3-8b", input_len=40_960 - 512, concurrency=1, tpot_ms=None)).verify
    assert f"serving.input_len={40_960 - 512 - 128} " in verify


def test_fit_sizes_the_cache_that_vllm_gives_a_preset_s_checkpoint():
    usual, narrow = (api.fit("qwen3-32b", precision="nvfp4", kv_precision=kv) for kv in (None, "fp8"))
    assert usual.kv_bytes == narrow.kv_bytes


def test_fit_says_that_the_checkpoint_that_advise_picks_has_an_fp8_cache():
    said = [api.fit("qwen3-32b", gpu="5090", precision="nvfp4", kv_precision=kv) for kv in (None, "fp8")]
    assert ["asks for an FP8 cache" in str(answer.warnings) for answer in said] == [True, False]


@pytest.mark.parametrize(
    ("model", "changes", "words"),
    [
        ("qwen3-32b", {"gpu": "5070"}, "GiB of weights"),
        ("qwen3-8b", {"input_len": "64k"}, "40,960 positions"),
    ],
)
def test_a_load_that_cannot_fit_gets_a_message_and_no_figure(cli, model, changes, words):
    run = cli("advise", model, *typed(**changes))
    assert run.code == 1
    assert "This load does not fit" in run.out
    assert words in run.out
    assert "tok/s" not in run.out
    assert "vllm serve" not in run.out
    assert not any(
        getattr(candidate, key) for candidate in ask(model, **changes).candidates for key in FIGURE_KEYS
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"gpu": "2080ti"}, "'2080ti' is not in the catalogue"),
        ({"gpu": None}, "name one with --gpu"),
        ({"rate": 2}, "either --concurrency"),
        ({"concurrency": None}, "either --concurrency"),
        ({"concurrency": 0}, "--concurrency"),
        ({"concurrency": 5000}, "at most 1,024"),
        ({"concurrency": None, "rate": "1e-320"}, "--rate"),
        ({"input_len": "4kb"}, "--input-len"),
        ({"output_len": None}, "--output-len"),
        ({"tpot_ms": "nan"}, "--tpot-ms"),
        ({"precision": "fp8,q4_k_m"}, "--precision"),
        ({"precision": "mxfp4"}, "only routed experts"),
        ({"measured": "nowhere"}, "--from"),
    ],
)
def test_bad_input_gets_one_line_and_no_figure(cli, changes, words):
    with fake_nvml():
        run = cli("advise", "qwen3-8b", *typed(**changes))
    assert (run.code, run.out) == (2, "")
    assert words in run.err
    assert run.err.count("\n") == 1


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "chatglm"}, "chatglm"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"model_type": "llama", "quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
    ],
)
def test_a_model_that_cannot_be_predicted_gets_no_figure(cli, folder, config, words):
    run = cli("advise", folder(config), *typed())
    assert (run.code, run.out) == (2, "")
    assert words in run.err


def test_the_card_of_this_machine_is_the_default():
    with fake_nvml(FakeCard()):
        assert ask("qwen3-8b", gpu=None) == ask("qwen3-8b")
    with fake_nvml(FakeCard("NVIDIA A40")), pytest.raises(api.BadInput, match=r"A40.*--from"):
        ask("qwen3-8b", gpu=None)


def test_a_checkpoint_is_taken_in_its_own_format_and_with_its_own_cache(folder):
    declared = {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    model = folder(model_config("qwen3-8b") | {"quantization_config": declared})
    (stored,), as_auto = ask(model).candidates, ask(model, kv_precision="auto")
    assert (stored.precision, stored.kv_precision) == ("nvfp4", "fp8")
    assert picked(as_auto).mean_tpot_ms == stored.mean_tpot_ms
    assert "asks for an FP8 cache" in str(as_auto.notes)


def test_a_checkpoint_with_wide_activations_gets_no_4_bit_arithmetic(folder):
    ttfts = [
        picked(ask(folder(model_config("qwen3-8b") | {"quantization_config": {"quant_algo": algo}}, algo)))
        for algo in ("NVFP4", "W4A16_NVFP4")
    ]
    assert ttfts[1].mean_ttft_ms.value > 2 * ttfts[0].mean_ttft_ms.value


def test_every_preset_is_answered_with_no_network_and_no_torch():
    words = ["advise", *typed(precision="bf16,fp16,fp8,awq,nvfp4,mxfp4")]
    script = (
        "import socket, sys; socket.getaddrinfo = None\n"
        f"from gratbench.cli import main; assert main({words}) == 0\n"
        "assert not {'torch', 'transformers', 'huggingface_hub', 'numpy', 'mlflow'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


SLOW_HOST = Gpu(
    "RTX 5090",
    round(31.36 * 2**30),
    1700,
    {"bf16": 200},
    Overheads(kernel_us=9, request_ms=2.7 * Overheads.request_ms, matmul_share=0.8),
)


def on_slow_host(prompt, users):
    run = simulate(Setup(read_model("qwen3-8b").arch, SLOW_HOST), Load(prompt, 256, users, None).traffic())
    return {figure: getattr(run, figure) for figure in FIGURES}


def measured_point(prompt, users, *overrides, **given):
    keys = [f"serving.input_len={prompt}"]
    return loop(
        users, *keys, *overrides, **on_slow_host(prompt, users) | {"mean_input_len": [prompt]} | given
    )


@pytest.mark.parametrize("source", ["sweep", "pin.json"])
def test_a_sweep_or_a_pin_teaches_the_machines_overheads(tmp_path, source):
    points = [measured_point(*load) for load in product((128, 2048), (1, 16))]
    eager = measured_point(128, 2, "engine.args=[--enforce-eager]", mean_tpot_ms=90)
    (tmp_path / "pin.json").write_text(
        encode(make_pin(save(tmp_path / "sweep", bandwidth(), *points, eager)))
    )
    other = {
        "input_len": 700,
        "output_len": 256,
        "concurrency": 6,
        "precision": "bf16",
        "kv_precision": "auto",
    }
    before, after = ask("qwen3-8b", **other), ask("qwen3-8b", **other, measured=tmp_path / source)
    assert "measured bandwidth" in after.basis
    assert "4 vLLM points" in after.basis
    for figure, real in on_slow_host(700, 6).items():
        old, new = (getattr(advice.candidates[0], figure) for advice in (before, after))
        assert abs(new.value / real - 1) < (0.1 if "ttft" in figure else 0.05) < abs(old.value / real - 1)
        assert new.high / new.low < old.high / old.low


@pytest.mark.parametrize("source", ["sweep", "pin.json"])
@pytest.mark.parametrize(
    ("overrides", "facts", "details"),
    [
        (["engine.args=[-sc.method,ngram]"], {}, {}),
        (["engine.args=[--tensor-par,2]"], {}, {}),
        (["engine.args=[--cpu-off,4]"], {}, {}),
        (["engine.replicas=2"], {}, {"cards": 1}),
        ([], {"engine_variables": "VLLM_DP_SIZE=2"}, {}),
        ([], {}, {"cards": 1, "no_ceiling": "vLLM's log says that it speculates"}),
    ],
    ids=["speculation", "cards", "offload", "replicas", "variable", "log"],
)
def test_nothing_is_learned_from_a_point_that_is_not_simulated(tmp_path, source, overrides, facts, details):
    point = measured_point(128, 1, *overrides, facts=facts)
    point.details.update(details)
    (tmp_path / "pin.json").write_text(encode(make_pin(save(tmp_path / "sweep", bandwidth(), point))))
    assert "has no vLLM point" in ask("qwen3-8b", measured=tmp_path / source).basis


@pytest.mark.parametrize("cost", ["reply_ms", "planning_ms"])
def test_one_slow_cost_of_the_host_is_told_from_the_others(tmp_path, cost):
    card = catalogued_gpu(find_card("5090"))
    slow = replace(card, overheads=replace(card.overheads, **{cost: 8 * getattr(Overheads, cost)}))
    points = []
    for prompt, users in product((32, 512, 4096), (1, 4)):
        setup = Setup(read_model("qwen3-8b").arch, slow)
        run = simulate(setup, Load(prompt, 256, users, None).traffic())
        figures = {figure: getattr(run, figure) for figure in FIGURES}
        points.append(measured_point(prompt, users, **figures))
    learnt = learn(save(tmp_path / "sweep", *points).folder).overheads
    assert getattr(learnt, cost) > 6 * getattr(Overheads, cost)
    assert learnt.tokenize_us < 3 * Overheads.tokenize_us


@pytest.mark.parametrize("source", ["imported", "pin.json"])
def test_nothing_is_learned_from_an_import(cli, tmp_path, monkeypatch, source):
    monkeypatch.setattr("gratbench.runner.showing.write_report", lambda *_: None)
    cli("import", "--no-mlflow", BENCH_SERVE, "--out", tmp_path / "imported")
    (tmp_path / "pin.json").write_text(encode(make_pin(api.load(tmp_path / "imported"))))
    run = cli("advise", "qwen3-8b", *typed(measured=tmp_path / source))
    assert (run.code, run.out) == (2, "")
    assert "its Records were imported" in run.err


def test_a_measured_card_needs_no_catalogue(tmp_path):
    def on_a40(name, record):
        facts = record.environment | {"card": "NVIDIA A40", "card_memory_bytes": 45 * 2**30}
        return save(tmp_path / name, replace(record, environment=facts)).folder

    sweep = on_a40("probe", bandwidth(read_gbps=800, copy_gbps=700))
    advice = ask("qwen3-8b", gpu=None, concurrency=1, measured=sweep)
    assert advice.gpu == "NVIDIA A40"
    assert 1 < picked(advice).decode_step_ms.value / (15_136 / 800) < 1.25
    with pytest.raises(api.BadInput, match="was measured on NVIDIA A40"):
        ask("qwen3-8b", measured=sweep)
    with pytest.raises(api.BadInput, match="needs the bandwidth stage"):
        ask("qwen3-8b", gpu=None, measured=on_a40("served", loop()))


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("qwen3-8b", {"concurrency": 300, "input_len": 64, "output_len": 64, "tpot_ms": None}),
        ("qwen3-32b", {"precision": "awq", "concurrency": None, "rate": 0.25, "ttft_ms": 9000}),
        ("gpt-oss-20b", {"kv_precision": "fp8"}),
        (None, {"precision": "fp8"}),
    ],
)
def test_the_verify_line_measures_the_load_on_the_recommended_command(folder, model, changes):
    advice = ask(model or folder(model_config("qwen3-8b")), **changes)
    overrides = [*shlex.split(picked(advice).verify)[3:], "profile=gpu"]
    (config,) = compose_jobs(read_overrides(overrides, multirun=False))
    job, load = Serving.of(config), advice.load
    assert job.impossible() is None
    assert job.serving.slo.limits == advice.limits
    assert (job.serving.input_len, job.serving.output_len) == (load.input_len, load.output_len)
    assert (job.serving.concurrency, job.serving.rate) == (load.concurrency, load.rate or math.inf)
    recommended, started = shlex.split(picked(advice).command), shlex.split(job.backend.command_line())
    ours = {"--served-model-name", short_name(job.model.id), "--port", "8000", "--dtype", "auto"}
    ours.add("--enable-prompt-tokens-details")  # changes only what the usage reports
    ours |= {"--generation-config", "vllm"}  # keeps answers greedy, whereas users want the model's sampling
    assert set(recommended[1:]) - ours == set(started[1:]) - ours


def test_the_most_users_stop_short_of_a_load_that_fails_where_ttft_dips():
    options = {"precision": "fp8", "kv_precision": "fp8", "tpot_ms": None, "input_len": 1024}
    ttfts = {
        n: ask("qwen3-8b", **options, concurrency=n).candidates[0].mean_ttft_ms.high for n in range(1, 24)
    }
    peak = next(users for users in range(2, 23) if ttfts[users + 1] < ttfts[users])
    options["ttft_ms"] = (ttfts[peak] + max(ttfts[peak - 1], ttfts[peak + 1])) / 2
    most_users = ask("qwen3-8b", **options, concurrency=1).most_users
    assert ask("qwen3-8b", **options, concurrency=most_users).pick == 0
    assert ask("qwen3-8b", **options, concurrency=most_users + 1).pick is None


def test_the_most_users_are_a_count_that_meets_the_limits(monkeypatch):
    propose = proposing.propose

    def missing_at_some_counts(deployment, load, limits):
        meets = load.concurrency not in (11, 12) and load.concurrency <= 20
        return replace(propose(deployment, load, limits), meets=meets)

    monkeypatch.setattr(proposing, "propose", missing_at_some_counts)
    assert (
        ask("qwen3-8b", precision="fp8", kv_precision="fp8", input_len=2048, concurrency=1).most_users == 10
    )


def test_each_model_left_out_has_its_own_reason(cli):
    long = cli("advise", "qwen3-0.6b", "gpt-oss-20b", *typed(input_len="65,536", concurrency=1)).out
    assert "Takes at most 40,960 tokens: qwen3-0.6b at bf16, fp8." in long
    assert "Does not fit" not in long
    large = cli("advise", "qwen3-32b", *typed()).out
    assert "Does not fit: qwen3-32b at bf16, fp8." in large


def test_a_rate_within_the_range_of_the_capacity_is_a_maybe(cli):
    load = AT_A_RATE | {"output_len": 256, "tpot_ms": None}
    capacity = ask("qwen3-8b", **load, rate=1).candidates[0].capacity_rate
    shown = cli("advise", "qwen3-8b", *typed(**load, rate=(capacity.value + capacity.high) / 2)).out
    assert re.search(r"auto +may grow .* maybe", shown)


def test_no_tpot_reaches_below_the_time_to_read_the_weights():
    load = {"input_len": 128, "concurrency": None, "rate": 0.1, "precision": "bf16", "kv_precision": "auto"}
    pick, ceiling = picked(ask("qwen3-8b", **load)), api.fit("qwen3-8b", gpu="5090").decode_ceiling_tok_s
    assert min(pick.mean_tpot_ms.low, pick.steady_tpot_ms.low, pick.decode_step_ms.low) >= 1000 / ceiling


def test_counts_may_be_typed_as_they_are_printed():
    assert ask("qwen3-0.6b", input_len="1,000", concurrency="1,024").load == Load(1000, 512, 1024, None)
