"""The figures of a pass or a window, by the definitions of `vllm bench serve`.

Only successful requests are in them.

A pass is one sending of a counted load, and a window is one measured stretch of a steady load. The prefill is
the server's reading of a prompt, and decoding is its making of the later tokens.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gratbench.load.metrics import FAILURES, PERCENTILES, STATISTICS
from gratbench.load.passes import Pass
from gratbench.load.table import (
    Span,
    Table,
    occupancy,
    prompt_tokens,
    successes,
    successful,
    table_of,
    values,
    within,
)
from gratbench.metrics import Reading, Readings, Unknown

NONE_SUCCEEDED = Unknown("no request succeeded")
NONE_DUE = Unknown("no request was due in a window")
NO_DECODE = Unknown("no reply had two tokens in separate chunks")
HELD_BACK = Unknown("the events came in bursts, as from a proxy that buffers the stream")
UNSTREAMED = Unknown("the server counts tokens that it does not stream, such as hidden reasoning")
_MOST_HIDDEN_SHARE = 0.1  # of the replies; with more, the others are no fair sample
# These figures assume that the first streamed token marks the end of the prefill.
_OF_PHASES = ("decode_step_ms", "prefill_stall_ms", "mean_decode_batch", "prefill_throughput")
MOST_GAPS = 10_000_000  # past this, ITL is taken from an even sample of the requests
_MOST_SAMPLED_ROWS = 2000
_NEXT_REQUEST_S = 0.002  # within this, a closed loop has sent its next request
# Steps without a prefill stand for all steps only if their batch is nearly as large. It must have
# _LEAST_BATCH_SHARE of the mean number of streams, less _FEW_STREAMS.
_LEAST_BATCH_SHARE = 0.75
_FEW_STREAMS = 2
_WITHIN_STEP_SHARE = 0.2  # of a reply's mean gap; no step is so much quicker than the others


@dataclass(frozen=True)
class Measured:
    """A counted pass, or a window of a steady load."""

    span: Span
    own: Table  # the requests that belong to it
    around: Table  # all that were sent, as they shared the server
    output_tokens: float  # that arrived in the span
    timed: Table  # those of its successful requests whose gaps are kept
    gaps_ms: NDArray[np.float32]  # between their chunks, request after request
    # The requests served in the span, each counted by the share of its tokens that arrived in it. If None,
    # the successful requests of `own` are counted instead.
    requests: float | None = None

    @classmethod
    def of(cls, sent: Pass, limits: Mapping[str, float]) -> Self:
        table = table_of(sent.rows, limits)
        tokens = successes(table, "output_tokens").sum()
        return cls(sent.window, table, table, tokens, successful(table), sent.gaps_ms)

    @property
    def duration_s(self) -> float:
        return self.span[1] - self.span[0]

    @property
    def absent(self) -> Unknown:
        """Returns why a figure of its successful requests is missing."""
        if not self.own.size:
            return NONE_DUE
        return NO_DECODE if self.own["succeeded"].any() else NONE_SUCCEEDED


def figures(sent: Pass, limits: Mapping[str, float]) -> Readings:
    measured = Measured.of(sent, limits)
    turns = turn_figures(measured, sent.unsent) if sent.conversational else {}
    return figures_of(measured, bool(limits)) | turns


def figures_of(measured: Measured, limited: bool, tokens_per_step: Reading = 1) -> Readings:
    """Returns the figures. `limited` says whether the table was made with any limits.

    A decode step makes more than one token of a reply only under speculation.
    """
    readings = _totals(measured, limited)
    for name in ("ttft_ms", "tpot_ms", "e2el_ms"):
        readings |= statistics(name, values(measured.own, name), measured.absent)
    readings |= statistics("itl_ms", measured.gaps_ms, measured.absent)
    readings |= _client_side(measured)
    readings |= _phase_figures(measured)
    readings |= _step_figures(measured, tokens_per_step)
    readings |= _lengths(measured)
    return readings | hidden_figures(measured.own)


def hidden_figures(table: Table) -> Readings:
    """Returns an Unknown for each figure that these requests cannot show.

    That happens if too many streams did not follow the model's pace: a proxy held their chunks back, or the
    server made tokens that it did not stream.
    """
    good = successful(table)
    per_token = [f"{statistic}_tpot_ms" for statistic in STATISTICS]
    per_chunk = [f"{statistic}_itl_ms" for statistic in STATISTICS]
    most = _MOST_HIDDEN_SHARE * good.size
    if good["held_back"].sum() > most:
        return dict.fromkeys([*per_token, *per_chunk, *_OF_PHASES], HELD_BACK)
    # NaN means that some tokens were not streamed, but that their number is unknown.
    if np.isnan(good["unstreamed_tokens"]).sum() > most:
        return dict.fromkeys([*per_token, *_OF_PHASES], UNSTREAMED)
    if np.count_nonzero(good["unstreamed_tokens"]) > most:
        return dict.fromkeys(_OF_PHASES, UNSTREAMED)
    return {}


def statistics(name: str, samples: NDArray[np.floating], absent: Unknown) -> Readings:
    if not samples.size:
        return {f"{statistic}_{name}": absent for statistic in STATISTICS}
    return {f"mean_{name}": float(samples.mean(dtype=np.float64))} | percentiles(name, samples)


def percentiles(name: str, samples: NDArray[np.floating]) -> Readings:
    results = np.percentile(samples, list(PERCENTILES.values()))
    return {f"{word}_{name}": float(result) for word, result in zip(PERCENTILES, results, strict=True)}


def turn_figures(measured: Measured, unsent: int) -> Readings:
    """Returns the figures that only conversations have."""
    own = measured.own
    first = own["turn"] == 1
    no_first = Unknown("no first turn succeeded")
    no_later = Unknown("no later turn succeeded")
    return {
        "mean_first_turn_ttft_ms": _mean(values(own[first], "ttft_ms"), no_first),
        "mean_later_turn_ttft_ms": _mean(values(own[~first], "ttft_ms"), no_later),
        "conversations": int(first.sum()),
        "failed_conversations": int(np.count_nonzero(own["failure"])),
        "unsent_turns": unsent,
    }


def in_flight(measured: Measured) -> list[Span]:
    """Returns the spans in which the server held at least one request."""
    around = measured.around
    start, end = measured.span
    held = (around["failure"] == 0) & (around["sent_s"] <= end) & (around["ended_s"] >= start)
    order = np.argsort(around["sent_s"][held])
    sends = np.maximum(around["sent_s"][held][order], start)
    busy_until = np.minimum(np.maximum.accumulate(around["ended_s"][held][order]), end)
    if not sends.size:
        return []
    idle_after = np.flatnonzero(sends[1:] > busy_until[:-1] + _NEXT_REQUEST_S)
    starts = sends[[0, *(idle_after + 1)]]
    ends = busy_until[[*idle_after, -1]]
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _mean(samples: NDArray[np.float64], absent: Unknown) -> Reading:
    return float(samples.mean()) if samples.size else absent


def _totals(measured: Measured, limited: bool) -> Readings:
    own = measured.own
    completed = int(own["succeeded"].sum())
    failures = np.bincount(own["failure"], minlength=len(FAILURES) + 1)[1:]
    input_tokens = round(prompt_tokens(own)[own["succeeded"]].sum())
    within_limits = int(own["within_limits"].sum())
    no_limits = Unknown("no serving.slo limit is set")
    all_failed = own.size > 0 and not completed

    def per_second(amount: float) -> Reading:
        return NONE_SUCCEEDED if all_failed else float(amount / measured.duration_s)

    served = completed if measured.requests is None else measured.requests
    # A window with no success of its own takes its mean prompt length from all the requests.
    sample = own if completed else measured.around
    mean_input = prompt_tokens(sample)[sample["succeeded"]].sum() / max(1, sample["succeeded"].sum())
    attainment: Reading = NONE_DUE
    goodput: Reading = NONE_DUE
    output_goodput: Reading = NONE_DUE
    if own.size:
        attainment = within_limits / own.size
        goodput = per_second(served * within_limits / max(1, completed))
        output_goodput = per_second(measured.output_tokens * _token_share_within_limits(own))
    return {
        "completed": completed,
        "failed": own.size - completed,
        **{f"failed_{reason}": int(count) for reason, count in zip(FAILURES, failures, strict=True)},
        "total_input_tokens": input_tokens,
        "total_output_tokens": round(measured.output_tokens),
        "duration_s": measured.duration_s,
        "request_throughput": per_second(served),
        "output_throughput": per_second(measured.output_tokens),
        "total_token_throughput": per_second(served * mean_input + measured.output_tokens),
        "request_goodput": goodput if limited else no_limits,
        "output_goodput": output_goodput if limited else no_limits,
        "slo_attainment": attainment if limited else no_limits,
    }


def _token_share_within_limits(requests: Table) -> float:
    """Returns the share of the successful requests' output tokens whose request met every limit."""
    all_tokens = successes(requests, "output_tokens").sum()
    timely_tokens = successes(requests[requests["within_limits"]], "output_tokens").sum()
    return float(timely_tokens / all_tokens) if all_tokens else 0.0


def _client_side(measured: Measured) -> Readings:
    own = measured.own
    around = measured.around
    absent = measured.absent
    waits = values(own, "slot_wait_ms")
    errors = np.nan_to_num(own["write_ms"]) + np.nan_to_num(own["first_read_delay_ms"])
    open_requests, seconds = occupancy(around["sent_s"], around["ended_s"], measured.span)
    mean_concurrency: Reading = NONE_SUCCEEDED
    if absent is not NONE_SUCCEEDED:
        mean_concurrency = float(open_requests @ seconds) / measured.duration_s
    return {
        "mean_connect_ms": _mean(values(own, "connect_ms"), Unknown("no connection was opened")),
        "mean_slot_wait_ms": _mean(waits, absent),
        "p99_slot_wait_ms": float(np.percentile(waits, 99)) if waits.size else absent,
        "mean_schedule_lag_ms": _mean(successes(own, "schedule_lag_ms"), absent),
        "ttft_client_error_ms": _mean(errors[own["succeeded"]].astype(np.float64), absent),
        "mean_first_read_delay_ms": _mean(successes(own, "first_read_delay_ms"), absent),
        "mean_last_read_delay_ms": _mean(successes(own, "last_read_delay_ms"), absent),
        "mean_concurrency_sent": mean_concurrency,
        "peak_concurrency_sent": int(open_requests.max(initial=0)),
    }


def _phase_figures(measured: Measured) -> Readings:
    """Returns the mean decode batch, and the prompt tokens read per second of prefill.

    Both are those of one replica, as each replica batches only its own requests.
    """
    if measured.absent is NONE_SUCCEEDED:
        return {"mean_decode_batch": NONE_SUCCEEDED, "prefill_throughput": NONE_SUCCEEDED}
    around = measured.around
    start, end = measured.span
    stream_seconds = 0.0
    batch_seconds = 0.0  # as the mean token sees it: a batch of 16 weighs 16 times as much as a stream alone
    prefill_s = 0.0
    for times in _times_by_replica(around).values():
        decoding, seconds = occupancy(times.firsts, times.lasts, measured.span)
        stream_seconds += float(decoding @ seconds)
        batch_seconds += float(decoding**2 @ seconds)
        awaiting, waited = occupancy(times.sends, np.nan_to_num(times.firsts, nan=end), measured.span)
        prefill_s += float(waited[awaiting > 0].sum())
    answered = (around["failure"] == 0) & within(around["first_token_s"], (start, np.nextafter(end, np.inf)))
    cached_tokens = np.nansum(around["cached_tokens"][answered], dtype=np.float64)
    prefilled_tokens = max(0.0, float(prompt_tokens(around)[answered].sum() - cached_tokens))
    return {
        "mean_decode_batch": batch_seconds / stream_seconds if stream_seconds else NO_DECODE,
        "prefill_throughput": prefilled_tokens / prefill_s if prefill_s else NONE_DUE,
    }


class _Times(NamedTuple):
    """When some requests were sent, and had their first and their last token."""

    sends: NDArray[np.float64]
    firsts: NDArray[np.float64]
    lasts: NDArray[np.float64]


def _times_by_replica(requests: Table) -> dict[int, _Times]:
    """Returns the times of the requests that did not fail, by their replica."""
    times = {}
    for replica in np.unique(requests["replica"]).tolist():
        kept = (requests["replica"] == replica) & (requests["failure"] == 0)
        times[replica] = _Times(
            requests["sent_s"][kept], requests["first_token_s"][kept], requests["last_token_s"][kept]
        )
    return times


@dataclass
class _Gaps:
    """Sums over some of the gaps between chunks."""

    count: int = 0
    ms: float = 0
    streams: int = 0  # that were decoding in them

    def add(self, gaps_ms: NDArray[np.float32], streams: NDArray[np.intp]) -> None:
        self.count += gaps_ms.size
        self.ms += float(gaps_ms.sum(dtype=np.float64))
        self.streams += int(streams.sum())


def _step_figures(measured: Measured, tokens_per_step: Reading) -> Readings:
    """Splits the time per token by whether any request to the same replica awaited its first token meanwhile.

    Gaps in which none did are pure decode steps, and give `decode_step_ms`. The rest of the mean time per
    token is put down to other requests' prefills, as `prefill_stall_ms`.
    """
    names = ("decode_step_ms", "prefill_stall_ms")
    timed = measured.timed
    if not measured.gaps_ms.size:
        return dict.fromkeys(names, measured.absent)
    # What never came is NaN, which sorts last, and so lies after every gap.
    times_by_replica = _times_by_replica(measured.around)
    for times in times_by_replica.values():
        for column in times:
            column.sort()
    # The gaps of request number n lie in `gaps_ms` from bounds[n] to bounds[n + 1].
    bounds = np.append(0, np.cumsum(timed["chunks"].astype(np.int64) - 1))
    all_gaps = _Gaps()
    decode_gaps = _Gaps()  # those in which no request awaited its first token
    tokens = 0
    for row in range(0, timed.size, 1 + timed.size // _MOST_SAMPLED_ROWS):
        gaps = measured.gaps_ms[bounds[row] : bounds[row + 1]]
        if not gaps.size:
            continue
        sends, firsts, lasts = times_by_replica[int(timed["replica"][row])]
        edges = timed["first_token_s"][row] + np.cumsum(np.append(0.0, gaps)) / 1000
        answered = firsts.searchsorted(edges[:-1], "right")
        streams = answered - lasts.searchsorted(edges[:-1], "right")
        no_prefill = sends.searchsorted(edges[1:]) <= answered
        if tokens_per_step != 1:
            no_prefill = no_prefill[_first_gaps_of_steps(gaps)]
        all_gaps.add(gaps, streams)
        decode_gaps.add(gaps[no_prefill], streams[no_prefill])
        tokens += max(gaps.size, int(np.nan_to_num(timed["output_tokens"][row])) - 1)
    if not all_gaps.count:
        return dict.fromkeys(names, NO_DECODE)
    # The steps of a batch that is draining are quicker for being narrow, and say little of the others.
    least_streams = _LEAST_BATCH_SHARE * all_gaps.streams / all_gaps.count - _FEW_STREAMS
    if not decode_gaps.count or decode_gaps.streams / decode_gaps.count < least_streams:
        return dict.fromkeys(names, Unknown("at the typical batch size, a prefill was always in progress"))
    # A chunk may hold several tokens, so the time per gap is turned into a time per token.
    token_ms = decode_gaps.ms / decode_gaps.count * all_gaps.count / tokens
    step_ms = tokens_per_step if isinstance(tokens_per_step, Unknown) else token_ms * tokens_per_step
    return {"decode_step_ms": step_ms, "prefill_stall_ms": max(0.0, all_gaps.ms / tokens - token_ms)}


def _first_gaps_of_steps(gaps_ms: NDArray[np.float32]) -> NDArray[np.intp]:
    """Returns, for each gap, the index of the gap with which its decode step began.

    llama.cpp sends a step's tokens as separate chunks, all at once. The tiny gaps between those belong to
    that step, even if the prefill that delayed it has ended by then.
    """
    begins_a_step = gaps_ms > _WITHIN_STEP_SHARE * gaps_ms.mean()
    return np.maximum.accumulate(np.where(begins_a_step, np.arange(gaps_ms.size), 0))


def _lengths(measured: Measured) -> Readings:
    own = measured.own
    absent = measured.absent
    uncounted = Unknown("the server sent no prompt count")
    return {
        "mean_input_len_asked": _mean(successes(own, "input_tokens_asked"), absent),
        "mean_input_len_expected": _mean(successes(own, "input_tokens_expected"), absent),
        "mean_input_len": _mean(successes(own, "input_tokens"), uncounted),
        "mean_output_len_asked": _mean(successes(own, "output_tokens_asked"), absent),
        "mean_output_len": _mean(successes(own, "output_tokens"), absent),
        "cut_reply_share": _mean(np.sign(successes(own, "cut_tokens")), absent),
    }
