"""The prompts of a point's warm-up and repeats. The seed and the point's settings fix them.

A *tag* is a few random words at a prompt's start, which keep it out of the server's prefix cache. A `draw` is
the seed of some random words, and a *shape* is a request's input and output length in tokens.
"""

import math
import secrets
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import cycle, islice

from gratbench.config.serving import BURST_REQUESTS, ServingConfig
from gratbench.errors import BadInput
from gratbench.load.datasets import choose_prompts, system_prompt
from gratbench.load.prompt import Prompt, counted, filled_in, with_history
from gratbench.load.schedule import arrivals
from gratbench.load.synthetic import random_texts
from gratbench.models.tokenizer import Tokenizer
from gratbench.record import digest, flatten

MOST_PROMPT_TOKENS = 100_000_000
_TAG_TOKENS = 4  # a tag is random words at a prompt's start, which keep it from matching the prefix cache
_SYSTEM_ROLES = ("system", "developer")
# A steady load sends a pool of random conversations again and again, each time with new opening words.
_MOST_POOLED = 256
_MOST_POOLED_TOKENS = 500_000
_MOST_UNREPEATED_TOKENS = 5_000_000  # of a pool that is sent only once; more would take long to make


@dataclass(frozen=True)
class Openings:
    """Conversations in which a mark stands for opening words, which are drawn anew for each request."""

    prompts: list[Prompt]  # their token counts assume that the words are in place
    words: list[str]  # to draw from
    word_count: int  # 0 where the prompts hold no mark
    seed: str


class Workload:
    def __init__(self, serving: ServingConfig, tokenizer: Tokenizer, seed: int) -> None:
        self.serving = serving
        self.arrival_seed = seed
        self._tokenizer = tokenizer
        self._system = system_prompt(serving.system)
        self.rows: list[Prompt] | None = None  # a dataset's turns; None for random words
        self._row_warnings: list[str] = []
        if serving.dataset != "synthetic":
            self.rows, self._row_warnings = choose_prompts(serving, tokenizer, seed)
        self._seed = _prompt_seed(serving, self._system, seed)
        self._steady_loads = 0
        self.unrepeated_requests = 0  # if set, a steady load sends so many before it sends one again

    def renew(self, seed: str, requests: int) -> None:
        """Draws other random words from now on, and keeps a steady load from repeating its first requests."""
        self._seed = seed
        self.unrepeated_requests = requests

    @property
    def requests(self) -> int:
        """Returns how many requests a counted pass sends, or a steady load sends before it starts over."""
        if self.serving.requests:
            return self.serving.requests
        if self.rows:
            return len(self.rows)
        return self._pool_size * self._turns

    @property
    def _turns(self) -> int:
        """Returns the turns of each random conversation."""
        return self.serving.turns or 1

    @property
    def _pool_size(self) -> int:
        """Returns how many random conversations a steady load's pool holds."""
        serving = self.serving
        conversation_tokens = serving.shared_prefix_len + serving.prompt_tokens * self._turns
        if self.unrepeated_requests:
            conversations = math.ceil(self.unrepeated_requests / self._turns)
            return max(1, min(conversations, _MOST_UNREPEATED_TOKENS // conversation_tokens))
        return max(1, min(_MOST_POOLED, _MOST_POOLED_TOKENS // conversation_tokens))

    @property
    def rate(self) -> float:
        """Returns the rate of new conversations, most of which are a single request."""
        return self.serving.rate

    @property
    def mean_turns(self) -> float:
        if self.rows:
            return len(self.rows) / _conversations_in(self.rows)
        return self._turns

    @property
    def counts_conversations(self) -> bool:
        """Says whether each arrival begins several requests, so that `rate` is not a rate of requests."""
        return self.mean_turns > 1 and not self.serving.trace

    def rate_in_words(self, rate: float) -> str:
        arriving = "conversations" if self.counts_conversations else "requests"
        return f"{rate:.3g} {arriving} per second"

    @property
    def shares(self) -> bool:
        """Says whether different conversations are meant to find a common opening in the cache."""
        if self.serving.shared_prefix_len or self._system:
            return True
        return any(row.tools or _has_system_message(row) for row in self.rows or ())

    @property
    def reuses(self) -> bool:
        """Says whether any request is meant to hit the cache."""
        return self.shares or self.mean_turns > 1

    @property
    def identity(self) -> str:
        """Returns a digest of the prompts. Pins store the digest, so its inputs must not change."""
        if not self.rows:
            return digest(self._system) if self._system else self._seed
        texts = [(row.text, row.output_len) for row in self.rows]
        if not self._system and all(map(_is_bare, self.rows)):
            return digest(texts)
        settings = [(row.chat, row.tools, row.temperature, row.turn, row.pause_s) for row in self.rows]
        return digest([texts, settings, self._system])

    @property
    def warnings(self) -> list[str]:
        warnings = list(self._row_warnings)
        if self.serving.think_ms and self.mean_turns == 1:
            warnings.append(
                "serving.think_ms changes nothing: it is the pause between turns, and no conversation has two"
            )
        return warnings

    def conversations(self, count: int) -> int:
        """Returns how many conversations the first `count` requests open."""
        if self.rows:
            return _conversations_in(islice(cycle(self.rows), count))
        return math.ceil(count / self._turns)

    def arrivals(self, count: int, rate: float) -> list[float]:
        """Returns the second at which each conversation of the first `count` requests arrives."""
        serving = self.serving
        return arrivals(
            self.conversations(count), rate, serving.arrival, serving.burstiness, self.arrival_seed
        )

    def shapes(self, count: int) -> list[tuple[int, int]]:
        """Returns the input tokens and the output tokens that each request adds."""
        if self.rows is None:
            return [(self.serving.prompt_tokens, self.serving.output_len)] * count
        return [(max(1, row.tokens), row.output_len) for row in islice(cycle(self.rows), count)]

    def warmup(self) -> list[Prompt]:
        """Returns new random words in the measured prompts' lengths, so a dataset needs no spare rows."""
        draw = secrets.token_hex(8)
        prompts = self._synthetic(self.shapes(self.serving.warmup), "warmup", draw)
        return self._dressed(prompts, draw, tagged=True)

    def tiny_prompt(self) -> Prompt:
        (prompt,) = self._synthetic([(1, 1)], "ping", secrets.token_hex(8))
        return prompt

    def repeat(self, number: int, count: int, tagged: bool = False) -> list[Prompt]:
        """Returns one repeat's prompts. Random words are new in each repeat, and a dataset's rows stay.

        If `tagged`, every prompt opens differently than in any other pass or run. That avoids cache hits even
        on a server that ignores our cache fields.
        """
        name = "unguarded" if self.serving.cache_guard == "none" else f"repeat-{number}"
        draw = secrets.token_hex(8) if tagged else f"{self._seed} {name}"
        if self.rows is None:
            return self._dressed(self._random_prompts(count, name, draw), draw, tagged)
        prompts = list(islice(cycle(self.rows), count))
        if self._tags_rows(tagged):
            tags = random_texts(self._tokenizer, [_TAG_TOKENS] * count, f"{draw} tags")
            prompts = [
                _opening_with(tag, prompt, ("user",)) for tag, prompt in zip(tags, prompts, strict=True)
            ]
        return self._dressed(prompts, draw, tagged)

    def openings(self, mark: str, tagged: bool) -> Openings:
        """Returns the conversations of a steady load. `tagged` means the same as in `repeat`."""
        self._steady_loads += 1
        guarded = self.serving.cache_guard != "none"
        name = f"steady-{self._steady_loads}" if guarded else "unguarded"
        draw = secrets.token_hex(8) if tagged else f"{self._seed} {name}"
        if self.rows is None:
            word_count = min(_TAG_TOKENS, self.serving.prompt_tokens) if guarded else 0
            pool = self._random_prompts(self._pool_size * self._turns, "random", draw)
            prompts = [_marked(prompt, mark, word_count) for prompt in pool]
        elif self._tags_rows(tagged):
            word_count = _TAG_TOKENS
            prompts = [_opening_with(mark, prompt, ("user",)) for prompt in self.rows]
        else:
            word_count = 0
            prompts = self.rows
        prompts = self._with_shared_parts(prompts, draw, tagged)

        words = self._tokenizer.words if word_count else []
        stand_in = " ".join(words[:word_count])
        filled = [filled_in(prompt, mark, stand_in) for prompt in prompts]
        sizes = counted(filled, self._tokenizer, self.serving.api)
        prompts = [
            replace(prompt, tokens=sized.tokens, request_tokens=sized.request_tokens)
            for prompt, sized in zip(prompts, sizes, strict=True)
        ]
        return Openings(prompts, words, word_count, f"{draw} words")

    def _tags_rows(self, tagged: bool) -> bool:
        """Says whether each of a dataset's rows gets a tag.

        A pass whose conversations share the cache needs tags too. Without tags, a row that is sent twice, or
        that opens like another row, would be a cache hit.
        """
        return tagged or (self.shares and self.serving.cache_guard == "auto")

    def check_fits(self, context: int, limit: str) -> None:
        """Refuses a conversation that outgrows the context. `limit` says where that length comes from."""
        prompts = self._at_full_length()
        count = len(prompts)
        without_replies = with_history(prompts, [""] * count)
        # A conversation is longest at its last turn.
        last_turns = [index for index in range(count) if index + 1 == count or prompts[index + 1].turn == 1]
        requests = counted(
            [without_replies[index] for index in last_turns], self._tokenizer, self.serving.api
        )
        for last, request in zip(last_turns, requests, strict=True):
            turn = prompts[last].turn
            first = last + 1 - turn
            reply_tokens = sum(earlier.output_len for earlier in prompts[first:last])
            tokens = request.request_tokens + reply_tokens
            if tokens + request.output_len > context:
                what = f"{self.serving.dataset}: prompt {request.id!r}" if self.rows else "serving.input_len"
                when = f" by turn {turn} (serving.turns caps the turns)" if turn > 1 else ""
                raise BadInput(
                    f"{what} takes {tokens:,} tokens{when} and its output {request.output_len:,}, "
                    f"more than the context of {context:,} ({limit})"
                )

    def _at_full_length(self) -> list[Prompt]:
        """Returns the dataset's rows, or one random conversation, with all that a pass may add to them.

        The added words are always the same, so the tokenizer can remember each row's count.
        """
        draw = "full length"
        tagged = self.serving.cache_guard in ("auto", "tag")
        if self.rows is None:
            prompts = self._random_prompts(min(self.requests, self._turns), "random", draw)
        elif tagged:
            (tag,) = random_texts(self._tokenizer, [_TAG_TOKENS], f"{draw} tags")
            prompts = [_opening_with(tag, row, ("user",)) for row in self.rows]
        else:
            prompts = self.rows
        return self._with_shared_parts(prompts, draw, tagged)

    def _random_prompts(self, count: int, name: str, draw: str) -> list[Prompt]:
        """Returns random prompts as the turns of conversations. `draw` seeds them, and `name` is their id."""
        prompts = self._synthetic(self.shapes(count), name, draw)
        for index, prompt in enumerate(prompts):
            turn = index % self._turns + 1
            if turn > 1:
                prompts[index] = replace(prompt, turn=turn, pause_s=self.serving.think_s)
        return prompts

    def _synthetic(self, shapes: list[tuple[int, int]], name: str, draw: str = "") -> list[Prompt]:
        texts = random_texts(self._tokenizer, [tokens for tokens, _ in shapes], draw) if shapes else []
        return [
            self._prompt(f"{name}-{index}", text, *shape)
            for index, (text, shape) in enumerate(zip(texts, shapes, strict=True))
        ]

    def _prompt(self, name: str, text: str, tokens: int, output_len: int) -> Prompt:
        request_tokens = tokens + self._template_tokens
        return Prompt(id=name, text=text, tokens=tokens, request_tokens=request_tokens, output_len=output_len)

    @cached_property
    def _template_tokens(self) -> int:
        """Returns the tokens that a request adds to its text."""
        one_token = random_texts(self._tokenizer, [1], "")
        (request_tokens,) = self._tokenizer.count_requests(one_token, self.serving.api)
        return request_tokens - 1

    def _dressed(self, prompts: list[Prompt], draw: str, tagged: bool) -> list[Prompt]:
        """Returns the prompts with their shared prefix and system prompt added, and their tokens counted."""
        if not (self.rows or self._system or self.serving.shared_prefix_len):
            return prompts
        return counted(self._with_shared_parts(prompts, draw, tagged), self._tokenizer, self.serving.api)

    def _with_shared_parts(self, prompts: list[Prompt], draw: str, tagged: bool) -> list[Prompt]:
        """Adds what conversations share: the prefix and the system prompt."""
        if tokens := self.serving.shared_prefix_len:
            (prefix,) = random_texts(self._tokenizer, [tokens], f"{draw} prefix")
            prompts = [_opening_with(prefix, prompt, ("user",)) for prompt in prompts]
        if self._system:
            prompts = [_with_system_message(self._system, prompt) for prompt in prompts]
        if tagged:
            (tag,) = random_texts(self._tokenizer, [_TAG_TOKENS], f"{draw} system")
            prompts = [_opening_with(tag, prompt, _SYSTEM_ROLES) for prompt in prompts]
        return prompts


def _prompt_seed(serving: ServingConfig, system: str | None, seed: int) -> str:
    """Returns the seed of a point's random words.

    Only the settings that differ from the defaults count, so that adding a config key in a later release does
    not change the prompts.
    """
    defaults = flatten(asdict(ServingConfig(requests=BURST_REQUESTS)))
    settings = flatten(asdict(serving)) | {"system": system, "trace": None}
    changed = {key: value for key, value in settings.items() if value != defaults[key]}
    # These keys only say for how long the prompts are sent.
    for key in ("duration_s", "max_settle_s", "max_total_tokens"):
        changed.pop(key, None)
    return digest([seed, changed | {"dataset": None}])


def _is_bare(row: Prompt) -> bool:
    """Says whether a row is no more than one message of the user."""
    has_settings = row.chat is not None or row.tools is not None or row.temperature is not None
    return not has_settings and row.turn == 1 and row.pause_s == 0


def _conversations_in(prompts: Iterable[Prompt]) -> int:
    return sum(1 for prompt in prompts if prompt.turn == 1)


def _has_system_message(prompt: Prompt) -> bool:
    return prompt.messages[0]["role"] in _SYSTEM_ROLES


def _with_system_message(text: str, prompt: Prompt) -> Prompt:
    """Puts this system message before the prompt, if the prompt is a first turn with no system message."""
    if prompt.turn > 1 or _has_system_message(prompt):
        return prompt
    return prompt.saying([{"role": "system", "content": text}, *prompt.messages])


def _marked(prompt: Prompt, mark: str, word_count: int) -> Prompt:
    """Returns a random prompt with the mark in place of its first words, if it opens a conversation."""
    if prompt.turn > 1 or not word_count:
        return prompt
    return replace(prompt, text=" ".join([mark, *prompt.text.split()[word_count:]]))


def _opening_with(words: str, prompt: Prompt, roles: tuple[str, ...]) -> Prompt:
    """Returns the prompt with these words before its conversation's first message in one of the roles."""
    if prompt.turn > 1:
        return prompt
    messages = list(prompt.messages)
    for index, message in enumerate(messages):
        if message["role"] in roles:
            messages[index] = message | {"content": f"{words} {message['content']}"}
            return prompt.saying(messages)
    return prompt
