"""How a server's requests go beyond the OpenAI API. Each engine declares its own dialect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Fields = dict[str, Any]
# The names that servers have for the limit on a reply's tokens. We begin with the first.
LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")


def token_limit(body: Fields) -> int:
    """Returns a request's limit on output tokens, under whichever name it has."""
    return next(int(body[name]) for name in LIMIT_FIELDS if name in body)


def with_token_limit(body: Fields, tokens: int) -> Fields:
    """Returns the request with a lower limit on output tokens. vLLM refuses a minimum above the limit."""
    bounds = [name for name in (*LIMIT_FIELDS, "min_tokens") if isinstance(body.get(name), int)]
    return body | {name: min(body[name], tokens) for name in bounds}


def merged(fields: Fields, winning: Fields) -> Fields:
    """Returns the fields of both. Where both have an object under one name, those are merged too."""
    both = fields | winning
    for name, value in winning.items():
        if isinstance(value, dict) and isinstance(fields.get(name), dict):
            both[name] = merged(fields[name], value)
    return both


@dataclass(frozen=True)
class CacheSwitch:
    """The request fields that keep a prompt out of the prefix cache. No field turns a cache on."""

    salt_field: str | None = None  # only requests with the same salt find each other's prompts
    # With these fields, a request finds no cached prompt.
    bypass_fields: Mapping[str, Any] = field(default_factory=dict)


NO_CACHE = CacheSwitch()  # the server has no prefix cache, so no field is needed


@dataclass(frozen=True)
class Dialect:
    """The defaults describe a server for which no field sets a reply's length, or avoids the cache."""

    # Gives the fields that make a reply run to this many tokens.
    full_length: Callable[[int], Fields] | None = None
    # None means that the server may have a prefix cache, and that no known field avoids it.
    cache_switch: CacheSwitch | None = None
    # Gives the fields that turn thinking on or off, if the server does not use the chat template for that.
    thinking_switch: Callable[[bool], Fields] | None = None
    template_options: bool = True  # whether the server takes chat_template_kwargs
    effort_field: bool = True  # whether it takes reasoning_effort outside of those
    always_thinks: bool = False  # its model cannot be told not to think, but only to think less
    certain: bool = True  # False for an unknown server, which may ignore or refuse these fields
    keeps_alive: bool = True  # False for a server that closes the connection after a stream, unannounced
    # How the server can score a given text: in one request, or by generating the text token by token.
    probabilities: Literal["prompt_logprobs", "n_probs"] | None = None
    # With these fields, the replies of a server that speculates count each of their drafts.
    draft_fields: Mapping[str, Any] = field(default_factory=dict)
    # These two are learnt from the refusals of an unknown server.
    limit_field: str = LIMIT_FIELDS[0]
    refused: frozenset[str] = frozenset()

    def accepted(self, fields: Fields) -> Fields:
        """Returns the fields without those that the server has refused."""
        return {name: value for name, value in fields.items() if name not in self.refused}

    def length_fields(self, tokens: int) -> Fields:
        return self.full_length(tokens) if self.full_length else {}

    def thinking_fields(self, thinking: bool) -> Fields:
        if self.always_thinks:
            return {} if thinking else self._least_effort_fields()
        if self.thinking_switch:
            return self.thinking_switch(thinking)
        if self.template_options:
            return {"chat_template_kwargs": {"enable_thinking": thinking}}
        return {}

    def _least_effort_fields(self) -> Fields:
        """Asks in both ways: vLLM reads only the field, and transformers only the chat template's option."""
        effort = {"reasoning_effort": "low"}
        fields: Fields = dict(effort) if self.effort_field else {}
        if self.template_options:
            fields["chat_template_kwargs"] = effort
        return fields

    def cache_fields(self, salt: str, reuse: bool) -> Fields:
        """Returns the fields that hide earlier passes from a pass, which may `reuse` its own prefixes.

        A pass is one sending of a load, such as the warm-up or a repeat. The bypass fields would also hide a
        pass's own prefixes from it, so they are left out if it is meant to reuse those.
        """
        if self.cache_switch is None:
            return {}
        if self.cache_switch.salt_field:
            return {self.cache_switch.salt_field: salt}
        return {} if reuse else dict(self.cache_switch.bypass_fields)

    def keeps_apart(self, reuse: bool) -> bool:
        """Says whether a pass is sure not to find the prompts of earlier passes in the cache."""
        return self.cache_switch == NO_CACHE or bool(self.accepted(self.cache_fields("", reuse)))
