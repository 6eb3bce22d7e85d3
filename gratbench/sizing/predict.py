"""What vLLM would measure under a load, with ranges.

A load is an open loop if its requests arrive at a set rate, and a closed loop if each user waits for a
reply before sending again. An error is the share of its value by which a prediction may be off. The `width`
of a batch is its number of streams.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from statistics import fmean
from typing import NamedTuple, Self

from gratbench.sizing import doubts
from gratbench.sizing.architecture import Architecture, CannotSize
from gratbench.sizing.capacity import MeanRequest, capacity_rate, steady_tpot_s
from gratbench.sizing.kernels import Weights, attends_on_triton
from gratbench.sizing.layout import Layout
from gratbench.sizing.room import CacheRoom
from gratbench.sizing.scheduler import (
    BatchLimits,
    KvPool,
    Scheduler,
    SimulatedRun,
    Traffic,
    UnderWay,
    default_limits,
)
from gratbench.sizing.step import Errors, Gpu, Pace, Served, StepTime

LARGEST_ERROR = 0.9  # keeps the bottom of a range above zero
# At a rate of this many times the capacity or more, a run's figures simply follow the capacity.
_FAR_OVERLOAD_FACTOR = 3
# A server that keeps up puts out what a rate asks for. Measured requests may be this much shorter than usual.
_OFFERED_LOAD_ERROR = 0.1
LIKELY_PACE = Pace()


@dataclass(frozen=True)
class Predicted:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Prediction:
    mean_ttft_ms: Predicted | None  # None if a steady load overloads the server
    mean_tpot_ms: Predicted | None  # None under such an overload too, and for replies of one token
    decode_step_ms: Predicted  # every stream decodes at the mean context, and none is prefilled
    output_throughput: Predicted
    duration_s: Predicted  # of one pass over the requests
    capacity_rate: Predicted  # the requests per second that a full batch completes
    overloaded: bool  # requests arrive faster than `capacity_rate`, so TTFT keeps growing
    preemptions: int
    link_share: float  # of a step's time, in which the cards exchange activations
    errors: Errors
    doubts: tuple[str, ...]  # why the ranges are wider than those of a set-up that was measured
    runs: tuple[SimulatedRun, ...]  # the likely run, and perhaps slower and faster ones


class Pools(NamedTuple):
    """The cache's size with a medium, the highest and the lowest overhead of the engine."""

    likely: KvPool
    smallest: KvPool
    largest: KvPool


@dataclass(frozen=True)
class Setup:
    """A model as vLLM serves it on one card or several."""

    arch: Architecture
    gpu: Gpu
    precision: str = "bf16"
    kv_precision: str = "auto"
    utilization: float = 0.9
    # Batch limits that replace vLLM's defaults for the card.
    own_limits: BatchLimits | None = None
    layout: Layout = field(default_factory=Layout)  # no two replicas share a card
    block_scaled: bool = False  # whether FP8 weights have a scale for each block
    even_routing: bool = False  # whether tokens choose all experts equally often, as with random weights

    @property
    def limits(self) -> BatchLimits:
        return self.own_limits or default_limits(self.gpu)

    @property
    def step_limits(self) -> BatchLimits:
        """Returns the limits of a simulated step, which holds one batch for each stage of a pipeline."""
        tokens = self.limits.max_num_batched_tokens * self.layout.pipeline
        return replace(self.limits, max_num_batched_tokens=tokens)

    @property
    def weights(self) -> Weights:
        return Weights(self.arch, self.precision, self.block_scaled)

    @cached_property
    def room(self) -> CacheRoom:
        usable_bytes = int(self.gpu.memory_bytes * self.utilization)
        return CacheRoom(self.arch, self.precision, self.kv_precision, usable_bytes, self.layout)

    @cached_property
    def kernels(self) -> frozenset[str]:
        """Names what vLLM runs. Set-ups with the same kernels are predicted about equally well."""
        gpu = self.gpu
        names = {self.weights.kernel_name(matmul, gpu.capability, gpu.tflops) for matmul in self.arch.matmuls}
        if attends_on_triton(self.arch, gpu.capability):
            names.add("Triton attention")
        if any(matmul.role == "kv_a" for matmul in self.arch.matmuls):
            names.add(doubts.LATENT_ATTENTION)
        if self.arch.state_bytes:
            names.add(doubts.RECURRENT_LAYERS)
        if self.layout.tensor > 1:
            names.add(doubts.TENSOR_PARALLELISM)
        if self.layout.pipeline > 1:
            names.add(doubts.PIPELINE_PARALLELISM)
        return frozenset(names)

    def doubted(self, prompt: int, streams: float) -> list[doubts.Doubt]:
        """Returns what has not been measured, for this prompt length and these streams of one replica."""
        return doubts.doubts_about(self.gpu, self.kernels, prompt, streams)

    def errors(self, prompt: int, streams: float) -> Errors:
        return doubts.errors_of(self.gpu, self.doubted(prompt, streams))

    @property
    def rests_on_luck(self) -> bool:
        """Says whether the link or the FLOP/s matter, and are known only as a range."""
        return self.layout.cards_per_model > 1 or self.gpu.flops_spread > 1

    def on_slower_host(self, factor: float) -> Self:
        overheads = self.gpu.overheads.on_slower_host(factor)
        return replace(self, gpu=replace(self.gpu, overheads=overheads))

    def step(self, pace: Pace = LIKELY_PACE) -> StepTime:
        batch_tokens = self.limits.max_num_batched_tokens
        served = Served(self.weights, self.kv_precision, self.layout, batch_tokens, self.even_routing)
        return StepTime(served, self.gpu, pace)

    def pools(self, traffic: Traffic) -> Pools:
        """Raises CannotSize if a replica cannot hold the weights and the longest request."""
        room = self.room
        if room.size.high < room.stream_bytes(traffic.longest_request):
            raise CannotSize(f"{self.gpu.name} cannot hold the weights and the cache of one request")
        prefix_bytes = room.prefix_bytes(traffic.shared_prefix)
        # A size of 0 would be divided by.
        own_bytes = cache(lambda tokens: max(1, room.stream_bytes(tokens) - prefix_bytes))

        def pool(size: float) -> KvPool:
            return KvPool(max(own_bytes(traffic.longest_request), size - prefix_bytes), own_bytes)

        return Pools(
            likely=pool((room.size.low + room.size.high) / 2),
            smallest=pool(room.size.low),
            largest=pool(room.size.high),
        )


def simulate(
    setup: Setup, traffic: Traffic, pool: KvPool | None = None, pace: Pace = LIKELY_PACE
) -> SimulatedRun:
    """Returns the figures of all replicas together. `pool` is the cache of each."""
    pool = pool or setup.pools(traffic).likely
    step = setup.step(pace)
    runs = []
    for part in traffic.split(setup.layout.replicas):
        runs += [_simulate_replica(setup, part.traffic, step, pool)] * part.replicas
    return runs[0] if len(runs) == 1 else _together(runs, traffic)


def _simulate_replica(setup: Setup, traffic: Traffic, step: StepTime, pool: KvPool) -> SimulatedRun:
    limits = setup.step_limits
    overheads = setup.gpu.overheads
    if not traffic.steady:
        return Scheduler(traffic, step, limits, pool, overheads).run()
    request = _mean_request(traffic)
    width = _widest_batch(limits, pool, request, traffic.concurrency)
    scheduler = Scheduler(traffic.enough_for_batch(width), step, limits, pool, overheads)
    run = scheduler.run_steady(_under_way(traffic, step, width))
    if not traffic.rate:
        return run
    # An open loop's throughput is the offered load, up to the server's capacity.
    completed = min(traffic.rate, capacity_rate(step, overheads, limits, width, request))
    return replace(run, output_throughput=completed * traffic.mean_reply)


def _together(runs: Sequence[SimulatedRun], traffic: Traffic) -> SimulatedRun:
    """Returns the figures of the replicas' runs, which went on side by side."""
    throughputs = [run.output_throughput for run in runs]
    # A faster replica serves more of the requests.
    weights = throughputs if all(throughputs) else None
    duration_s = max(run.duration_s for run in runs)
    counted_tokens = sum(reply for _, reply in traffic.lengths)
    return SimulatedRun(
        mean_ttft_ms=fmean([run.mean_ttft_ms for run in runs], weights),
        mean_tpot_ms=fmean([run.mean_tpot_ms for run in runs], weights),
        output_throughput=sum(throughputs) if traffic.steady else counted_tokens / duration_s,
        duration_s=duration_s,
        streams=max(run.streams for run in runs),
        preemptions=sum(run.preemptions for run in runs),
        ttfts_ms=[ttft for run in runs for ttft in run.ttfts_ms],
        tpots_ms=[tpot for run in runs for tpot in run.tpots_ms],
    )


def _under_way(traffic: Traffic, step: StepTime, width: int) -> list[UnderWay]:
    """Returns the batch of the settled load.

    Simulating how the batch builds up from idle could take many times longer.
    """
    request = _mean_request(traffic)
    streams = width
    if traffic.rate and (tpot_s := steady_tpot_s(step, width, request, traffic.rate)):
        streams = min(width, round(traffic.rate * (request.reply - 1) * tpot_s))
    # The longer a reply, the more likely it is to be under way.
    later_tokens = [tokens - 1 for _, tokens in traffic.lengths]
    if not any(later_tokens):
        return []
    chosen = random.Random(0).choices(traffic.lengths, weights=later_tokens, k=streams)
    under_way = []
    for number, (input_len, output_len) in enumerate(chosen):
        # The streams' progress is spread evenly over a reply.
        produced = int((output_len - 1) * (number + 0.5) / streams)
        under_way.append(UnderWay(input_len, output_len, max(1, produced)))
    return under_way


def _mean_request(traffic: Traffic) -> MeanRequest:
    prompt = round(traffic.mean_prompt)
    return MeanRequest(prompt, round(traffic.mean_reply), traffic.cached_tokens(prompt))


def capacity_of(setup: Setup, traffic: Traffic, pool: KvPool, pace: Pace = LIKELY_PACE) -> float:
    """Returns the requests per second that all replicas complete with full batches."""
    if not traffic.rate:  # the users of a closed loop put no limit on what the server could do
        traffic = replace(traffic, concurrency=None)
    step = setup.step(pace)
    request = _mean_request(traffic)
    limits = setup.step_limits
    completed = 0.0
    for part in traffic.split(setup.layout.replicas):
        width = _widest_batch(limits, pool, request, part.traffic.concurrency)
        completed += part.replicas * capacity_rate(step, setup.gpu.overheads, limits, width, request)
    return completed


def predict(setup: Setup, traffic: Traffic) -> Prediction:
    """Raises CannotSize if the cards cannot hold the weights and one request."""
    step = setup.step()
    pools = setup.pools(traffic)
    rate = traffic.rate or 0
    request = _mean_request(traffic)
    busiest = traffic.split(setup.layout.replicas)[0].traffic
    likely_run = simulate(setup, traffic, pools.likely)
    errors = setup.errors(request.prompt, likely_run.streams)
    error = errors.tpot
    # Where a speed is only a range, half of the error comes on top of that range's ends.
    slow = Pace(1 + error / 2, luck=-1)
    fast = Pace(1 - error / 2, luck=1)

    capacities = [capacity_of(setup, traffic, pool) for pool in pools]
    if setup.rests_on_luck:
        capacities.append(capacity_of(setup, traffic, pools.likely, slow))
        capacities.append(capacity_of(setup, traffic, pools.likely, fast))
    capacity = around(capacities, error)

    runs = [likely_run]
    if rate > _FAR_OVERLOAD_FACTOR * capacity.high:
        error = min(LARGEST_ERROR, max(error, _relative_margin(capacity)))
    elif rate or setup.rests_on_luck or _may_fill(pools.smallest, busiest):
        # A queue or a full cache magnifies an error, so the run is simulated slower and faster as well.
        runs.append(simulate(setup, traffic, pools.smallest, slow))
        runs.append(simulate(setup, traffic, pools.largest, fast))
    errors = Errors(tpot=error, ttft=max(error, errors.ttft))

    reasons = [doubt.why for doubt in setup.doubted(request.prompt, likely_run.streams)]
    if _must_cover_a_slow_host(setup, traffic):
        run = simulate(setup.on_slower_host(doubts.SLOW_HOST_FACTOR), traffic, pools.likely)
        runs.append(run)
        if _is_slower_than_its_errors(run, likely_run, errors):
            reasons.append(doubts.SLOW_HOST)

    overloaded = rate > capacity.value
    has_latencies = not (traffic.steady and overloaded)
    fastest_step_s = step.least(streams=1, context=0)
    ttft = tpot = None
    if has_latencies:
        ttft = around([run.mean_ttft_ms for run in runs], errors.ttft)
    if has_latencies and likely_run.mean_tpot_ms > 0:
        tpot = around([run.mean_tpot_ms for run in runs], error, least=1000 * fastest_step_s)

    if rate:
        streams = max(1, round(likely_run.streams))
    else:
        width = _widest_batch(setup.step_limits, pools.likely, request, busiest.concurrency)
        streams = min(width, len(busiest.lengths))
    steps = [step, setup.step(slow), setup.step(fast)] if setup.rests_on_luck else [step]
    decode_steps_ms = [1000 * each(streams, request.context) for each in steps]

    throughput = around([run.output_throughput for run in runs], error)
    if rate and traffic.steady:
        surely_completed = min((1 - _OFFERED_LOAD_ERROR) * rate, capacity.low)
        throughput = replace(throughput, low=min(throughput.value, surely_completed * traffic.mean_reply))
    highest_throughput = min(throughput.high, _most_tokens_per_second(traffic, fastest_step_s))
    return Prediction(
        mean_ttft_ms=ttft,
        mean_tpot_ms=tpot,
        decode_step_ms=around(decode_steps_ms, error, least=1000 * step.least(streams, request.context)),
        output_throughput=replace(throughput, high=max(throughput.value, highest_throughput)),
        duration_s=around([run.duration_s for run in runs], error),
        capacity_rate=capacity,
        overloaded=overloaded,
        preemptions=likely_run.preemptions,
        link_share=_link_share(step, streams, request),
        errors=errors,
        doubts=tuple(reasons),
        runs=tuple(runs),
    )


def _must_cover_a_slow_host(setup: Setup, traffic: Traffic) -> bool:
    """Says whether the load is a steady closed loop, on a host whose speed is not known.

    Much of such a loop's TTFT is the host's, whereas a counted load mostly waits for the prefills of its
    opening burst. A rate might overload the slow host, and its run would then have no settled figures.
    """
    return traffic.steady and not traffic.rate and not setup.gpu.tried


def _is_slower_than_its_errors(run: SimulatedRun, likely: SimulatedRun, errors: Errors) -> bool:
    has_slower_ttft = run.mean_ttft_ms > (1 + errors.ttft) * likely.mean_ttft_ms
    has_slower_tpot = run.mean_tpot_ms > (1 + errors.tpot) * likely.mean_tpot_ms
    return has_slower_ttft or has_slower_tpot


def _link_share(step: StepTime, streams: int, request: MeanRequest) -> float:
    """Returns the link's share of the mean step, in which as many requests begin as end."""
    prompts = streams / request.reply
    attending = prompts * step.attending(request.cached, request.prefilled)
    return step.link_share(streams, request.context, round(prompts * request.prefilled), attending)


def _relative_margin(figure: Predicted) -> float:
    """Returns how far the farther end of a range lies from its value, as a share of the value."""
    return max(1 - figure.low / figure.value, figure.high / figure.value - 1)


def _most_in_flight(traffic: Traffic) -> float:
    requests = math.inf if traffic.steady else len(traffic.lengths)
    return min(traffic.concurrency or math.inf, requests)


def _may_fill(pool: KvPool, traffic: Traffic) -> bool:
    """Says whether the requests in flight could need more cache than the pool has."""
    return _most_in_flight(traffic) * pool.stream_bytes(traffic.longest_request) > pool.room_bytes


def _most_tokens_per_second(traffic: Traffic, fastest_step_s: float) -> float:
    """Returns the throughput that no server could pass, as the load asks for no more."""
    most = _most_in_flight(traffic) / fastest_step_s
    if traffic.rate:
        most = min(most, traffic.rate * traffic.mean_reply)
    return most


def around(values: Sequence[float], share: float, least: float = 0) -> Predicted:
    """Returns the first value, in a range of ± `share` around it.

    The range is widened to include the other values, and does not go below `least`.
    """
    value = values[0]
    low = min(*values, value * (1 - share))
    high = max(*values, value * (1 + share))
    floor = min(least, value)
    return Predicted(value, max(low, floor), high)


def _widest_batch(limits: BatchLimits, pool: KvPool, request: MeanRequest, concurrency: int | None) -> int:
    cached = pool.room_bytes // pool.stream_bytes(int(request.context))
    return max(1, int(min(cached, limits.max_num_seqs, concurrency or math.inf)))
