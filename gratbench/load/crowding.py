"""Keeps the users of a closed loop from drifting back into step.

A batching server takes requests that come close together into one step. If their replies are equally long,
they also end together, and never part again. Such crowds keep merging, so TTFT rises for minutes. Real users
do not bunch up like that, because their replies differ in length. So a request that is part of a crowd asks
for a slightly shorter reply, which moves its user away from the others.

A *round* is one request of each user.
"""

import math
import random
from collections import deque
from statistics import fmean, quantiles
from typing import NamedTuple

from gratbench.load.row import Row, latencies_ms

# Replies keep their users apart by themselves if their quartiles differ by this share of their median.
_ENOUGH_VARIATION = 0.25
_FEWEST_REPLIES = 8  # that show whether crowds matter
# The even pace has gaps of this share of the mean gap, so that small errors in that mean do not add up.
_PACE_SHARE = 0.9
# Together, these two keep the mean reply within about 3% of the length that was asked for.
_LARGEST_CUT_SHARE = 0.125  # of a reply
_MOST_CUT_REQUESTS_SHARE = 0.5


class _Reply(NamedTuple):
    ttft_ms: float
    tpot_ms: float
    uncut_tokens: int


class Crowding:
    """Watches the requests that a closed loop sends to one server, and chooses the replies to cut."""

    def __init__(self, users: int) -> None:
        self._users = users
        self._replies: list[_Reply] = []  # since crowds were last found to matter or not
        self._quickest_ttft_ms = math.inf
        self._crowds_matter = False
        self._last_round: deque[float] = deque(maxlen=users + 1)  # when the latest requests were due
        self._even_pace_s = 0.0  # when the next request would be due if all came evenly
        self._cuts_left = 0.0
        self._draw = random.Random(0)

    def replied(self, row: Row) -> None:
        """Takes a successful request. After each round, it judges anew whether crowds matter."""
        latencies = latencies_ms(row)
        uncut_tokens = (row.output_tokens or row.chunks) + row.cut_tokens
        self._replies.append(_Reply(latencies["ttft_ms"], latencies.get("tpot_ms", 0), uncut_tokens))
        self._quickest_ttft_ms = min(self._quickest_ttft_ms, latencies["ttft_ms"])
        if len(self._replies) >= max(self._users, _FEWEST_REPLIES):
            self._crowds_matter = self._lengths_are_alike() and self._requests_delay_each_other()
            self._replies = []

    def tokens_to_cut(self, due_s: float, asked_tokens: int) -> int:
        """Takes the next request, and returns by how many tokens its reply is to be shorter."""
        self._last_round.append(due_s)
        if len(self._last_round) <= self._users:
            return 0
        # Unused cuts are saved for one round at most.
        saved_cuts = min(self._cuts_left, _MOST_CUT_REQUESTS_SHARE * self._users)
        self._cuts_left = saved_cuts + _MOST_CUT_REQUESTS_SHARE
        if self._is_in_a_crowd(due_s, asked_tokens):
            return self._take_cut(asked_tokens) if self._crowds_matter else 0
        self._even_pace_s = max(self._even_pace_s, due_s) + _PACE_SHARE * self._mean_gap_s
        return 0

    def _lengths_are_alike(self) -> bool:
        lower, median, upper = quantiles(reply.uncut_tokens for reply in self._replies)
        return upper - lower < _ENOUGH_VARIATION * median

    def _requests_delay_each_other(self) -> bool:
        """Says whether first tokens come later than a wait for the step in progress would explain."""
        delay_ms = fmean(reply.ttft_ms for reply in self._replies) - self._quickest_ttft_ms
        return delay_ms > fmean(reply.tpot_ms for reply in self._replies)

    @property
    def _mean_gap_s(self) -> float:
        return (self._last_round[-1] - self._last_round[0]) / self._users

    def _is_in_a_crowd(self, due_s: float, asked_tokens: int) -> bool:
        """Says whether a request is further ahead of the even pace than one request and two steps."""
        step_s = self._users * self._mean_gap_s / asked_tokens  # a round has one step for each token
        return self._even_pace_s - due_s > self._mean_gap_s + 2 * step_s

    def _take_cut(self, asked_tokens: int) -> int:
        """Returns how many tokens to cut from a reply. A random number sends each user to another step."""
        largest_cut = math.floor(_LARGEST_CUT_SHARE * asked_tokens)
        if self._cuts_left < 1 or not largest_cut:
            return 0
        self._cuts_left -= 1
        return self._draw.randint(1, largest_cut)
