"""The latencies of single requests, for limits that a share of all requests must meet.

The attainment is the share of requests that meet every limit. A tail is the latency that a given share of
the requests stay within.
"""

import math
import random
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gratbench.sizing.predict import LARGEST_ERROR, Predicted, Prediction, Setup, around, simulate
from gratbench.sizing.scheduler import SimulatedRun, Traffic
from gratbench.sizing.step import Errors, Pace

# A tail is predicted less well than a mean, as it also holds the host's hiccups. Those only add time, so only
# the top of a range is widened by this factor.
_TAIL_ERROR_FACTOR = 1.5
# Users with replies of one length take even turns, so their prompts never meet. Real replies differ in
# length. The top of a closed loop's range comes from so many requests, with replies that vary by this share.
_MEETING_REQUESTS = 300
_REPLY_VARIATION = 0.25


@dataclass(frozen=True)
class Tails:
    ttft_ms: Predicted
    tpot_ms: Predicted | None  # None for replies of one token
    attainment: Predicted


def predict_tails(
    setup: Setup, traffic: Traffic, prediction: Prediction, limits: Mapping[str, float], share: float
) -> Tails:
    """Returns the tails of `share` of the requests. `limits` may have the keys ttft_ms and tpot_ms."""
    runs = list(prediction.runs)
    if not traffic.rate:
        slow = Pace(1 + prediction.errors.tpot / 2)
        runs.append(simulate(setup, _with_uneven_replies(traffic), pace=slow))
    below = prediction.errors
    above = Errors(*(min(LARGEST_ERROR, _TAIL_ERROR_FACTOR * error) for error in below))

    tpot = None
    if mean := prediction.mean_tpot_ms:
        tpots = [_quantile(_tpots(run), share) for run in runs]
        tpot = _tail(tpots, below.tpot, above.tpot, least=mean.low)
    attained = [attainment_of(run, limits) for run in runs]
    at_the_top = attainment_of(runs[0], limits, ttft_factor=1 + above.ttft, tpot_factor=1 + above.tpot)
    at_the_bottom = attainment_of(runs[0], limits, ttft_factor=1 - below.ttft, tpot_factor=1 - below.tpot)
    return Tails(
        ttft_ms=_tail([_quantile(run.ttfts_ms, share) for run in runs], below.ttft, above.ttft),
        tpot_ms=tpot,
        attainment=Predicted(attained[0], low=min(*attained, at_the_top), high=max(*attained, at_the_bottom)),
    )


def _tail(values: Sequence[float], error_below: float, error_above: float, least: float = 0) -> Predicted:
    return replace(around(values, error_above), low=around(values, error_below, least).low)


def _with_uneven_replies(traffic: Traffic) -> Traffic:
    chance = random.Random(0)
    requests = max(len(traffic.lengths), _MEETING_REQUESTS)
    lengths = []
    for prompt, reply in chance.choices(traffic.lengths, k=requests):
        factor = chance.uniform(1 - _REPLY_VARIATION, 1 + _REPLY_VARIATION)
        lengths.append((prompt, max(1, round(reply * factor))))
    return replace(traffic, lengths=lengths, arrivals=[0] * requests)


def _tpots(run: SimulatedRun) -> Sequence[float]:
    """Replies may be so long that none ends within the run. Each then has about the mean TPOT."""
    return run.tpots_ms or [run.mean_tpot_ms]


def _quantile(latencies: Sequence[float], share: float) -> float:
    return sorted(latencies)[math.ceil(share * len(latencies)) - 1]


def attainment_of(
    run: SimulatedRun, limits: Mapping[str, float], ttft_factor: float = 1, tpot_factor: float = 1
) -> float:
    """Returns the attainment if every latency were multiplied by its factor.

    The requests that miss the two limits are taken to be different ones, which is the worst case.
    """
    missed = _missed_share(run.ttfts_ms, limits.get("ttft_ms", math.inf) / ttft_factor)
    missed += _missed_share(_tpots(run), limits.get("tpot_ms", math.inf) / tpot_factor)
    return max(0, 1 - missed)


def _missed_share(latencies: Sequence[float], limit: float) -> float:
    return 1 - bisect_right(sorted(latencies), limit) / len(latencies)
