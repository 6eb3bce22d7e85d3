"""A continuous-batching server whose steady state follows from arithmetic.

A step takes `step_ms`, plus `stream_ms` for each stream in mid-reply, plus `prefill_ms` for each request
that it admits. So at r requests a second with replies of L tokens, a step settles at

    step_ms ÷ (1 − r × ((L − 1) × stream_ms + prefill_ms) ÷ 1000)

The same server runs on a simulated clock, in the client's place, or behind HTTP in real time.
"""

import heapq
import math
import queue
import threading
import time
from array import array
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import numpy as np
from fake_server import DONE, FakeServer, delta, usage

from gratbench.load.row import Row
from gratbench.workers import load as load_worker

NEVER = (math.inf, math.inf)
_CHORES_S = 0.1


@dataclass(eq=False)
class Stream:
    tokens: int
    ready: float  # to be admitted
    owner: object = None
    first_step: int = -1


class InFlight(NamedTuple):
    """The simulated client's request behind a stream."""

    index: int
    row: Row


@dataclass
class Batcher:
    step_ms: float = 10
    stream_ms: float = 0
    prefill_ms: float = 0
    slots: int = 1024
    delay_ms: float = 0  # before a request can be admitted; it holds up no other
    context_us: float = 0  # that each token in the cache adds to a step
    stops_after: float = math.inf  # tokens
    stall: tuple[float, float] = NEVER  # no step begins between these times
    outage: tuple[float, float] = NEVER  # every request that comes between these times is refused

    step_ends: list[float] = field(default_factory=list)
    busy_until: float = math.inf
    waiting: deque = field(default_factory=deque)
    decoding: list = field(default_factory=list)  # a heap, by the step in which each ends
    _admitted: list = field(default_factory=list)
    _context: int = 0

    def capacity(self, tokens):
        """Returns the most requests a second that it completes, with replies of this mean length."""
        context_ms = self.context_us / 1000 * tokens / 2
        request_ms = (tokens - 1) * (self.stream_ms + context_ms) + self.prefill_ms
        return 1000 / (tokens * self.step_ms / self.slots + request_ms)

    def settled_step_ms(self, rate, tokens):
        return self.step_ms / (1 - rate * ((tokens - 1) * self.stream_ms + self.prefill_ms) / 1000)

    def submit(self, now, max_tokens, owner=None):
        stream = Stream(int(min(max_tokens, self.stops_after)), now + self.delay_ms / 1000, owner)
        self.waiting.append(stream)
        return stream

    def clear(self):
        self.waiting = deque()
        self.decoding = []
        self._admitted = []
        self.busy_until = math.inf
        self._context = 0

    @property
    def next_event(self):
        if self.busy_until == math.inf and self.waiting:
            return self.waiting[0].ready
        return self.busy_until

    def begin_step(self, now):
        """Does nothing during a step, or if there is nothing to do."""
        if self.busy_until < math.inf:
            return
        while self.waiting and self.waiting[0].ready <= now and self._has_room():
            self._admitted.append(self.waiting.popleft())
        if not (self.decoding or self._admitted):
            return
        step_ms = self.step_ms + self.stream_ms * len(self.decoding) + self.prefill_ms * len(self._admitted)
        step_ms += self.context_us / 1000 * self._context
        stall_begins, stall_ends = self.stall
        begins = stall_ends if stall_begins <= now < stall_ends else now
        self.busy_until = begins + step_ms / 1000

    def _has_room(self):
        return len(self.decoding) + len(self._admitted) < self.slots

    def end_step(self):
        """Returns the streams that got their first token, and those that got their last."""
        step = len(self.step_ends)
        begun = self._admitted
        ended = []
        self.step_ends.append(self.busy_until)
        self.busy_until = math.inf
        self._admitted = []
        for order, stream in enumerate(begun):
            stream.first_step = step
            heapq.heappush(self.decoding, (step + stream.tokens - 1, step, order, stream))
        self._context += len(self.decoding)
        while self.decoding and self.decoding[0][0] == step:
            ended.append(heapq.heappop(self.decoding)[-1])
            self._context -= ended[-1].tokens
        return begun, ended

    def token_times(self, stream):
        if stream.first_step < 0:
            return []
        return self.step_ends[stream.first_step : stream.first_step + stream.tokens]


class SimulatedClient:
    """Takes the place of the client's sockets. The schedule, the judge and the figures are the real ones."""

    def __init__(self, server):
        self.server = server
        self.now = 0.0

    def send(self, request, load, payloads, keep, progress):
        self._load = load
        self._payloads = payloads
        self._keep = keep
        server = self.server
        schedule = load.schedule
        self._open = {}
        chores_due = schedule.started = self.now
        while schedule.unfinished:
            self.now = max(self.now, min(schedule.next_due, server.next_event, chores_due))
            if server.busy_until <= self.now:
                begun, ended = server.end_step()
                for _ in begun:
                    load.first_token(self.now)
                for stream in ended:
                    self._end(stream)
            server.begin_step(self.now)
            while schedule.next_due <= self.now:
                self._send_next()
            server.begin_step(self.now)
            if chores_due <= self.now:
                if load.is_over(self.now):
                    break
                chores_due = self.now + _CHORES_S
        for index, stream in self._open.items():
            row = stream.owner.row
            row.cancelled = True
            row.ended_s = self.now
            keep(index, row, self._timed(row, stream))
        server.clear()
        return {"started": schedule.started, "pauses_s": []}

    def _send_next(self):
        index, row = self._load.schedule.take()
        self._load.ordered(index, row)
        payload = self._payloads.take(index)
        row.sent_s = self.now
        row.schedule_lag_ms = 0.0
        outage_begins, outage_ends = self.server.outage
        if outage_begins <= self.now < outage_ends:
            self.now += 0.001
            row.http_status = 503
            row.error = "http_error"
            row.error_detail = "HTTP 503: unavailable"
            self._conclude(index, row, array("f"))
        else:
            self._open[index] = self.server.submit(self.now, payload.max_tokens, InFlight(index, row))

    def _end(self, stream):
        index, row = stream.owner
        del self._open[index]
        row.http_status = 200
        row.output_tokens = stream.tokens
        row.counted_by = "server"
        self._conclude(index, row, self._timed(row, stream))

    def _timed(self, row, stream):
        times = self.server.token_times(stream)
        row.chunks = len(times)
        row.characters = 4 * len(times)
        if times:
            row.first_token_s = times[0]
            row.last_token_s = times[-1]
        return array("f", (1000 * np.diff(times)).astype(np.float32).tobytes())

    def _conclude(self, index, row, gaps_ms):
        schedule = self._load.schedule
        row.ended_s = self.now
        self._load.ended(index, self.now, had_token=row.error is None)
        goes_on = schedule.finish(index, self.now)
        row.answer = "the" if goes_on else None
        self._keep(index, row, gaps_ms)
        if goes_on and row.error:
            self._payloads.drop(index)
            schedule.give_up(index, self.now)
        elif goes_on:
            self._payloads.follow(index, row.answer)
            schedule.go_on(index, self.now)


@contextmanager
def on_simulated_clock(server):
    """Every load that this process sends meanwhile goes to `server`, and takes no real time."""
    client = SimulatedClient(server)

    def in_this_process(name, request, log, progress):
        return load_worker.run(request, progress)

    with (
        mock.patch("gratbench.load.passes.call_worker", in_this_process),
        mock.patch.object(load_worker, "_send", client.send),
    ):
        yield client


@contextmanager
def in_real_time(server):
    """Yields an HTTP server in front of `server`. It does not notice a client that has left."""
    lock = threading.Lock()
    stopped = threading.Event()

    def script(handler, body, number):
        steps = queue.SimpleQueue()
        with lock:
            stream = server.submit(time.monotonic(), body["max_tokens"], steps)
        for _ in range(stream.tokens):
            steps.get()
            handler.stream(delta(content=" the"))
        handler.stream(delta("length"), usage(stream.tokens), DONE)

    def run_steps():
        now = time.monotonic()
        while not stopped.is_set():
            with lock:
                server.begin_step(now)
                busy_until = server.busy_until
            if busy_until == math.inf:
                time.sleep(0.001)
                now = time.monotonic()
                continue
            time.sleep(max(0, busy_until - time.monotonic()))
            now = busy_until  # so that lateness does not add up
            with lock:
                _, ended = server.end_step()
                for stream in (*ended, *(entry[-1] for entry in server.decoding)):
                    stream.owner.put(None)

    threading.Thread(target=run_steps, daemon=True).start()
    try:
        with FakeServer(script) as http:
            http.daemon_threads = True
            yield http
    finally:
        stopped.set()
