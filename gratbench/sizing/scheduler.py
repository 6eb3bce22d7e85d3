"""vLLM's scheduler, simulated.

Each step has a budget of tokens. Running requests are served first. Waiting requests get the rest of the
budget, in order of arrival and in chunks. A request starts only if the cache has room for its whole prompt.

When the cache runs out, the newest request is preempted. When that request resumes, the part of its cache
that other requests have overwritten is computed again.

The host plans and launches a step while the card runs the previous step, and only then hands on the
previous step's tokens. So a request that arrives during a step misses the next step too.

A stride is a run of decode steps in which no request starts or ends, and is simulated in one go. In an open
loop, requests arrive at a set rate. In a closed loop, each user sends again when a reply ends.
"""

import math
from bisect import insort
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, groupby, islice
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from gratbench.crowding import Crowding, Reply
from gratbench.metrics import GIB
from gratbench.sizing.step import Gpu, Overheads, StepTime

# How many requests of an open loop are simulated. This many take a fraction of a second, and keep the noise
# of the arrivals within a few percent.
_STEADY_ARRIVALS = 400
# A closed loop is simulated in rounds of one request of each user. Its users begin evenly spread, and take
# some rounds to form the small crowds of a real loop. A wide loop needs as many, as its first ones are waves.
_ROUNDS = 8
_FEWEST_ROUNDS = 2  # where most users wait for a place in the batch
_SPARE_REQUESTS = 8  # beyond the whole rounds
# These shares of a steady load's requests are left out of its figures.
_OPEN_SETTLING_SHARE = 0.125
_CLOSED_SETTLING_SHARE = 0.5
# vLLM chooses its batch limits by the card's memory.
_LARGE_CARD_BYTES = 70 * GIB
_HUGE_CARD_BYTES = 160 * GIB


@dataclass(frozen=True)
class Traffic:
    lengths: Sequence[tuple[int, int]]  # the tokens of each request's prompt and reply
    arrivals: Sequence[float]  # when each request is due, in seconds
    concurrency: int | None = None  # at most this many requests are in flight; the rest wait in the client
    cached_share: float = 0  # the share of each prompt that the prefix cache holds
    steady: bool = False  # the requests are a stretch of a load that was on before, and goes on after
    shared_prefix: int = 0  # every prompt opens with these tokens, which the cache holds once

    @property
    def rate(self) -> float | None:
        """Returns the requests per second, or None if all are due at once."""
        last_due = self.arrivals[-1]
        return len(self.arrivals) / last_due if last_due else None

    @cached_property
    def mean_prompt(self) -> float:
        return fmean(prompt for prompt, _ in self.lengths)

    @cached_property
    def mean_reply(self) -> float:
        return fmean(reply for _, reply in self.lengths)

    @cached_property
    def longest_request(self) -> int:
        return max(prompt + reply for prompt, reply in self.lengths)

    def cached_tokens(self, prompt: int) -> int:
        """Returns how many tokens of a prompt need no prefill. The last token always does."""
        return min(prompt - 1, max(self.shared_prefix, int(self.cached_share * (prompt - 1))))

    def enough_for_batch(self, width: int) -> "Traffic":
        """Shortens a steady closed loop whose users outnumber the batch, as the batch settles sooner."""
        if self.rate or not self.concurrency or self.concurrency <= width:
            return self
        requests = max(steady_requests(width), _FEWEST_ROUNDS * self.concurrency + _SPARE_REQUESTS)
        return replace(self, lengths=self.lengths[:requests], arrivals=self.arrivals[:requests])

    def split(self, replicas: int) -> list["Part"]:
        """Returns what the replicas get of this traffic, the busiest first. Idle replicas are left out."""
        replicas = min(replicas, len(self.lengths), self.concurrency or replicas)
        if replicas == 1:
            return [Part(self, replicas=1)]
        if self.concurrency and not self.rate:
            users, spare = divmod(self.concurrency, replicas)
            parts = [Part(self._of_users(users), replicas - spare)]
            return [Part(self._of_users(users + 1), spare), *parts] if spare else parts
        in_turn = slice(replicas - 1, None, replicas)
        concurrency = math.ceil(self.concurrency / replicas) if self.concurrency else None
        own = replace(self, lengths=self.lengths[in_turn], arrivals=self.arrivals[in_turn])
        return [Part(replace(own, concurrency=concurrency), replicas)]

    def _of_users(self, users: int) -> "Traffic":
        """Returns the traffic of some of a closed loop's users."""
        share = users / (self.concurrency or users)
        requests = steady_requests(users) if self.steady else math.ceil(share * len(self.lengths))
        lengths = list(islice(cycle(self.lengths), requests))
        return replace(self, lengths=lengths, arrivals=[0] * requests, concurrency=users)


class Part(NamedTuple):
    """The traffic that each of so many replicas gets."""

    traffic: Traffic
    replicas: int


def steady_requests(users: int | None, replicas: int = 1) -> int:
    """Returns how many requests of a steady load to simulate. `users` is None for an open loop."""
    if users is None:
        return replicas * _STEADY_ARRIVALS
    return _ROUNDS * users + _SPARE_REQUESTS


@dataclass(frozen=True)
class UnderWay:
    """A request that is in mid-reply when the simulation of a steady load begins."""

    input_len: int
    output_len: int
    # How many tokens of the reply have been generated so far.
    produced: int


@dataclass(frozen=True)
class BatchLimits:
    max_num_batched_tokens: int
    max_num_seqs: int


def default_limits(gpu: Gpu) -> BatchLimits:
    """Returns the limits that `vllm serve` 0.35 takes on this card."""
    if gpu.memory_bytes >= _HUGE_CARD_BYTES:
        return BatchLimits(max_num_batched_tokens=16384, max_num_seqs=1024)
    if gpu.memory_bytes >= _LARGE_CARD_BYTES and "a100" not in gpu.name.lower():
        return BatchLimits(max_num_batched_tokens=8192, max_num_seqs=1024)
    return BatchLimits(max_num_batched_tokens=2048, max_num_seqs=256)


@dataclass(frozen=True)
class KvPool:
    room_bytes: float  # enough for the longest request
    stream_bytes: Callable[[int], int]  # takes a stream's tokens, and returns the size of its cache


@dataclass(frozen=True)
class SimulatedRun:
    mean_ttft_ms: float
    mean_tpot_ms: float  # 0 if every reply has one token
    output_throughput: float
    duration_s: float
    streams: float  # the mean size of the batch in which a token is decoded
    preemptions: int
    # The latencies of single requests. A steady run has no TPOT of a request that it saw only in part.
    ttfts_ms: Sequence[float] = ()
    tpots_ms: Sequence[float] = ()


@dataclass(frozen=True)
class _Totals:
    """What has added up in a simulation so far."""

    seconds: float
    first_tokens: int
    decoded: int
    stream_seconds: float
    batch_size_sum: int


class _Due(NamedTuple):
    """A request that the client has not sent yet."""

    number: int
    time: float
    input_len: int
    output_len: int


@dataclass(slots=True, eq=False)
class _Request:
    number: int
    input_len: int
    output_len: int
    sent: float
    ready: float  # when the API server hands the request to the engine
    prompt_bytes: int
    token_bytes: float  # what each token of the reply adds to the cache
    produced: int = 0  # tokens of the reply, up to the request's last preemption
    # How many of its tokens are already in the cache, and so need no prefill.
    prefilled: int = 0
    preempted_at: int | None = None  # how many tokens the whole run had decoded at the preemption
    cut_tokens: int = 0  # by which its reply is shorter, to part a crowd
    first_token: float = 0
    ttft: float = 0
    last_step: int = 0  # the step in which the request will end; set when decoding starts

    @property
    def held_bytes(self) -> float:
        return self.prompt_bytes + self.produced * self.token_bytes


class _Prefill(NamedTuple):
    """The chunks of prompts in one step."""

    tokens: int
    attending_s: float
    finished: list[_Request]  # the requests whose prompts end in this step
    backlog: bool  # whether the step's budget left a prompt waiting


class Scheduler:
    """Simulates a load. Steps in which nothing starts or ends are taken in one stride. Times are seconds."""

    def __init__(
        self, traffic: Traffic, step: StepTime, limits: BatchLimits, pool: KvPool, overheads: Overheads
    ) -> None:
        self._traffic = traffic
        self._step = step
        self._limits = limits
        self._pool = pool
        self._overheads = overheads
        self._reply_s = overheads.reply_ms / 1e3
        self._crowding: Crowding | None = None  # only a steady closed loop parts its crowds

        # Where each request is.
        requests = enumerate(zip(traffic.arrivals, traffic.lengths, strict=True))
        self._due = deque(_Due(number, time, *lengths) for number, (time, lengths) in requests)
        self._waiting: deque[_Request] = deque()
        self._decoding: list[_Request] = []  # in the order in which they end
        self._just_prefilled: list[_Request] = []  # prefilled in the last step, and not yet handed on
        self._ended: list[_Request] = []  # ended in the last step, and not yet handed on
        self._paused = 0  # how many requests are preempted in mid-reply

        # When the card, the host and the API server will have finished their work so far.
        self._card_free = 0.0
        self._host_free = 0.0
        self._server_free = 0.0  # when the API server has taken in all requests
        self._tokens_sent_at = 0.0  # when the API server has sent all tokens
        self._last_step_s = 0.0

        # Sums over the requests that decode.
        self._context_tokens = 0.0
        self._held_bytes = 0.0
        self._growth_bytes = 0.0  # per step

        # Totals of the whole run.
        self._steps = 0
        self._decoded = 0
        self._preemptions = 0
        self._batch_size_sum = 0  # every decoded token adds the size of its batch
        self._stream_seconds = 0.0  # the time from first to last token, summed over the requests
        self._ttfts: list[float] = []
        self._tpots: list[float] = []

    def run(self) -> SimulatedRun:
        self._send(self._traffic.concurrency or len(self._due), since=0)
        self._host_free = self._waiting[0].ready
        while self._waiting or self._decoding:
            self._go_on()
        duration = self._clock + self._reply_s
        tokens = sum(reply for _, reply in self._traffic.lengths)
        return SimulatedRun(
            mean_ttft_ms=1000 * fmean(self._ttfts),
            mean_tpot_ms=1000 * fmean(self._tpots or [0]),
            output_throughput=tokens / duration,
            duration_s=duration,
            streams=self._batch_size_sum / max(1, tokens - len(self._ttfts)),
            preemptions=self._preemptions,
            ttfts_ms=[1000 * seconds for seconds in self._ttfts],
            tpots_ms=[1000 * seconds for seconds in self._tpots],
        )

    def run_steady(self, under_way: Sequence[UnderWay]) -> SimulatedRun:
        """Measures from the first token of an early request to the first token of the last request."""
        traffic = self._traffic
        settling_share = _OPEN_SETTLING_SHARE
        if traffic.concurrency and not traffic.rate:
            self._crowding = Crowding(traffic.concurrency)
            settling_share = _CLOSED_SETTLING_SHARE
        # Requests under way get negative numbers, as they are older than the traffic's requests.
        for number, earlier in enumerate(under_way, start=-len(under_way)):
            request = self._new_request(number, earlier.input_len, earlier.output_len, sent=0, ready=0)
            request.produced = earlier.produced
            self._start_decoding(request)
        free_slots = traffic.concurrency - len(under_way) if traffic.concurrency else len(self._due)
        self._send(free_slots, since=0)
        if self._decoding:
            self._last_step_s = self._step(len(self._decoding), self._mean_context)
        else:
            self._host_free = self._waiting[0].ready

        requests = len(traffic.lengths)
        start = self._totals_after(settling_share * requests)
        end = self._totals_after(requests)

        seconds = end.seconds - start.seconds
        decoded = end.decoded - start.decoded
        tokens = decoded + end.first_tokens - start.first_tokens
        ttfts = self._ttfts[start.first_tokens :] or self._ttfts
        return SimulatedRun(
            mean_ttft_ms=1000 * fmean(ttfts),
            mean_tpot_ms=1000 * (end.stream_seconds - start.stream_seconds) / max(1, decoded),
            output_throughput=tokens / seconds if seconds else 0,
            duration_s=seconds,
            streams=(end.batch_size_sum - start.batch_size_sum) / max(1, decoded),
            preemptions=self._preemptions,
            ttfts_ms=[1000 * seconds for seconds in ttfts],
            tpots_ms=[1000 * seconds for seconds in self._tpots],
        )

    def _totals_after(self, first_tokens: float) -> _Totals:
        """Runs until this many requests have had their first token, and returns the totals by then."""
        while len(self._ttfts) < first_tokens:
            self._go_on()
        return _Totals(
            self._clock, len(self._ttfts), self._decoded, self._stream_seconds, self._batch_size_sum
        )

    @property
    def _clock(self) -> float:
        return max(self._card_free, self._tokens_sent_at)

    @property
    def _mean_context(self) -> float:
        return self._context_tokens / len(self._decoding) if self._decoding else 0

    def _go_on(self) -> None:
        """Takes one stride, and then waits for the next request if there is nothing to do."""
        before = self._clock
        streams = len(self._decoding) + self._paused
        self._advance()
        self._stream_seconds += streams * (self._clock - before)
        next_is_ready = self._waiting and self._waiting[0].ready <= self._host_free
        if self._decoding or next_is_ready:
            return
        self._hand_on(self._card_free)
        next_ready = self._waiting[0].ready if self._waiting else 0
        self._host_free = max(self._card_free, next_ready)

    def _send(self, slots: int, since: float) -> None:
        """Sends the next `slots` requests, each when it is due, but none before `since`."""
        taken = [self._due.popleft() for _ in range(min(slots, len(self._due)))]
        for sent, together in groupby(taken, key=lambda due: max(due.time, since)):
            self._take_in(list(together), sent)

    def _take_in(self, together: list[_Due], sent: float) -> None:
        """The API server interleaves requests that come together, and so delays the first.

        The first request is ready only about halfway through the intake of them all.
        """
        intake_s = sum(self._overheads.intake_s(due.input_len) for due in together)
        self._server_free = max(self._server_free, sent) + intake_s
        for place, due in enumerate(together, start=1):
            later_requests = len(together) - place
            ready = self._server_free - intake_s / 2 * later_requests / len(together)
            cut_tokens = self._crowding.tokens_to_cut(sent, due.output_len) if self._crowding else 0
            request = self._new_request(due.number, due.input_len, due.output_len - cut_tokens, sent, ready)
            request.cut_tokens = cut_tokens
            request.prefilled = self._traffic.cached_tokens(due.input_len)
            self._waiting.append(request)

    def _new_request(
        self, number: int, input_len: int, output_len: int, sent: float, ready: float
    ) -> _Request:
        prompt_bytes = self._pool.stream_bytes(input_len)
        reply_bytes = self._pool.stream_bytes(input_len + output_len) - prompt_bytes
        return _Request(
            number, input_len, output_len, sent, ready, prompt_bytes, token_bytes=reply_bytes / output_len
        )

    def _advance(self) -> None:
        """Takes one step with prompts in it, or a stride of steps that only decode."""
        while len(self._decoding) > 1 and self._held_bytes + self._growth_bytes > self._pool.room_bytes:
            self._preempt()
        streams = len(self._decoding)
        context = self._mean_context
        prefill = self._plan_prefill()
        card_s = self._step.on_card(streams, context, prefill.tokens, prefill.attending_s, prefill.backlog)
        host_s = self._step.on_host(streams, prefill.tokens)
        self._hand_on(max(self._card_free, self._host_free + host_s))

        stride = 1 if prefill.tokens else self._stride(max(card_s, host_s))
        if stride > 1:  # the context grows during a stride, so its middle step stands for all
            card_s = self._step.on_card(streams, context + (stride - 1) / 2)
        self._move_clocks(stride, streams, card_s, host_s)
        self._steps += stride
        self._decoded += stride * streams
        self._context_tokens += stride * streams
        self._held_bytes += stride * self._growth_bytes
        self._batch_size_sum += stride * streams**2

        for request in prefill.finished:
            # A request that already has tokens was preempted, and resumes here.
            if request.produced:
                self._paused -= 1
            self._start_decoding(request)
        while self._decoding and self._decoding[0].last_step <= self._steps:
            request = self._decoding.pop(0)
            request.produced = request.output_len
            self._remove_from_sums(request)
            self._ended.append(request)

    def _move_clocks(self, stride: int, streams: int, card_s: float, host_s: float) -> None:
        """Advances the times at which the host, the card and the API server finish, by `stride` equal steps.

        The host prepares a step while the card runs the one before, so the slower of the two sets the pace.
        """
        last_begins = max(self._card_free, self._host_free) + (stride - 1) * card_s
        self._host_free = max(self._host_free + stride * host_s, last_begins)
        self._card_free = max(self._host_free, last_begins + card_s)
        self._last_step_s = max(card_s, host_s)
        if sending_s := self._step.on_server(streams):
            first_ends = last_begins - (stride - 2) * card_s
            self._tokens_sent_at = max(self._tokens_sent_at, first_ends) + stride * sending_s

    def _plan_prefill(self) -> _Prefill:
        """Gives the waiting requests the tokens of this step that the decoding requests do not need."""
        budget = self._limits.max_num_batched_tokens - len(self._decoding)
        free_bytes = self._pool.room_bytes - self._held_bytes
        running = len(self._decoding)
        tokens = 0
        attending_s = 0.0
        finished: list[_Request] = []
        while self._waiting and tokens < budget and running < self._limits.max_num_seqs:
            request = self._waiting[0]
            if request.ready > self._host_free:
                break
            free_bytes -= request.held_bytes
            # A request that would run alone always starts, as the pool holds even the longest request.
            if free_bytes < 0 and running:
                break
            if request.preempted_at is not None:
                # Each token decoded since the preemption is taken to overwrite one token of its cache.
                overwritten = self._decoded - request.preempted_at
                kept = request.input_len + request.produced - 1 - overwritten
                request.prefilled = max(self._shared_tokens(request), kept)
                request.preempted_at = None
            remaining = request.input_len + request.produced - request.prefilled
            chunk = min(budget - tokens, remaining)
            attending_s += self._step.attending(request.prefilled, chunk)
            request.prefilled += chunk
            tokens += chunk
            if chunk == remaining:
                finished.append(self._waiting.popleft())
                running += 1
        return _Prefill(tokens, attending_s, finished, backlog=tokens == budget and bool(self._waiting))

    def _shared_tokens(self, request: _Request) -> int:
        """Returns the tokens of a request that stay in the cache even when the request is dropped."""
        return min(self._traffic.shared_prefix, request.input_len - 1)

    def _stride(self, step_s: float) -> int:
        """Counts the decode steps until a request ends, the cache fills, or a new request can be planned."""
        stride = self._decoding[0].last_step - self._steps
        if self._growth_bytes >= 1:  # anything less is a rounding error of the sum
            free_bytes = self._pool.room_bytes - self._held_bytes
            stride = min(stride, int(free_bytes / self._growth_bytes))
        if self._waiting and self._waiting[0].ready > self._host_free:
            until_ready_s = self._waiting[0].ready - max(self._card_free, self._host_free)
            stride = min(stride, int(until_ready_s / step_s) + 1)
        return max(1, stride)

    def _start_decoding(self, request: _Request) -> None:
        if not request.produced:
            self._just_prefilled.append(request)
        request.produced += 1
        request.last_step = self._steps + request.output_len - request.produced
        insort(self._decoding, request, key=attrgetter("last_step"))
        self._add_to_sums(request)

    def _hand_on(self, now: float) -> None:
        """Hands the last step's tokens to the clients. A client whose reply has ended sends again."""
        now = max(now, self._tokens_sent_at)
        received = now + self._reply_s + self._wait_behind_streams_s()
        for request in self._just_prefilled:
            request.first_token = now
            request.ttft = received - request.sent
            self._ttfts.append(request.ttft)
        for request in self._ended:
            was_seen_whole = request.number >= 0
            if was_seen_whole:
                self._note_reply(request, now)
        if self._ended:
            self._send(len(self._ended), since=received)
        self._just_prefilled = []
        self._ended = []

    def _note_reply(self, request: _Request, now: float) -> None:
        tpot = 0.0
        if request.output_len > 1:
            tpot = (now - request.first_token) / (request.output_len - 1)
            self._tpots.append(tpot)
        if self._crowding:
            uncut_tokens = request.output_len + request.cut_tokens
            self._crowding.replied(Reply(1000 * request.ttft, 1000 * tpot, uncut_tokens))

    def _wait_behind_streams_s(self) -> float:
        """A request waits behind the streams only while the API server is sending their tokens."""
        streams = len(self._decoding)
        if not streams:
            return 0
        busy_share = min(1, streams * self._overheads.chunk_us / 1e6 / self._last_step_s)
        return busy_share * streams * self._overheads.reply_stream_us / 1e6

    def _preempt(self) -> None:
        if self._waiting:  # a half-done prompt is the newest request, so it is dropped first
            self._waiting[0].prefilled = self._shared_tokens(self._waiting[0])
        request = max(self._decoding, key=attrgetter("number"))
        self._decoding.remove(request)
        request.produced = request.output_len - (request.last_step - self._steps)
        request.preempted_at = self._decoded
        self._remove_from_sums(request)
        self._waiting.appendleft(request)
        self._preemptions += 1
        self._paused += 1

    def _add_to_sums(self, request: _Request) -> None:
        self._context_tokens += request.input_len + request.produced
        self._held_bytes += request.held_bytes
        self._growth_bytes += request.token_bytes

    def _remove_from_sums(self, request: _Request) -> None:
        self._context_tokens -= request.input_len + request.produced
        self._held_bytes -= request.held_bytes
        self._growth_bytes -= request.token_bytes
