"""Keeps the users of a closed loop from drifting back into step.

A batching server takes requests that come close together into one step. If their replies are equally long,
they also end together, and never part again. Such crowds keep merging, so TTFT rises for minutes. Real users
do not bunch up like that, because their replies differ in length. So a request that is part of a crowd asks
for a slightly shorter reply, which moves its user away from the others.
"""

import math
import random
from collections import deque
from collections.abc import Sequence
from statistics import fmean, pstdev

# Replies whose standard deviation is this share of their mean keep their users apart by themselves.
_ENOUGH_VARIATION = 0.05
# The even pace has gaps of this share of the mean gap, so that small errors in that mean do not add up.
_PACE_SHARE = 0.9
# Together, these two keep the mean reply within about 3% of the length that was asked for.
_LARGEST_CUT_SHARE = 0.25  # of a reply
_MOST_CUT_REQUESTS_SHARE = 0.25


def are_alike(lengths: Sequence[int]) -> bool:
    """Says whether replies of these lengths would let their users drift into step."""
    return pstdev(lengths) < _ENOUGH_VARIATION * fmean(lengths)


class Crowding:
    """Watches when the requests of a closed loop are due, and chooses the length of each reply."""

    def __init__(self, users: int) -> None:
        self._users = users
        self._last_round: deque[float] = deque(maxlen=users + 1)  # when the latest requests were due
        self._even_pace_s = 0.0  # when the next request would be due if all came evenly
        self._cuts_left = 0.0
        self._draw = random.Random(0)

    def reply_tokens(self, due_s: float, asked_tokens: int) -> int:
        """Takes the next request, and returns the length that its reply is to have."""
        self._last_round.append(due_s)
        if len(self._last_round) <= self._users:
            return asked_tokens
        # Unused cuts are saved for one round at most.
        saved_cuts = min(self._cuts_left, _MOST_CUT_REQUESTS_SHARE * self._users)
        self._cuts_left = saved_cuts + _MOST_CUT_REQUESTS_SHARE
        if self._is_in_a_crowd(due_s, asked_tokens):
            return asked_tokens - self._take_cut(asked_tokens)
        self._even_pace_s = max(self._even_pace_s, due_s) + _PACE_SHARE * self._mean_gap_s
        return asked_tokens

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
