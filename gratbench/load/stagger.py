"""Puts the users of a closed loop out of step, so that they do not all send at the same moments.

Each user's first conversation is shortened by a different amount. That has no effect if its first reply
fails, or ends by itself before its limit. A later reply of that user is then shortened in its place.
"""

import math
from collections import deque

# Steps of the golden ratio spread evenly between 0 and 1, however many of them are taken.
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# Later failures are not made up for, or a replica that stays down would keep the windows from beginning.
_RETRYING_S = 10.0


class Stagger:
    """Follows each user until one of its replies has been shortened. Times are seconds from the start.

    Conversations are numbered from 1, so those up to the number of users are the users' first.
    """

    def __init__(self, users: int) -> None:
        self._users = users
        self._idle_users = deque(range(users))  # in the order in which they get their next conversation
        self._user_of: dict[int, int] = {}  # of each conversation under way
        self._first_conversations_left = users
        self._awaited: dict[int, int] = {}  # the user of each shortened conversation that has had no reply
        self._limits: dict[int, int] = {}  # of each user whose next reply is to be shortened
        self._stopped_early: set[int] = set()  # users, each of whom gets only one more try for that
        self._shortened_later: set[int] = set()  # conversations
        self._last_end_s = 0.0

    @property
    def out_of_step_s(self) -> float | None:
        """Returns since when all users are out of step, or None if they are not yet."""
        if self._first_conversations_left or self._awaited or self._limits:
            return None
        return self._last_end_s

    def is_shortened(self, conversation: int) -> bool:
        return conversation <= self._users or conversation in self._shortened_later

    def opened(self, conversation: int, asked_tokens: int) -> int:
        """Takes a conversation that opens, and returns by how many more tokens its first reply is cut."""
        if not self._idle_users:  # the load has no users
            return 0
        user = self._user_of[conversation] = self._idle_users.popleft()
        if conversation <= self._users:
            self._awaited[conversation] = user
            return 0
        if user not in self._limits:
            return 0
        self._awaited[conversation] = user
        self._shortened_later.add(conversation)
        return max(0, asked_tokens - self._limits.pop(user))

    def replied(self, conversation: int, now_s: float, early_tokens: int | None) -> None:
        """Takes a conversation's first reply. `early_tokens` is its length, if it ended before its limit."""
        user = self._answered_user(conversation, now_s)
        if user is None or early_tokens is None or user in self._stopped_early:
            return
        self._stopped_early.add(user)
        share = (user + 1) * GOLDEN_RATIO % 1
        self._limits[user] = max(1, math.ceil(share * early_tokens))

    def failed(self, conversation: int, now_s: float, asked_tokens: int) -> None:
        """Takes a conversation whose first request failed."""
        user = self._answered_user(conversation, now_s)
        if user is not None and now_s < _RETRYING_S:
            self._limits[user] = asked_tokens

    def ended(self, conversation: int, now_s: float) -> None:
        if conversation in self._user_of:
            self._idle_users.append(self._user_of.pop(conversation))
        if conversation <= self._users:
            self._first_conversations_left -= 1
            self._last_end_s = max(self._last_end_s, now_s)

    def _answered_user(self, conversation: int, now_s: float) -> int | None:
        """Returns the conversation's user, if that user has to be out of step by this reply."""
        if conversation not in self._awaited:
            return None
        self._last_end_s = max(self._last_end_s, now_s)
        user = self._awaited.pop(conversation)
        return user if self._users > 1 else None
