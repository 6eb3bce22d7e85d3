"""What one deployment would do under a load, and whether that meets the limits.

The limits are the user's highest acceptable latencies, under the keys `ttft_ms` and `tpot_ms`. Each
prediction is a range, and a limit is met only if the whole range is within it. The limits are on the means,
unless the load has an attainment: then that share of the requests must meet them all.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

from gratbench.advice.deployment import Deployment, Load
from gratbench.config.precisions import nominal_bits
from gratbench.metrics import GIB
from gratbench.sizing.layout import Layout
from gratbench.sizing.memory import Range, weights_bytes
from gratbench.sizing.predict import Predicted, Prediction, Setup, predict
from gratbench.sizing.tails import Tails, predict_tails

MOST_USERS = 1024  # vLLM's largest default batch
_RECHECKED_USER_COUNTS = 8  # TTFT can dip as a user is added, when prompts fall into other steps
_MOST_USERS_TO_RECHECK = 256  # among more, those few hardly matter, and each takes long to simulate
# Every rate with two significant digits from 0.001 to 99,000, in rising order.
_ROUND_RATES = [float(f"{mantissa}e{power}") for power in range(-4, 4) for mantissa in range(10, 100)]


Meets = Literal["yes", "maybe", "no"]  # maybe: a limit lies within the predicted range


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A model at one precision and cache precision, in one layout.

    A proposal that cannot hold one request has no figures. One that holds only some of the users has the
    figures of a server at which the others wait. One whose speed is unknown has only its memory.
    """

    model: str
    precision: str
    kv_precision: str
    layout: Layout
    parameters: int
    weights_bytes: int
    max_positions: int
    fits: bool
    requests_held: int  # how many whole requests the caches are sure to hold at once
    meets: bool = False  # true only if each predicted range lies wholly within its limit
    verdict: Meets = "no"
    why_not: str | None = None
    speed_unknown: str | None = None  # why the model's speed cannot be predicted
    # The highest ratio of a predicted range's top to its limit; a ratio above 1 fails.
    limit_share: float | None = None
    least_limit_share: float | None = None  # the same for the bottoms of the ranges
    mean_ttft_ms: Predicted | None = None
    mean_tpot_ms: Predicted | None = None
    steady_tpot_ms: Predicted | None = None  # equals `mean_tpot_ms` if the load is a rate
    decode_step_ms: Predicted | None = None
    output_throughput: Predicted | None = None
    capacity_rate: Predicted | None = None
    overloaded: bool | None = None
    # The latencies that the load's attainment of the requests stay within, and the share that meets the
    # limits. All are None if the load has no attainment.
    tail_ttft_ms: Predicted | None = None
    tail_tpot_ms: Predicted | None = None
    attainment: Predicted | None = None
    link_share: float | None = None  # of a step's time, in which the cards exchange activations
    doubts: tuple[str, ...] = ()  # why the ranges are as wide as they are
    # The command line that starts the server.
    command: str | None = None
    # The gratbench command line that measures what was predicted.
    verify: str | None = None

    @property
    def has_room(self) -> bool:
        """Says whether the cache may hold a request."""
        return bool(self.requests_held or self.output_throughput)

    @property
    def variant(self) -> tuple[str, str, str]:
        """Returns what the layouts of one model and its precisions have in common."""
        return self.model, self.precision, self.kv_precision

    @property
    def variant_label(self) -> str:
        cache = " with an FP8 cache" if self.kv_precision == "fp8" else ""
        return f"{self.model} at {self.precision}{cache}"

    @property
    def label(self) -> str:
        return f"{self.variant_label} as {self.layout.label}" if self.layout.label else self.variant_label


class Trial(NamedTuple):
    """A way to serve the load, with what is predicted for it."""

    deployment: Deployment
    proposal: Proposal

    def is_layout_of(self, other: "Trial") -> bool:
        return self.proposal.variant == other.proposal.variant


@dataclass(frozen=True)
class _Check:
    """A predicted range against its limit. Both ends are shares of the limit, so above 1 is too much."""

    low: float
    high: float
    complaint: str  # what to say if the check fails


def propose(deployment: Deployment, load: Load, limits: Mapping[str, float]) -> Proposal:
    setup = deployment.setup(load)
    requests_held = _requests_held(setup, load)
    no_room = _no_room(setup, load, requests_held)
    without_figures = Proposal(
        model=deployment.model.name,
        precision=deployment.precision,
        kv_precision=deployment.kv_precision,
        layout=deployment.layout,
        parameters=setup.arch.parameters,
        weights_bytes=weights_bytes(setup.arch, setup.precision),
        max_positions=setup.arch.max_positions,
        fits=no_room is None,
        requests_held=requests_held.low,
        why_not=no_room,
        speed_unknown=setup.arch.speed_unknown,
    )
    if setup.arch.speed_unknown:
        return _judged_by_memory(without_figures, deployment, load, limits)
    if not requests_held.high:
        return without_figures
    traffic = load.traffic(deployment.layout.replicas)
    prediction = predict(setup, traffic)
    predicted = _with_figures(without_figures, prediction, load)
    tails = None
    if load.attainment and prediction.mean_ttft_ms:
        tails = predict_tails(setup, traffic, prediction, limits, load.attainment)
        predicted = replace(
            predicted, tail_ttft_ms=tails.ttft_ms, tail_tpot_ms=tails.tpot_ms, attainment=tails.attainment
        )
    if no_room:
        return predicted
    checks = _checks(prediction, tails, load, limits)
    failed = [check for check in checks if check.high > 1]
    return replace(
        predicted,
        meets=not failed,
        verdict=_verdict(failed),
        why_not=", and ".join(check.complaint for check in failed) or None,
        limit_share=max((check.high for check in checks), default=None),
        least_limit_share=max((check.low for check in checks), default=None),
        command=deployment.serve_line(load),
        verify=deployment.verify_line(load, limits),
    )


def _judged_by_memory(
    proposal: Proposal, deployment: Deployment, load: Load, limits: Mapping[str, float]
) -> Proposal:
    """Users who wait for their replies need only room. A rate or a limit needs a speed as well."""
    if not proposal.fits:
        return proposal
    proposal = replace(
        proposal, command=deployment.serve_line(load), verify=deployment.verify_line(load, limits)
    )
    if limits or load.rate:
        return replace(proposal, verdict="maybe", why_not="its speed is not known")
    return replace(proposal, meets=True, verdict="yes")


def _with_figures(proposal: Proposal, prediction: Prediction, load: Load) -> Proposal:
    return replace(
        proposal,
        mean_ttft_ms=prediction.mean_ttft_ms,
        mean_tpot_ms=prediction.mean_tpot_ms,
        steady_tpot_ms=prediction.mean_tpot_ms if load.rate else None,
        decode_step_ms=prediction.decode_step_ms,
        output_throughput=prediction.output_throughput,
        capacity_rate=prediction.capacity_rate,
        overloaded=prediction.overloaded,
        link_share=prediction.link_share,
        doubts=prediction.doubts,
    )


def _verdict(failed: Sequence[_Check]) -> Meets:
    if not failed:
        return "yes"
    return "no" if any(check.low > 1 for check in failed) else "maybe"


def tried_four_bits(candidates: Sequence[Proposal]) -> bool:
    return any(nominal_bits(candidate.precision) <= 4 for candidate in candidates)


def most_users(deployment: Deployment, load: Load, limits: Mapping[str, float]) -> int:
    """Returns how many users at once would meet the limits, on a deployment that carries this load."""

    @cache  # the bisection and the checks below it ask about some of the same counts
    def fails(users: int) -> bool:
        return not propose(deployment, replace(load, concurrency=users, rate=None), limits).meets

    requests_held = min(_requests_held(deployment.setup(load), load).low, MOST_USERS)
    if not limits:
        return requests_held
    # The load's own users are known to meet the limits, so only higher counts are searched.
    carried = load.concurrency or 0
    more_users = range(carried + 1, requests_held + 1)
    most = carried + bisect_left(more_users, True, key=fails)
    if most > _MOST_USERS_TO_RECHECK:
        return most
    # The search assumes that more users never do better, so the counts just below its answer are checked.
    for users in range(max(carried + 1, most - _RECHECKED_USER_COUNTS), most):
        if fails(users):
            fewer_users = range(users - 1, carried, -1)
            return next((fewer for fewer in fewer_users if not fails(fewer)), carried)
    return most


def highest_rate(deployment: Deployment, load: Load, limits: Mapping[str, float]) -> float | None:
    """Returns the highest rate that would meet the limits, to two digits, or None if the load has no rate."""

    def fails(rate: float) -> bool:
        return not propose(deployment, replace(load, rate=rate), limits).meets

    if not load.rate:
        return None
    capacity = predict(deployment.setup(load), load.traffic(deployment.layout.replicas)).capacity_rate.low
    higher_rates = [rate for rate in _ROUND_RATES if load.rate < rate <= capacity]
    # Bisection works as False sorts before True, and the rates that pass come before those that fail.
    first_failing = bisect_left(higher_rates, True, key=fails)
    return higher_rates[first_failing - 1] if first_failing > 0 else load.rate


def burst_ttft_ms(trial: Trial, load: Load) -> Predicted | None:
    """Returns the mean TTFT if all users send together, or None unless there are several users."""
    if not (load.concurrency and load.concurrency > 1 and trial.proposal.mean_ttft_ms):
        return None
    return predict(trial.deployment.setup(load), load.burst(load.concurrency)).mean_ttft_ms


def _requests_held(setup: Setup, load: Load) -> Range:
    """Returns how many whole requests the caches hold, with the engine's highest and lowest overhead."""
    if load.tokens > setup.arch.max_positions:
        return Range(0, 0)
    return setup.room.streams_held(load.tokens, load.shared_prefix_len)


def _no_room(setup: Setup, load: Load, requests_held: Range) -> str | None:
    """Returns why the load does not fit, or None if it does."""
    if load.tokens > setup.arch.max_positions:
        return (
            f"a request of {load.tokens:,} tokens is longer than its {setup.arch.max_positions:,} positions"
        )
    if not requests_held.low:
        weights = f"{max(setup.room.weights_by_stage) / GIB:,.1f} GiB of weights"
        if setup.layout.cards > 1:
            weights += " on a card"
        leave = "may leave" if requests_held.high else "leave"  # that depends on the engine's overhead
        return f"its {weights} {leave} too little room for the cache of one request"
    if requests_held.low < (load.concurrency or 1):
        return f"its cache is sure to hold only {requests_held.low:,} of the {load.concurrency:,} users"
    return None


def _checks(
    prediction: Prediction, tails: Tails | None, load: Load, limits: Mapping[str, float]
) -> list[_Check]:
    checks = []
    if load.rate:
        checks.append(_capacity_check(prediction, load.rate))
    ttft = tails.ttft_ms if tails else prediction.mean_ttft_ms
    tpot = tails.tpot_ms if tails else prediction.mean_tpot_ms
    if ttft and limits.get("ttft_ms"):
        checks.append(_latency_check(latency_name("TTFT", load), ttft, limits["ttft_ms"]))
    if tpot and limits.get("tpot_ms"):
        checks.append(_latency_check(latency_name("TPOT", load), tpot, limits["tpot_ms"]))
    # Each limit may be met by enough requests, and yet too few requests meet both.
    if tails and load.attainment and len(limits) > 1 and all(check.high <= 1 for check in checks):
        checks.append(_attainment_check(tails.attainment, load.attainment))
    return checks


def latency_name(latency: str, load: Load) -> str:
    """Names the figure that a limit is on, such as "TTFT" for the mean or "p95 TTFT"."""
    return f"p{100 * load.attainment:g} {latency}" if load.attainment else latency


def _attainment_check(attained: Predicted, required: float) -> _Check:
    complaint = f"as few as {attained.low:.1%} of its requests may meet both limits"
    # Both ends are above 1 only if even the best case is too low.
    return _Check(low=1 + required - attained.high, high=1 + required - attained.low, complaint=complaint)


def _capacity_check(prediction: Prediction, rate: float) -> _Check:
    capacity = prediction.capacity_rate
    if rate > capacity.high:
        state = "is"
    elif prediction.overloaded:
        state = "is probably"
    else:
        state = "may be"
    completes = f"{_rate(capacity.low)} to {_rate(capacity.high)} requests per second"
    complaint = f"it {state} overloaded, as it completes {completes}"
    return _Check(low=rate / capacity.high, high=rate / capacity.low, complaint=complaint)


def _latency_check(name: str, latency: Predicted, limit: float) -> _Check:
    state = "is above" if latency.low > limit else "may be above"
    complaint = (
        f"its {name} of {latency.low:,.1f} to {latency.high:,.1f} ms {state} the limit of {limit:,g} ms"
    )
    return _Check(low=latency.low / limit, high=latency.high / limit, complaint=complaint)


def _rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"
