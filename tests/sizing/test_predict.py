"""The scheduler against one that takes every step singly, and predictions against physical limits."""

import math
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gratbench.advice.model import read_model
from gratbench.hardware.catalogue import find_card
from gratbench.load.schedule import arrivals
from gratbench.sizing.architecture import CannotSize
from gratbench.sizing.doubts import SLOW_HOST, SLOW_HOST_FACTOR
from gratbench.sizing.epoch import epoch_seconds
from gratbench.sizing.memory import kv_bytes
from gratbench.sizing.predict import Setup, predict, simulate
from gratbench.sizing.roofline import decode_bytes, prefill_flops
from gratbench.sizing.scheduler import BatchLimits, KvPool, Scheduler, Traffic, steady_requests
from gratbench.sizing.step import Errors, Overheads, Tried, catalogued_gpu

RTX = find_card("5090")
QWEN = Setup(read_model("qwen3-8b").arch, catalogued_gpu(RTX))
ON_H200 = Setup(QWEN.arch, catalogued_gpu(find_card("h200")))
NO_SERVER = Overheads(request_ms=0, tokenize_us=0, reply_ms=0, reply_stream_us=0)


def traffic(prompt, reply, requests, concurrency=None, rate=math.inf):
    return Traffic([(prompt, reply)] * requests, arrivals(requests, rate, "poisson", 1, 0), concurrency)


class Clockwork:
    """A step takes a second, and more with each token that it computes or reads."""

    def attending(self, done, chunk):
        return 0

    def on_host(self, streams, prompt_tokens=0):
        return 0

    def on_server(self, streams):
        return 0

    def on_card(self, streams, context, prompt_tokens=0, attending=0, backlog=False):
        return 1 + 0.1 * prompt_tokens + 0.01 * streams * context


def run(load, budget=1000, seqs=1000, room=10**6):
    pool = KvPool(room, lambda tokens: tokens)
    return Scheduler(load, Clockwork(), BatchLimits(budget, seqs), pool, NO_SERVER).run()


def step_by_step(lengths, budget, seqs, room):
    """Returns the mean TTFT, the duration and the preemptions of a burst."""
    waiting = [
        {"n": n, "prompt": p, "reply": r, "produced": 0, "done": 0} for n, (p, r) in enumerate(lengths)
    ]
    running, first, now, preempted = [], {}, 0, 0

    def held(requests):
        return sum(request["prompt"] + request["produced"] for request in requests)

    while waiting or running:
        while len(running) > 1 and held(running) + len(running) > room:
            waiting = [request | {"done": 0} for request in (running.pop(), *waiting)]
            waiting[0]["kept"] = held(waiting[:1]) - 1
            preempted += 1
        left, begun = budget - len(running), []
        while waiting and left > 0 and len(running + begun) < seqs:
            head = waiting[0]
            if (running or begun) and held([*running, *begun, head]) > room:
                break
            head["done"] = head.pop("kept", head["done"])
            chunk = min(left, held([head]) - head["done"])
            head["done"], left = head["done"] + chunk, left - chunk
            if head["done"] == held([head]):
                begun.append(waiting.pop(0))
        now += 1 + 0.1 * (budget - len(running) - left) + 0.01 * held(running)
        for request in (request for request in waiting if "kept" in request):
            request["kept"] = max(0, request["kept"] - len(running))
        for request in running + begun:
            request["produced"] += 1
            first.setdefault(request["n"], now)
        running = [request for request in running + begun if request["produced"] < request["reply"]]
    return 1000 * fmean(first.values()), now, preempted


@settings(max_examples=150)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=12),
    budget=st.integers(12, 60),
    seqs=st.integers(1, 12),
    room=st.integers(80, 300),
)
def test_strides_give_what_single_steps_give(lengths, budget, seqs, room):
    ours = run(Traffic(lengths, [0] * len(lengths)), budget, seqs, room)
    expected = step_by_step(lengths, budget, seqs, room)
    assert (ours.mean_ttft_ms, ours.duration_s, ours.preemptions) == pytest.approx(expected)


def test_one_request_by_hand():
    alone = run(traffic(25, 3, 1), budget=10)
    assert alone.mean_ttft_ms == pytest.approx(2000 + 2000 + 1500)  # chunks of 10, 10 and 5
    assert alone.mean_tpot_ms == pytest.approx((1260 + 1270) / 2)


def test_a_request_that_arrives_during_a_step_misses_the_next_one_too():
    both = run(Traffic([(10, 9), (10, 1)], [0, 2.5]))
    waited = 2 + 1.11 + 1.12 + 2.13 - 2.5
    assert both.mean_ttft_ms == pytest.approx(1000 * (2 + waited) / 2)


def test_users_take_turns_in_a_closed_loop():
    assert run(traffic(10, 5, 6, concurrency=1)).duration_s == pytest.approx(
        6 * run(traffic(10, 5, 1)).duration_s
    )


@settings(max_examples=30)
@given(
    prompt=st.integers(1, 8000),
    reply=st.integers(16, 500),
    users=st.integers(1, 8),
    precision=st.sampled_from(["bf16", "fp8", "awq", "nvfp4"]),
)
def test_no_prediction_beats_the_card(prompt, reply, users, precision):
    prediction = predict(replace(QWEN, precision=precision), traffic(prompt, reply, 2 * users, users))
    read = decode_bytes(QWEN.arch, precision) + users * kv_bytes(QWEN.arch, prompt + reply // 2)
    peak = RTX.tflops.get(precision, RTX.tflops["bf16"]) * 1e12
    assert (
        prediction.decode_step_ms.value > prediction.decode_step_ms.low >= read / RTX.gbps / 1e6 * (1 - 1e-9)
    )
    assert prediction.mean_tpot_ms.low >= decode_bytes(QWEN.arch, precision) / RTX.gbps / 1e6 * (1 - 1e-9)
    assert prediction.mean_ttft_ms.value > 1000 * prefill_flops(QWEN.arch, prompt) / peak
    assert prediction.output_throughput.value < 1000 * users / prediction.mean_tpot_ms.value * reply / (
        reply - 1
    )


def test_prefills_interrupt_the_other_streams():
    alone, crowd = (predict(QWEN, traffic(4096, 128, 4 * users, users)) for users in (1, 8))
    assert alone.mean_tpot_ms.value == pytest.approx(alone.decode_step_ms.value, rel=0.01)
    assert crowd.mean_tpot_ms.value > 1.5 * crowd.decode_step_ms.value


def test_the_capacity_is_what_a_long_overloaded_run_completes():
    for prompt, reply in ((128, 128), (1024, 256), (4096, 64)):
        prediction = predict(QWEN, traffic(prompt, reply, 3000, rate=1000))
        assert prediction.overloaded
        assert prediction.output_throughput.value / reply == pytest.approx(
            prediction.capacity_rate.value, rel=0.1
        )


@pytest.mark.parametrize(("prompt", "reply"), [(4096, 128), (512, 128), (500, 16)])
def test_the_capacity_keeps_each_step_within_a_budget_that_has_a_cuda_graph(prompt, reply):
    setup = Setup(QWEN.arch, catalogued_gpu(find_card("h200")), own_limits=BatchLimits(512, 256))
    prediction = predict(setup, traffic(prompt, reply, 1000, rate=1000))
    completed = prediction.output_throughput.value / reply
    assert prediction.capacity_rate.value == pytest.approx(completed, rel=0.05)


def capacity_and_completed_rate(setup):
    """Returns the predicted capacity, and what a simulated overload completes without its start and end."""
    short, long = (simulate(setup, traffic(128, 512, requests, rate=1000)) for requests in (1500, 3000))
    completed = 1500 / (long.duration_s - short.duration_s)
    return predict(setup, steady(128, 512, rate=1)).capacity_rate, completed


def test_the_capacity_of_a_mixture_is_what_it_completes_while_its_cache_has_room():
    roomy = Setup(read_model("qwen3-30b-a3b").arch, catalogued_gpu(find_card("h200")))
    capacity, completed = capacity_and_completed_rate(roomy)
    assert capacity.value == pytest.approx(completed, rel=0.15)


def test_the_range_of_the_capacity_covers_a_full_cache_whose_prompts_meet_and_lose_the_cuda_graph():
    cramped = Setup(read_model("qwen3-30b-a3b").arch, catalogued_gpu(find_card("h100")))
    capacity, completed = capacity_and_completed_rate(cramped)
    assert capacity.low < completed < capacity.high


@pytest.mark.parametrize(("prompt", "reply"), [(64, 4), (600, 16)])
def test_the_capacity_is_no_more_than_the_api_server_takes_in(prompt, reply):
    setup = Setup(read_model("qwen3-0.6b").arch, catalogued_gpu(find_card("h200")))
    prediction = predict(setup, traffic(prompt, reply, 3000, rate=2000))
    completed = prediction.output_throughput.value / reply
    assert prediction.overloaded
    assert prediction.capacity_rate.value == pytest.approx(completed, rel=0.05)


@pytest.mark.parametrize(("gpu", "users"), [("h100", 512), ("h100", 1024), ("3060", 1024)])
def test_a_wide_closed_loop_has_the_figures_that_a_long_run_comes_to(gpu, users):
    setup = Setup(read_model("qwen3-4b").arch, catalogued_gpu(find_card(gpu)), "fp8")
    load = replace(steady(128, 128, users), shared_prefix=112)
    long_load = replace(load, lengths=[(128, 128)] * 25 * users, arrivals=[0] * 25 * users)
    usual = simulate(setup, load)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Traffic, "enough_for_batch", lambda whole, width: whole)
        long = simulate(setup, long_load)
    assert usual.output_throughput == pytest.approx(long.output_throughput, rel=0.1)
    assert usual.mean_tpot_ms == pytest.approx(long.mean_tpot_ms, rel=0.15)


def test_the_capacity_does_not_depend_on_the_users_of_a_closed_loop():
    capacity = predict(QWEN, steady(2048, 256, rate=0.1)).capacity_rate
    assert predict(QWEN, steady(2048, 256, concurrency=1)).capacity_rate == capacity


def steady(prompt, reply, concurrency=None, rate=math.inf):
    return replace(traffic(prompt, reply, steady_requests(concurrency), concurrency, rate), steady=True)


@pytest.mark.parametrize(("prompt", "reply", "rate"), [(512, 1024, 2), (1024, 128, 5), (128, 16, 20)])
def test_a_steady_rate_has_the_figures_that_a_long_run_comes_to(prompt, reply, rate):
    settled = predict(QWEN, steady(prompt, reply, rate=rate))
    long = predict(QWEN, traffic(prompt, reply, 5000, rate=rate))
    assert settled.mean_tpot_ms.value == pytest.approx(long.mean_tpot_ms.value, rel=0.08)
    assert settled.mean_ttft_ms.value == pytest.approx(long.mean_ttft_ms.value, rel=0.1)
    assert settled.output_throughput.value == pytest.approx(rate * reply)


def test_a_counted_run_of_long_replies_is_predicted_below_the_steady_tpot():
    counted, settled = predict(QWEN, traffic(512, 1024, 20, rate=2)), predict(QWEN, steady(512, 1024, rate=2))
    assert counted.mean_tpot_ms.value < 0.9 * settled.mean_tpot_ms.value


@pytest.mark.parametrize(("users", "reply"), [(1, 128), (8, 1), (64, 128), (300, 16)])
def test_a_steady_loop_obeys_little_s_law(users, reply):
    prediction = predict(QWEN, steady(256, reply, users))
    latency_ms = prediction.mean_ttft_ms.value + (reply - 1) * (
        prediction.mean_tpot_ms.value if reply > 1 else 0
    )
    assert prediction.output_throughput.value == pytest.approx(1000 * users * reply / latency_ms, rel=0.08)


def test_the_users_of_a_steady_loop_are_not_in_waves():
    settled, waves = predict(QWEN, steady(512, 128, 64)), predict(QWEN, traffic(512, 128, 128, 64))
    assert settled.mean_ttft_ms.value < 0.5 * waves.mean_ttft_ms.value


def test_the_range_of_short_prompts_covers_a_slow_cpu_and_says_so():
    load = steady(128, 96, 64)
    prediction = predict(ON_H200, load)
    slowed = simulate(ON_H200.on_slower_host(SLOW_HOST_FACTOR), load)
    assert prediction.mean_ttft_ms.high == slowed.mean_ttft_ms > 1.25 * prediction.mean_ttft_ms.value
    assert prediction.doubts == (SLOW_HOST,)


def test_a_slow_cpu_does_not_widen_the_range_of_a_long_prefill():
    prediction = predict(ON_H200, steady(16000, 96, 1))
    assert prediction.mean_ttft_ms.high == pytest.approx(1.25 * prediction.mean_ttft_ms.value)
    assert prediction.doubts == ()


def test_a_rate_that_would_overload_a_slow_cpu_gets_no_range_from_that_run():
    ttft = predict(ON_H200, steady(128, 128, rate=70)).mean_ttft_ms
    assert ttft.high < 2 * ttft.value


def test_a_host_that_was_measured_gets_no_room_for_a_slow_cpu():
    tried = Tried(ON_H200.kernels, prompt=128, streams=64, errors=Errors(tpot=0.08, ttft=0.15))
    measured = replace(ON_H200, gpu=replace(ON_H200.gpu, tried=tried))
    ttft = predict(measured, steady(128, 96, 64)).mean_ttft_ms
    assert ttft.high == pytest.approx(1.15 * ttft.value)


def test_a_full_cache_preempts_and_an_fp8_one_holds_out():
    load = traffic(1024, 2048, 64, 32)
    assert (
        simulate(QWEN, load).preemptions > 0 == simulate(replace(QWEN, kv_precision="fp8"), load).preemptions
    )


def test_a_mixture_of_experts_slows_down_as_the_batch_grows():
    dense, sparse = (
        Setup(read_model(m).arch, QWEN.gpu, "awq").step() for m in ("qwen3-32b", "qwen3-30b-a3b")
    )
    assert sparse(16, 1) / sparse(1, 1) > 2 > 1.2 > dense(16, 1) / dense(1, 1)


def test_weights_that_do_not_fit_get_no_figure():
    with pytest.raises(CannotSize, match="cannot hold"):
        predict(replace(QWEN, arch=read_model("qwen3-32b").arch), traffic(8, 8, 1))


@pytest.mark.parametrize(
    ("card", "backend", "row", "tok_s"),
    [
        ("h100", "unsloth", 2048, 8625),
        ("h100", "trl", 2048, 5823),
        ("h200", "unsloth", 2048, 4931),
        ("h100", "unsloth", 168, 826),
    ],
)
def test_an_epochs_range_holds_measured_speeds(card, backend, row, tok_s):
    arch, gpu = read_model("qwen3-4b").arch, catalogued_gpu(find_card(card))
    epoch = epoch_seconds(arch, gpu, [row] * 100, method="qlora", backend=backend, batch=2)
    assert epoch.low < 100 * row / tok_s < epoch.high
