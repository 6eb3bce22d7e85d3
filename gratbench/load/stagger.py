"""Puts the users of a closed loop out of step, so that they do not all send at the same moments.

Each user's first conversation is shortened by a different amount. That has no effect on a reply that ends by
itself before its limit. So for each such reply, one more is shortened, to a share of the length that it had.
"""

import math
from collections import deque

# Steps of the golden ratio spread evenly between 0 and 1, however many of them are taken.
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Stagger:
    """Knows which conversations are shortened, and when the last of them has ended."""

    def __init__(self, users: int) -> None:
        self._users = users  # the conversations up to this number are the users' first
        self._again: set[int] = set()  # the later conversations that were shortened
        self._limits: deque[int] = deque()  # for the replies that are still to be shortened
        self._unfinished = users
        self._last_end_s: float | None = None

    @property
    def out_of_step_s(self) -> float | None:
        """Returns when the last shortened conversation ended, or None if one is still to end."""
        return None if self._unfinished else self._last_end_s

    def is_shortened(self, conversation: int) -> bool:
        return conversation <= self._users or conversation in self._again

    def stopped_early(self, conversation: int, tokens: int) -> None:
        """Takes a conversation whose first reply ended before its limit, after so many tokens."""
        if self._users > 1 and conversation <= self._users:
            share = conversation * GOLDEN_RATIO % 1
            self._limits.append(max(1, math.ceil(share * tokens)))
            self._unfinished += 1

    def tokens_to_cut(self, conversation: int, asked_tokens: int) -> int:
        """Takes a conversation that opens, and returns by how many tokens its first reply is shortened."""
        if not self._limits or self.is_shortened(conversation):
            return 0
        self._again.add(conversation)
        return max(0, asked_tokens - self._limits.popleft())

    def ended(self, conversation: int, elapsed_s: float) -> None:
        if self.is_shortened(conversation):
            self._unfinished -= 1
            self._last_end_s = elapsed_s
