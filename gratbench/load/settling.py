"""Whether a load that is still on has settled, is an overload, or needs more time.

The judge looks back after each step of the timetable. Once the last cycle is shown to have been settled from
its start, that cycle is the measurement. docs/steady-load.md explains each rule.

The *backlog* is the number of conversations that have arrived and not ended. A *cycle* is the arrivals of all
windows together, which repeat. *Patience* is how long we wait for a load to settle.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from gratbench.load.ledger import Ledger, Stretch
from gratbench.load.timetable import Timetable
from gratbench.record import Load

# The wait for a load to settle
_LEAST_PATIENCE_S = 120.0
_LATENCIES_OF_PATIENCE = 10
_MOST_PATIENCE_S = 3600.0  # a latency that keeps growing must not keep the wait open for good

# A settled load
_SHORTEST_LOOK_BACK_S = 2.0  # over less, a server's jitter would hide a growing backlog
_MOST_UNSERVED_SHARE = 0.005  # of the arrivals; near capacity the latencies are off by several times this
_MOST_GROWTH_SHARE = 0.05  # of the backlog
_MOST_DECLINE_SHARE = 0.25  # more means that the server was still busy with something else
# In a backlog of a few requests, those shares are smaller than the jitter of one.
_JITTER_REQUESTS = 0.5
_MOST_JITTER_SHARE = 0.02

# An overload
_FEWEST_STEPS = 3
_SHORTEST_OVERLOAD_S = 6.0  # a shorter backlog may be a stall or a burst
_LEAST_EXCESS = 0.02  # the share by which a load must be above the capacity
_BURST_DEVIATIONS = 1.5  # a queue must grow by more than this many standard deviations of the arrivals
_LEAST_BATCH_GROWTH = 1.05  # between two stretches, or the cost of a stream cannot be told from noise

# A trial of the capacity search ends early once the share of its requests that miss the limits is this far
# above the share that may miss them.
_HOPELESS_SHARE = 0.1


@dataclass(frozen=True)
class Demand:
    """What the load asks of the server."""

    tokens: float  # the mean that a conversation asks for, without each reply's first
    long_reply: int  # the tokens that all but a few replies stay within
    max_settle_s: float | None = None
    # The share of requests that must meet the limits. If it is set, a load that clearly misses it ends early.
    attainment: float | None = None


@dataclass(frozen=True)
class Finding:
    """What the load turned out to be, and the stretch that is measured."""

    load: Load
    start_s: float
    end_s: float
    growth: float = 0  # of the backlog, in conversations per second


class Judge:
    def __init__(self, timetable: Timetable, demand: Demand, ledger: Ledger) -> None:
        self._timetable = timetable
        self._demand = demand
        self._ledger = ledger

    def open_loop(self, now: float) -> Finding | None:
        """Judges an open loop at the end of a step. Returns None while the load needs more time."""
        start = now - self._timetable.cycle_s
        # A whole cycle must have passed since the opening step. `start` is a whole number of steps, so
        # comparing it with half a step is safe from rounding.
        has_cycle = start > self._timetable.step_s / 2
        if has_cycle and self._has_settled(now):
            return Finding("steady", start, now)
        if self._is_overloaded(now):
            return Finding("overloaded", now / 2, now, self._growth(now))
        if has_cycle and (start >= self._patience_s(now) or self._is_hopeless(now)):
            return Finding("unsettled", start, now, self._growth(now))
        return None

    def closed_loop(self, now: float, out_of_step_s: float | None) -> Finding | None:
        """Judges a closed loop at the end of a step. Returns None while the load needs more time.

        `out_of_step_s` is when the last user was put out of step, if all have been.
        """
        start = now - self._timetable.cycle_s
        if start < self._timetable.step_s / 2:
            return None
        patience_s = self._demand.max_settle_s
        if out_of_step_s is None or start < out_of_step_s:
            if patience_s and start >= patience_s:
                return Finding("unsettled", start, now)
            return None
        stretch = self._ledger.between(start, now)
        if stretch.totals.due < 1:  # a reply outlasted all the windows
            return None
        # Until the longest replies have had their time, too few of them are under way.
        long_reply_s = self._demand.long_reply * self._delivered_share(now) * (stretch.token_s or 0)
        if start < min(long_reply_s, patience_s or _LEAST_PATIENCE_S):
            return None
        return Finding("steady", start, now)

    def _has_settled(self, now: float) -> bool:
        """Compares the backlog with that of whole cycles earlier, when the same requests had just come."""
        timetable = self._timetable
        cycles = math.ceil(max(_SHORTEST_LOOK_BACK_S, self._latency_s(now) / 2) / timetable.cycle_s)
        look_back_s = cycles * timetable.cycle_s
        then = now - look_back_s
        if then < timetable.step_s / 2:
            return False
        # Each backlog is a mean over this span. The span grows with the wait, as the check is made many
        # times, and noise could otherwise pass for settling at one of them.
        span_s = max(timetable.step_s / 2, min(then / 4, look_back_s))
        before = self._ledger.between(then - span_s, then).conversations
        after = self._ledger.between(now - span_s, now).conversations
        arrivals = timetable.rate * look_back_s
        jitter = min(_JITTER_REQUESTS, _MOST_JITTER_SHARE * arrivals)
        most_growth = max(jitter, min(_MOST_UNSERVED_SHARE * arrivals, _MOST_GROWTH_SHARE * after))
        most_decline = max(jitter, _MOST_DECLINE_SHARE * before)
        return -most_decline <= after - before <= most_growth

    def _is_overloaded(self, now: float) -> bool:
        """Returns whether the backlog keeps growing. The first quarter of the time is left to the ramp."""
        if now < max((_FEWEST_STEPS - 0.5) * self._timetable.step_s, _SHORTEST_OVERLOAD_S):
            return False
        quarters = [self._ledger.between(now * number / 4, now * (number + 1) / 4) for number in (1, 2, 3)]
        if not all(later.conversations > earlier.conversations for earlier, later in pairwise(quarters)):
            return False
        # A stall leaves a backlog too. But then the server serves nothing, and afterwards it catches up.
        if not all(quarter.totals.first_tokens for quarter in quarters[1:]):
            return False
        if self._ledger.conversations.count < quarters[-1].conversations:
            return False
        # The throughput is measured over the second half, by when the server must be replacing what ends.
        if self._ledger.first_end_s is None or self._ledger.first_end_s > now / 2:
            return False
        return self._queue_grows(quarters, now) or self._batch_grows(quarters, now)

    def _queue_grows(self, quarters: list[Stretch], now: float) -> bool:
        """Returns whether the wait for a first token keeps growing, at the server or for one of our slots."""
        first_token_s = self._ledger.first_token_s
        waits = [quarter.wait_s for quarter in quarters if quarter.wait_s is not None]
        if first_token_s is None or first_token_s > now / 4 or len(waits) < len(quarters):
            return False
        if any(later - earlier < _LEAST_EXCESS * now / 4 for earlier, later in pairwise(waits)):
            return False
        arrivals = sum(quarter.totals.due for quarter in quarters[1:])  # in the second half
        # By Little's law, the added wait times the rate of arrivals is the number of requests that the queue
        # gained.
        queued = (waits[-1] - waits[0]) * arrivals / (now / 2)
        if queued < _BURST_DEVIATIONS * math.sqrt(arrivals):
            return False
        # A few long replies can hold every slot for a while, but the server then makes tokens fast enough.
        last_half = self._ledger.between(now / 2, now)
        return last_half.token_s is None or last_half.streams / last_half.token_s < self._token_rate(now)

    def _batch_grows(self, quarters: list[Stretch], now: float) -> bool:
        """Returns whether no batch could keep up, at the time that each stream is seen to add to a step.

        If a step takes a + b × streams, the server makes less than 1 ÷ b tokens a second at any batch size.
        """
        first_reply_s = self._ledger.first_reply_s
        if first_reply_s is None or first_reply_s > now / 4:
            return False
        for earlier, later in pairwise(quarters):
            if earlier.token_s is None or later.token_s is None:
                return False
            if later.batch < _LEAST_BATCH_GROWTH * earlier.batch:
                return False
            # This is b: the seconds that one more stream adds to a step.
            stream_s = (later.token_s - earlier.token_s) / (later.batch - earlier.batch)
            if stream_s * self._token_rate(now) < 1 + _LEAST_EXCESS:
                return False
        return True

    def _is_hopeless(self, now: float) -> bool:
        """Returns whether the limits are clearly missed. Latencies only rise while a load settles."""
        if self._demand.attainment is None:
            return False
        totals = self._ledger.between(now - self._timetable.cycle_s, now).totals
        may_miss = 1 - self._demand.attainment + _HOPELESS_SHARE
        return self._growth(now) > 0 and totals.missed > may_miss * totals.replies

    def _patience_s(self, now: float) -> float:
        usual_s = max(_LEAST_PATIENCE_S, _LATENCIES_OF_PATIENCE * self._latency_s(now))
        return self._demand.max_settle_s or min(usual_s, _MOST_PATIENCE_S)

    def _latency_s(self, now: float) -> float:
        """Returns a conversation's latency by Little's law, which also counts those that have not ended."""
        return self._ledger.between(0.75 * now, now).conversations / self._timetable.rate

    def _growth(self, now: float) -> float:
        earlier = self._ledger.between(0.5 * now, 0.75 * now).conversations
        later = self._ledger.between(0.75 * now, now).conversations
        return (later - earlier) / (now / 4)

    def _token_rate(self, now: float) -> float:
        """Returns the tokens a second that the server would have to decode to keep up."""
        return self._timetable.rate * self._demand.tokens * self._delivered_share(now)

    def _delivered_share(self, now: float) -> float:
        """Returns the share of the asked tokens that came. Replies that end by themselves are shorter."""
        totals = self._ledger.between(0, now).totals
        return totals.tokens / totals.asked_tokens if totals.asked_tokens else 1.0
