"""Keeps the users of a closed loop from drifting back into step.

A batching server takes requests that come close together into one step. If their replies are equally long,
they also end together, and never part again. Such crowds keep merging, so TTFT rises for minutes. Real users
do not bunch up like that, because their replies differ in length. So a request that comes later than an even
pace asks for a slightly shorter reply, which moves its user into the gap before it.

The load generator and the simulated scheduler both follow this rule, so that a prediction describes the load
that is measured. A *round* is one request of each user.
"""

import math
from collections import deque
from statistics import fmean, quantiles
from typing import NamedTuple

# Replies keep their users apart by themselves if their quartiles differ by this share of their median.
_ENOUGH_VARIATION = 0.25
_FEWEST_REPLIES = 8  # that show whether crowds matter
_TOKENS_PER_LATE_STEP = 2  # with fewer, the crowds on a slow host are not held apart
_LARGEST_CUT_SHARE = 0.125  # of a reply


class Reply(NamedTuple):
    ttft_ms: float
    tpot_ms: float  # 0 for a reply of one token
    uncut_tokens: int


class Crowding:
    """Watches the requests that a closed loop sends to one server, and chooses the replies to cut."""

    def __init__(self, users: int) -> None:
        self._users = users
        self._replies: list[Reply] = []  # since crowds were last found to matter or not
        self._quickest_ttft_ms = math.inf
        self._crowds_matter = False
        self._usual_tokens = 0.0  # three quarters of the replies are no longer than this
        self._last_round: deque[float] = deque()  # when the latest requests were due
        self._last_round_sum = 0.0

    def replied(self, reply: Reply) -> None:
        """Takes a complete reply. After each round, it judges anew whether crowds matter."""
        self._replies.append(reply)
        self._quickest_ttft_ms = min(self._quickest_ttft_ms, reply.ttft_ms)
        if len(self._replies) >= max(self._users, _FEWEST_REPLIES):
            self._judge_round()
            self._replies = []

    def tokens_to_cut(self, due_s: float, asked_tokens: int) -> int:
        """Takes the next request, and returns by how many tokens its reply is to be shorter."""
        self._note_due(due_s)
        largest_cut = math.floor(_LARGEST_CUT_SHARE * asked_tokens)
        would_end_before_the_cut = self._usual_tokens < asked_tokens - largest_cut
        if not self._crowds_matter or would_end_before_the_cut:
            return 0
        late_steps = self._late_share_of_a_round() * asked_tokens  # a round has one step for each token
        return max(0, min(round(_TOKENS_PER_LATE_STEP * late_steps), largest_cut))

    def _note_due(self, due_s: float) -> None:
        self._last_round.append(due_s)
        self._last_round_sum += due_s
        if len(self._last_round) > self._users + 1:
            self._last_round_sum -= self._last_round.popleft()

    def _late_share_of_a_round(self) -> float:
        """Returns how much later the latest request came than it would have at an even pace."""
        due_s = self._last_round[-1]
        round_s = due_s - self._last_round[0]
        if len(self._last_round) <= self._users or round_s <= 0:
            return 0
        # At an even pace, a request is due half a round after the mean of the last round.
        even_due_s = self._last_round_sum / len(self._last_round) + round_s / 2
        return (due_s - even_due_s) / round_s

    def _judge_round(self) -> None:
        lower, median, upper = quantiles(reply.uncut_tokens for reply in self._replies)
        lengths_are_alike = upper - lower < _ENOUGH_VARIATION * median
        self._crowds_matter = lengths_are_alike and self._requests_delay_each_other()
        self._usual_tokens = upper

    def _requests_delay_each_other(self) -> bool:
        """Says whether first tokens come later than a wait for the step in progress would explain."""
        delay_ms = fmean(reply.ttft_ms for reply in self._replies) - self._quickest_ttft_ms
        return delay_ms > fmean(reply.tpot_ms for reply in self._replies)
