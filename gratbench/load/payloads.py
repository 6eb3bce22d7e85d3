"""The bytes of each request. They are encoded ahead, except for a later turn, which carries the replies."""

import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from gratbench.conversations.messages import continued
from gratbench.load.dialect import token_limit, with_token_limit
from gratbench.load.endless import Planned, Script

Body = dict[str, Any]


class Payload(NamedTuple):
    request: bytes  # from its Content-Length on; the client puts the replica's own headers before that
    max_tokens: int


class Payloads:
    """The requests of a counted load, each of which is sent once."""

    def __init__(self, bodies: list[Body], pauses_s: list[float | None]) -> None:
        self._bodies = bodies
        openings = [index for index, pause in enumerate(pauses_s) if pause is None]
        self._ready = {index: self._encode(index) for index in openings}
        for index in self._ready:
            if index + 1 == len(bodies) or pauses_s[index + 1] is None:
                bodies[index] = {}  # no turn will need it as history

    def take(self, index: int) -> Payload:
        return self._ready.pop(index)

    def follow(self, index: int, reply: str) -> None:
        """Makes the turn that follows this request."""
        earlier = self._bodies[index]
        later = self._bodies[index + 1]
        later["messages"] = continued(earlier.pop("messages"), reply, later["messages"])
        self._ready[index + 1] = self._encode(index + 1)

    def drop(self, index: int) -> None:
        """Forgets the history of a conversation that has failed at this request."""
        self._bodies[index] = {}

    def _encode(self, index: int) -> Payload:
        body = self._bodies[index]
        return Payload(_request(msgspec.json.encode(body)), token_limit(body))


@dataclass(frozen=True)
class CacheGuard:
    """What makes a template new each time that it is sent. Both marks are texts that no prompt holds.

    A template is a request that a steady load sends many times. The marks in it are replaced at each sending,
    so that the server's prefix cache does not know the request from the time before.
    """

    words_mark: str  # stands for the random words that a conversation opens with
    words: list[str]
    word_count: int  # 0 where the prompts are sent word for word
    seed: str
    salt_mark: str  # stands for the end of the cache salt
    shared: bool  # conversations are meant to find each other's prefixes


class RepeatedPayloads:
    """The requests of a steady load, which sends its templates again and again."""

    def __init__(
        self, bodies: list[Body], script: Script, planned: Mapping[int, Planned], guard: CacheGuard
    ) -> None:
        self._script = script
        self._planned = planned
        self._guard = guard
        self._templates = [msgspec.json.encode(body) for body in bodies]
        self._draw = random.Random(guard.seed)
        self._times_sent: Counter[int] = Counter()  # how often each template has been sent
        self._histories: dict[int, bytes] = {}  # the bodies of the requests that a turn will follow
        self._later_turns: dict[int, bytes] = {}

    def take(self, index: int) -> Payload:
        planned = self._planned[index]
        content = self._opening(planned) if planned.turn == 1 else self._later_turns.pop(index)
        if len(self._script.turns(planned.template)) > 1:
            self._histories[index] = content
        if planned.max_tokens < self._script.max_tokens[planned.template]:
            body = with_token_limit(msgspec.json.decode(content), planned.max_tokens)
            content = msgspec.json.encode(body)
        return Payload(_request(content), planned.max_tokens)

    def follow(self, index: int, reply: str) -> None:
        """Makes the turn that follows this request."""
        earlier = msgspec.json.decode(self._histories.pop(index))
        later = msgspec.json.decode(self._templates[self._planned[index + 1].template])
        later["messages"] = continued(earlier["messages"], reply, later["messages"])
        if "cache_salt" in earlier:
            later["cache_salt"] = earlier["cache_salt"]
        self._later_turns[index + 1] = msgspec.json.encode(later)

    def drop(self, index: int) -> None:
        """Forgets the history of a conversation that has failed at this request."""
        del self._histories[index]

    def _opening(self, planned: Planned) -> bytes:
        guard = self._guard
        words = " ".join(self._draw.choices(guard.words, k=guard.word_count))
        content = self._templates[planned.template].replace(guard.words_mark.encode(), words.encode())
        return content.replace(guard.salt_mark.encode(), self._salt(planned).encode())

    def _salt(self, planned: Planned) -> str:
        """Returns the end of the cache salt. Only requests with the same salt share cached prefixes."""
        if not self._guard.shared:
            return str(planned.conversation)
        # The random words already make each conversation new, so all can have one salt.
        if self._guard.word_count:
            return "shared"
        if planned.conversation <= len(self._script.shortened):
            return f"user-{planned.conversation}"  # it is a copy of a row that is still to come
        # The prompts are sent word for word. So each round through them gets its own salt.
        self._times_sent[planned.template] += 1
        return f"pass-{self._times_sent[planned.template]}"


def _request(content: bytes) -> bytes:
    return f"Content-Length: {len(content)}\r\n\r\n".encode() + content
