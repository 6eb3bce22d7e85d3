"""What one replica completes in a steady state, worked out from the time of a step without a simulation.

The `width` of a batch is its number of streams.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gratbench.sizing.scheduler import BatchLimits
from gratbench.sizing.step import MOST_MERGED_STREAMS, Overheads, StepTime

_LIKELY_DEVIATIONS = 5  # a count further from its mean is too rare to matter


class MeanRequest(NamedTuple):
    prompt: int
    reply: int
    cached: int  # the prompt's first tokens, which need no prefill

    @property
    def prefilled(self) -> int:
        return self.prompt - self.cached

    @property
    def context(self) -> float:
        """Returns the tokens that the request holds halfway through its reply."""
        return self.prompt + self.reply / 2


def capacity_rate(
    step: StepTime, overheads: Overheads, limits: BatchLimits, width: int, request: MeanRequest
) -> float:
    """Returns the requests per second that the best batch of up to `width` streams completes."""
    batches = {width, min(width, MOST_MERGED_STREAMS)}  # a wider batch may be held up by the API server
    engine_rate = max(_completion_rate(step, limits, batch, request) for batch in batches)
    # With a small model and short replies, the engine could do more than the API server can take in.
    least_seconds = max(1 / engine_rate, overheads.intake_s(request.prompt))
    return 1 / least_seconds


def _completion_rate(step: StepTime, limits: BatchLimits, width: int, request: MeanRequest) -> float:
    """Returns the requests per second of a steady state, in which as many requests begin as end."""
    budget = limits.max_num_batched_tokens
    # Either the batch's width or the step's budget of tokens limits how many requests begin in a step.
    by_width = width / request.reply
    by_budget = budget / (request.prefilled + request.reply - 1)
    begun_per_step = min(by_width, by_budget)
    streams = round(begun_per_step * (request.reply - 1))
    attending = step.attending(request.cached, request.prefilled)

    def mixed_step_s(prompts: float, backlog: bool = False) -> float:
        """Returns the time of a step that prefills so many prompts, as well as decoding."""
        tokens = round(prompts * request.prefilled)
        return step(streams, request.context, tokens, prompts * attending, backlog)

    # Where prompts queue up, every step takes an even part of them.
    rate_with_a_queue = begun_per_step / mixed_step_s(begun_per_step, backlog=True)
    if by_budget < by_width:
        return rate_with_a_queue

    # A step's time jumps where it loses its CUDA graph. So each count of prompts is timed by itself.
    prompt_budget = max(1, budget - streams)
    mixed_share = 0.0
    mixed_s = 0.0
    for prompts, chance in _chances_of_endings(width, request.reply):
        chunks = math.ceil(prompts * request.prefilled / prompt_budget)
        mixed_share += chance * chunks
        mixed_s += chance * chunks * mixed_step_s(prompts / chunks)
    if mixed_share >= 1:
        return rate_with_a_queue
    return begun_per_step / (mixed_s + (1 - mixed_share) * step(streams, request.context))


def _chances_of_endings(width: int, reply: int) -> Iterator[tuple[int, float]]:
    """Yields each likely number of replies that end in one step, from 1 up, and its binomial chance."""
    mean = width / reply
    reach = _LIKELY_DEVIATIONS * max(1, math.sqrt(mean))
    for ended in range(max(1, math.ceil(mean - reach)), min(width, math.floor(mean + reach)) + 1):
        yield ended, math.comb(width, ended) * (reply - 1) ** (width - ended) / reply**width


def steady_tpot_s(step: StepTime, width: int, request: MeanRequest, rate: float) -> float | None:
    """Returns the TPOT at which the batch holds what arrives during one reply (Little's law).

    Returns None if the prompts alone would take all of the time.
    """
    attending = step.attending(request.cached, request.prefilled)
    streams = 1
    # A larger batch has slower steps, and slower steps keep more requests in flight. So the batch is grown
    # until it holds all of them.
    while True:
        decode_s = step(streams, request.context)
        prompt_s = step(streams, request.context, request.prefilled, attending) - decode_s
        decoding_share = 1 - rate * prompt_s
        if decoding_share <= 0:
            return None
        needed = min(width, 1 + round(rate * request.reply * decode_s / decoding_share))
        if needed <= streams:
            return decode_s / decoding_share
        streams = needed
