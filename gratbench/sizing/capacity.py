"""What one replica completes in a steady state, worked out from the time of a step without a simulation.

The `width` of a batch is its number of streams.
"""

import math
from typing import NamedTuple

from gratbench.sizing.scheduler import BatchLimits
from gratbench.sizing.step import MOST_MERGED_STREAMS, Overheads, StepTime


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
    begun_per_step = min(width / request.reply, budget / (request.prefilled + request.reply - 1))
    streams = round(begun_per_step * (request.reply - 1))
    # A prompt is cut into chunks, each of which gets what the streams leave of the budget.
    chunks = math.ceil(request.prefilled / max(1, budget - streams))
    # A mixed step prefills prompts as well as decoding. With few prompts, only this share of steps is mixed.
    mixed_share = min(1, begun_per_step * chunks)
    prompts = begun_per_step / mixed_share
    mixed_step_s = step(
        streams,
        request.context,
        round(prompts * request.prefilled),
        prompts * step.attending(request.cached, request.prefilled),
        backlog=mixed_share == 1,
    )
    mean_step_s = mixed_share * mixed_step_s + (1 - mixed_share) * step(streams, request.context)
    return begun_per_step / mean_step_s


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
