"""One request's row, as it is kept beside the Record, and its latencies."""

import math
from collections.abc import Mapping

import msgspec


class Row(msgspec.Struct, gc=False):
    """One request. Times ending in _s are on the monotonic clock, and null if the event never happened."""

    id: str = ""
    conversation: int = 0  # its number in the pass
    turn: int = 1
    replica: int = 1  # the number of the server that it was sent to
    response_id: str | None = None
    due_s: float | None = None
    sent_s: float | None = None
    first_token_s: float | None = None
    last_token_s: float | None = None
    ended_s: float | None = None
    connect_ms: float | None = None  # of a new connection
    # How long it waited for one of the serving.concurrency slots.
    slot_wait_ms: float = 0.0
    # How late the client sent it, apart from the wait for a slot.
    schedule_lag_ms: float | None = None
    write_ms: float | None = None  # from sent_s until the kernel had taken the request
    first_read_delay_ms: float | None = None  # the longest that the chunk can have lain unread
    last_read_delay_ms: float | None = None
    resent: bool = False  # a kept-alive connection had been closed
    cancelled: bool = False  # it only kept a steady load on, and was still under way at the end
    chunks: int = 0
    characters: int = 0  # of the text that was streamed
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    held_back: bool = False  # its first events were released together, so it shows no time per token
    # Tokens that the server counted but did not stream, such as hidden reasoning. None means that there were
    # some, but that their number is unknown.
    unstreamed_tokens: int | None = 0
    first_chunk_tokens: int = 1  # more where the server or a proxy merged many into it
    # When the first chunk of the answer came. It is set only if hidden reasoning went before the answer.
    answer_began_s: float | None = None
    # The server's counts of speculative decoding, where its reply has them. See drafts.py.
    decode_steps: int | None = None
    drafts: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    accepted_by_position: list[int] | None = None  # the drafts whose first token was accepted, and so on
    looped: bool = False  # the reply had come to repeat itself
    counted_by: str | None = None  # "server" or "tokenizer"
    input_tokens_asked: int | None = None
    input_tokens_expected: int | None = None  # with the chat template, by our tokenizer
    input_words: int | None = None  # the fewest tokens that any tokenizer would count
    output_tokens_asked: int | None = None
    cut_tokens: int = 0  # by which it asked for less than the load's length, to keep users out of step
    finish_reason: str | None = None
    http_status: int | None = None
    error: str | None = None  # one of metrics.FAILURES
    error_detail: str | None = None
    text: str | None = None  # only where the tokenizer has to count it
    streamed_text: str | None = None  # only where the tokenizer has to check the server's count
    answer: str | None = None  # the text without reasoning, where it is scored or is history
    reasoning: str | None = None  # where the server sends it apart

    @property
    def reply_tokens(self) -> int:
        """Returns the length of the reply. Its chunks stand in for tokens that have not been counted."""
        return self.output_tokens or self.chunks


def latencies_ms(row: Row) -> dict[str, float]:
    """Returns the latencies of a successful request. TPOT is left out where the stream does not show it."""
    assert row.sent_s is not None and row.first_token_s is not None and row.last_token_s is not None
    latencies = {
        "ttft_ms": 1000 * (row.first_token_s - row.sent_s),
        "e2el_ms": 1000 * (row.last_token_s - row.sent_s),
    }
    if row.held_back or row.unstreamed_tokens is None:
        return latencies
    later_tokens = row.reply_tokens - row.unstreamed_tokens - row.first_chunk_tokens
    decoding_ms = 1000 * (row.last_token_s - (row.answer_began_s or row.first_token_s))
    in_one_chunk = row.chunks < 2 and decoding_ms < 1
    if later_tokens > 0 and not in_one_chunk:
        latencies["tpot_ms"] = decoding_ms / later_tokens
    return latencies


def meets(row: Row, limits: Mapping[str, float]) -> bool:
    """Returns whether a successful request was within every limit, its wait for one of our slots included."""
    latencies = latencies_ms(row)
    latencies["ttft_ms"] += row.slot_wait_ms
    latencies["e2el_ms"] += row.slot_wait_ms
    if row.output_tokens == 1:
        latencies["tpot_ms"] = 0  # it has no TPOT to limit, whereas an unknown one meets no limit
    if row.cut_tokens and row.output_tokens and row.output_tokens == row.output_tokens_asked:
        # A reply that we cut must not meet a limit that it would have missed at its full length.
        # Where the stream shows no TPOT, the whole wait is shared out over the tokens.
        token_ms = latencies.get("tpot_ms", latencies["e2el_ms"] / row.output_tokens)
        latencies["e2el_ms"] += row.cut_tokens * token_ms
    return all(latencies.get(name, math.inf) <= limit for name, limit in limits.items())
