"""`advise` answers the question as it is asked: any card, a shared prefix, an attainment, any model."""

from dataclasses import replace

import pytest
from fake_nvml import fake_nvml

from gratbench import api
from gratbench.advice.model import read_model

QUESTION = {"gpu": "5090", "input_len": "8k", "output_len": 128, "concurrency": 2}
ONE_VARIANT = {"precision": "bf16", "kv_precision": "auto"}
AT_A_RATE = {"concurrency": None, "rate": 0.4}


def ask(model="qwen3-8b", **changes):
    return api.advise(model, **QUESTION | ONE_VARIANT | changes)


def only(**changes):
    (candidate,) = ask(**changes).candidates
    return candidate


def typed(**changes):
    given = QUESTION | ONE_VARIANT | changes
    return [f"--{key.replace('_', '-')}={value}" for key, value in given.items() if value]


def test_a_shared_prefix_is_neither_prefilled_nor_held_again():
    own, shared = only(), only(shared_prefix_len="6k")
    assert shared.mean_ttft_ms.value < 0.5 * own.mean_ttft_ms.value
    assert shared.requests_held > 3 * own.requests_held
    assert "serving.input_len=2048 serving.shared_prefix_len=6144" in shared.verify


def test_an_attainment_puts_the_limit_on_the_slow_requests():
    limit = only(**AT_A_RATE).mean_ttft_ms.high + 1
    on_the_mean, on_the_tail = (only(**AT_A_RATE, ttft_ms=limit, attainment=share) for share in (None, "95%"))
    assert on_the_mean.meets
    assert "its p95 TTFT" in on_the_tail.why_not
    assert "serving.slo.attainment=0.95" in on_the_tail.verify


def test_a_limit_that_the_mean_surely_misses_is_missed_by_the_slow_requests_too():
    limit = only(concurrency=1).mean_ttft_ms.low - 10
    on_the_tail = only(concurrency=1, ttft_ms=limit, attainment="95%")
    assert on_the_tail.verdict == "no"
    assert on_the_tail.attainment.high == 0


def test_a_candidate_that_surely_fails_does_not_come_as_near_as_one_that_may_pass():
    load = {"shared_prefix_len": "2k", "output_len": 512, "concurrency": None, "rate": 0.5}
    advice = ask("qwen3-32b", **load, precision=None, kv_precision=None, ttft_ms=1500, attainment=0.95)
    assert any(candidate.fits and candidate.verdict == "no" for candidate in advice.candidates)
    assert {advice.candidates[index].verdict for index in (advice.nearest, *advice.tied)} == {"maybe"}


def test_a_rate_that_is_surely_carried_gives_about_the_offered_throughput():
    assert only(**AT_A_RATE).output_throughput.low >= 0.9 * 0.4 * 128 - 1e-6


def test_users_who_send_together_wait_longer():
    advice = ask(concurrency=4)
    assert advice.burst_ttft_ms.value > 2 * advice.candidates[0].mean_ttft_ms.value


def test_a_candidate_that_holds_too_few_users_stays_in_the_table(cli):
    held = only(concurrency=40).requests_held
    rows = cli("advise", "qwen3-8b", *typed(concurrency=40)).out.splitlines()
    assert [row.split()[-2:] for row in rows if row.startswith("qwen3-8b ")] == [[str(held), "no"]]


def test_formats_of_as_many_bits_are_not_ranked_if_their_ranges_overlap():
    advice = ask("qwen3-32b", precision=None, kv_precision="fp8", input_len=512)
    assert [advice.candidates[index].precision for index in (advice.pick, *advice.tied)] == ["nvfp4", "awq"]
    assert "the ranges cannot tell which is faster" in advice.reason


def test_an_unmeasured_kernel_widens_the_range_and_says_why():
    measured, unmeasured = (only(gpu="h100", precision=precision) for precision in ("bf16", "awq"))
    assert measured.doubts == ()
    assert "weights that must be unpacked" in str(unmeasured.doubts)
    assert unmeasured.mean_tpot_ms.high == pytest.approx(1.25 * unmeasured.mean_tpot_ms.value)


def test_given_figures_replace_the_catalogue_s():
    usual, changed = only(), only(memory_gib=48, bandwidth_gbps=1792 / 2)
    assert changed.requests_held > 2 * usual.requests_held
    assert changed.decode_step_ms.value > 1.7 * usual.decode_step_ms.value


def test_a_card_of_unknown_flops_has_a_ttft_range_that_holds_a_fast_and_a_slow_card():
    with fake_nvml():
        described = only(gpu=None, memory_gib=23.5, bandwidth_gbps=970, concurrency=1)
    fast, slow = (only(gpu=gpu, concurrency=1).mean_ttft_ms.value for gpu in ("4090", "3090"))
    assert described.mean_ttft_ms.low < fast < slow < described.mean_ttft_ms.high
    assert "FLOP/s" in str(described.doubts)


def test_the_bare_name_of_a_card_in_two_sizes_is_explained():
    assert "comes in two sizes" in str(ask("qwen3-0.6b", gpu="4060-ti").notes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"shared_prefix_len": "8k"}, "must be below 8,192"),
        ({"attainment": 0.95}, "give --ttft-ms or --tpot-ms"),
        ({"attainment": 95, "ttft_ms": 500}, "--attainment: .*such as 95%"),
        ({"memory_gib": 0}, "--memory-gib"),
        ({"gpu": "new", "memory_gib": 24}, "--bandwidth-gbps"),
    ],
)
def test_a_question_that_makes_no_sense_is_refused(changes, words):
    with pytest.raises(api.BadInput, match=words):
        ask(**changes)


@pytest.fixture
def unknown_speed(monkeypatch):
    model = read_model("qwen3-8b")
    sparse = replace(model, arch=replace(model.arch, speed_unknown="its attention is sparse"))
    monkeypatch.setattr("gratbench.advice.advise.read_model", lambda _: sparse)


def test_a_model_of_unknown_speed_gets_its_memory_and_no_speed(request):
    held = only().requests_held
    request.getfixturevalue("unknown_speed")
    candidate = only()
    assert (candidate.requests_held, candidate.meets, candidate.mean_tpot_ms) == (held, True, None)


@pytest.mark.parametrize("changes", [{"tpot_ms": 50}, AT_A_RATE])
def test_a_model_of_unknown_speed_is_never_said_to_meet_a_limit_or_a_rate(unknown_speed, cli, changes):
    run = cli("advise", "qwen3-8b", *typed(**changes))
    assert run.code == 1
    assert "has room for this load, but its speed is not known" in run.out
    assert "as its attention is sparse" in run.out
    assert "Measure it:" in run.out


def test_a_load_that_fits_only_with_a_low_overhead_is_not_said_not_to_fit():
    advice = api.advise("qwen3-14b", gpu="3060", input_len="2k", output_len=256, rate=0.02)
    assert advice.reason.startswith("This load may not fit")
    assert "may leave too little room" in advice.reason


@pytest.mark.parametrize(
    ("gpu", "kv_precision", "is_said"), [("3090", None, True), ("3090", "auto", False), ("4090", None, False)]
)
def test_the_answer_says_when_it_left_the_fp8_cache_out(gpu, kv_precision, is_said):
    notes = ask("qwen3-0.6b", gpu=gpu, kv_precision=kv_precision).notes
    assert ("--kv-precision auto,fp8" in str(notes)) == is_said
