"""A load that stays on until it is judged: it feeds the schedule, keeps the ledger, and says when it ends.

In an open loop, conversations arrive by the timetable. In a closed loop, a fixed number of users each start a
new conversation when their last one ends. `Stagger` puts those users out of step, and `Crowding` keeps them
so.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from itertools import chain, cycle
from statistics import fmean

from gratbench.config.serving import MOST_AT_ONCE
from gratbench.crowding import Crowding, Reply
from gratbench.load.ledger import Ledger
from gratbench.load.row import Row, latencies_ms, meets
from gratbench.load.schedule import Schedule
from gratbench.load.settling import Demand, Finding, Judge
from gratbench.load.stagger import Stagger
from gratbench.load.timetable import Timetable

_SCHEDULED_AHEAD_S = 1.0  # longer than requests are ordered ahead
# The ledger takes up to this many snapshots in each step of the timetable.
_ENTRIES_A_STEP = 32
_LONG_REPLY_QUANTILE = 0.99
# A server that only fails is given up. That takes FEW_FAILURES in a row that span OUTAGE_S, or else
# MANY_FAILURES in a row, however quickly they came.
FEW_FAILURES = 8
OUTAGE_S = 3.0
MANY_FAILURES = 5000
_JUST_AFTER_S = 1e-6  # a window does not hold its own end


@dataclass(frozen=True)
class Script:
    """The conversations that a steady load goes through again and again.

    Their requests, called templates, are numbered so that each conversation's turns follow one another.
    """

    max_tokens: list[int]  # of each template
    pauses_s: list[float | None]  # before each template; None if it opens a conversation
    order: list[int]  # the first template of each conversation, in the order in which they are sent
    shortened: list[int]  # likewise, for the conversations that put a closed loop's users out of step
    asked_tokens: list[int] = field(default_factory=list)  # of each template; only a budget needs them
    # If False, an open loop goes on through `order`, and does not send the same requests in each cycle.
    repeats_cycles: bool = True

    def turns(self, template: int) -> range:
        """Returns this template, and those that follow it in its conversation."""
        end = template + 1
        while end < len(self.pauses_s) and self.pauses_s[end] is not None:
            end += 1
        return range(template, end)

    @property
    def longest_conversation_tokens(self) -> int:
        """Returns the most tokens that one conversation asks for."""
        return max(sum(self.asked_tokens[turn] for turn in self.turns(opening)) for opening in self.order)

    def demand(self, max_settle_s: float | None, attainment: float | None) -> Demand:
        """Returns what these conversations ask of the server, for the judge."""
        lengths: list[int] = []
        later_tokens = []  # of each conversation, without each reply's first
        for opening in self.order:
            replies = [self.max_tokens[turn] for turn in self.turns(opening)]
            lengths += replies
            later_tokens.append(sum(replies) - len(replies))
        lengths.sort()
        long_reply = lengths[int(_LONG_REPLY_QUANTILE * len(lengths))]
        tokens = fmean(later_tokens)
        return Demand(tokens, long_reply, max_settle_s, attainment)


@dataclass(frozen=True, slots=True)
class Planned:
    """Where a request of the schedule comes from."""

    template: int
    conversation: int
    turn: int
    max_tokens: int  # the template's, unless the reply is cut to keep users out of step


class EndlessLoad:
    """A load that stays on. The dispatcher tells it of each event, with times on the monotonic clock."""

    def __init__(
        self,
        script: Script,
        timetable: Timetable,
        concurrency: int | None,
        demand: Demand,
        limits: Mapping[str, float],
        most_tokens: float = math.inf,
        replicas: int = 1,
    ) -> None:
        self._script = script
        self._timetable = timetable
        self._limits = limits
        self._closed = not timetable.window_arrivals
        self._slots = concurrency or MOST_AT_ONCE
        self.schedule = Schedule(self._slots, paced=not self._closed)
        self.planned: dict[int, Planned] = {}  # by the request's number, until its row is complete
        self.finding: Finding | None = None
        self.gave_up = False  # the server only failed
        self.ran_out = False  # `most_tokens` ended the load before it was measured
        self._tokens_left = most_tokens  # below 0 once a conversation could not be scheduled
        # Users meet only on their own replica.
        self._crowdings = [Crowding(math.ceil(self._slots / replicas)) for _ in range(replicas)]
        self._ledger = Ledger()
        self._judge = Judge(timetable, demand, self._ledger)
        self._arrivals = timetable.arrivals()
        self._loop_order = chain(script.shortened, cycle(script.order))
        self._coming: deque[float] = deque()  # arrivals that are scheduled, and not yet in the ledger
        self._coming_turns: list[float] = []  # likewise for later turns, as a heap
        self._in_flight: dict[int, Row] = {}
        self._conversations = 0
        self._stagger = Stagger(users=len(script.shortened))
        self._failures_in_a_row = 0
        self._failing_since_s = 0.0
        self._last_end_s = 0.0
        self._steps_ended = 0
        self._supply(0)

    def ordered(self, index: int, row: Row) -> None:
        """Takes a request that has left the schedule, which can be shortly before it is due.

        This settles the length of its reply, so its payload must be made afterwards.
        """
        planned = self.planned[index]
        due_s = self._elapsed(row.due_s or 0)
        if planned.turn == 1:
            row.cut_tokens = self._stagger.opened(planned.conversation, planned.max_tokens)
        if self._may_be_cut(planned):
            row.cut_tokens = self._crowdings[row.replica - 1].tokens_to_cut(due_s, planned.max_tokens)
        if row.cut_tokens:
            planned = self.planned[index] = replace(planned, max_tokens=planned.max_tokens - row.cut_tokens)
        row.output_tokens_asked = planned.max_tokens
        row.conversation = planned.conversation
        row.turn = planned.turn
        self._in_flight[index] = row
        # A closed loop's conversation is due as soon as it is ordered. All other requests enter the ledger
        # once their time has come, in `_enter_due`. So an arrival counts even while it waits for a slot.
        if planned.turn > 1:
            heappush(self._coming_turns, due_s)
        elif self._closed:
            self._ledger.conversations.rise(due_s)
            self._ledger.request_due(due_s)
        self._supply(due_s)
        if self._tokens_left < 0 and not self.schedule.unopened and not self._is_measured:
            self.ran_out = True

    def first_token(self, now: float) -> None:
        self._ledger.first_token(self._elapsed(now))

    def ended(self, index: int, now: float, had_token: bool) -> None:
        del self._in_flight[index]
        level = self._ledger.decoding if had_token else self._ledger.waiting
        level.fall(self._elapsed(now))
        self._last_end_s = max(self._last_end_s, self._elapsed(now))  # processes report in any order
        if self.ran_out:
            self.finding = Finding("unsettled", 0, self._last_end_s + _JUST_AFTER_S)
        if not self.schedule.has_next(index):
            self._end_conversation(self.planned[index], now)

    def parsed(self, index: int, row: Row) -> None:
        """Takes a request that has ended, once its row is complete."""
        planned = self.planned.pop(index)
        if planned.turn == 1:
            self._tell_stagger(planned, row)
        if row.error is None:
            self._failures_in_a_row = 0
            first_s = self._elapsed(row.first_token_s or 0)
            last_s = self._elapsed(row.last_token_s or 0)
            missed = bool(self._limits) and not meets(row, self._limits)
            self._ledger.reply(first_s, last_s, row.reply_tokens, planned.max_tokens, missed)
            if self._may_be_cut(planned):
                self._watch_for_crowds(row)
            return
        if not self._failures_in_a_row:
            self._failing_since_s = self._elapsed(row.ended_s or 0)
        self._failures_in_a_row += 1
        if self.schedule.has_next(index):
            # A failed turn ends its conversation, so the later turns are never sent.
            self._end_conversation(planned, row.ended_s or 0)
            for later in range(1, len(self._script.turns(planned.template))):
                del self.planned[index + later]

    def is_over(self, now: float) -> bool:
        """Returns whether the load is judged and answered. The dispatcher asks several times a second."""
        elapsed_s = self._elapsed(now)
        step_s = self._timetable.step_s
        self._supply(elapsed_s)
        self._enter_due(elapsed_s)
        if self._only_fails(elapsed_s):
            self.finding = Finding("unsettled", 0, elapsed_s)
            self.gave_up = True
            return True
        if self.ran_out:
            return False  # the last requests are paid for, so the client waits for their replies
        steps = int(elapsed_s / step_s)
        step_ended = steps > self._steps_ended
        if step_ended or elapsed_s - self._ledger.last_entry_s >= step_s / _ENTRIES_A_STEP:
            self._ledger.enter(elapsed_s)
        if step_ended and self.finding is None:
            self.finding = self._judged(steps * step_s)
        self._steps_ended = steps
        return self._is_measured

    @property
    def _is_measured(self) -> bool:
        if self.finding is None:
            return False
        # A steady load stays on until every request that was due in its windows has ended.
        return self.finding.load != "steady" or self._oldest_unanswered_s() >= self.finding.end_s

    def progress(self, now: float) -> float:
        """Returns the share that is done, if the load settles at once."""
        shortest_s = self._timetable.step_s + self._timetable.cycle_s
        return min(0.99, self._elapsed(now) / shortest_s)

    def _enter_due(self, elapsed_s: float) -> None:
        while self._coming and self._coming[0] <= elapsed_s:
            due_s = self._coming.popleft()
            self._ledger.conversations.rise(due_s)
            self._ledger.request_due(due_s)
        while self._coming_turns and self._coming_turns[0] <= elapsed_s:
            self._ledger.request_due(heappop(self._coming_turns))

    def _judged(self, now_s: float) -> Finding | None:
        if self._closed:
            return self._judge.closed_loop(now_s, self._stagger.out_of_step_s)
        return self._judge.open_loop(now_s)

    def _supply(self, elapsed_s: float) -> None:
        """Keeps the schedule ahead of the client."""
        order = self._script.order
        if self._closed:
            while self._tokens_left >= 0 and self.schedule.unopened <= self._slots:
                self._add(0.0, next(self._loop_order))
            return
        horizon_s = elapsed_s + _SCHEDULED_AHEAD_S
        while self._tokens_left >= 0 and (not self._coming or self._coming[-1] < horizon_s):
            due_s, place = next(self._arrivals)
            if not self._script.repeats_cycles:
                place = self._conversations
            self._coming.append(due_s)
            self._add(due_s, order[place % len(order)])

    def _add(self, offset_s: float, opening: int) -> None:
        templates = self._script.turns(opening)
        if self._tokens_left < math.inf:
            self._tokens_left -= sum(self._script.asked_tokens[template] for template in templates)
            if self._tokens_left < 0:
                return
        self._conversations += 1
        for turn, template in enumerate(templates):
            planned = Planned(template, self._conversations, turn + 1, self._script.max_tokens[template])
            self.planned[self.schedule.requests + turn] = planned
        self.schedule.add(offset_s, [self._script.pauses_s[template] or 0 for template in templates[1:]])

    def _end_conversation(self, planned: Planned, now: float) -> None:
        self._ledger.conversation_ended(self._elapsed(now))
        self._stagger.ended(planned.conversation, self._elapsed(now))

    def _tell_stagger(self, planned: Planned, row: Row) -> None:
        now_s = self._elapsed(row.ended_s or 0)
        if row.error:
            self._stagger.failed(planned.conversation, now_s, planned.max_tokens)
            return
        early_tokens = row.reply_tokens if row.reply_tokens < planned.max_tokens else None
        self._stagger.replied(planned.conversation, now_s, early_tokens)

    def _watch_for_crowds(self, row: Row) -> None:
        latencies = latencies_ms(row)
        uncut_tokens = row.reply_tokens + row.cut_tokens
        reply = Reply(latencies["ttft_ms"], latencies.get("tpot_ms", 0), uncut_tokens)
        self._crowdings[row.replica - 1].replied(reply)

    def _may_be_cut(self, planned: Planned) -> bool:
        return self._closed and not self._stagger.is_shortened(planned.conversation)

    def _only_fails(self, elapsed_s: float) -> bool:
        if self._failures_in_a_row < FEW_FAILURES or self._ledger.decoding.count:
            return False
        return self._failures_in_a_row >= MANY_FAILURES or elapsed_s - self._failing_since_s >= OUTAGE_S

    def _oldest_unanswered_s(self) -> float:
        """Returns when the oldest request that is unsent or in flight was due."""
        in_flight = min((row.due_s or 0 for row in self._in_flight.values()), default=math.inf)
        return self._elapsed(min(in_flight, self.schedule.earliest_unsent))

    def _elapsed(self, time: float) -> float:
        return time - self.schedule.started
