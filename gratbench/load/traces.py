"""Reads a trace: when each request came and how long it was, but not its text.

Mooncake, Bailian, BurstGPT and Azure are published traces, each with its own columns and unit of time.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

from gratbench.activity import doing
from gratbench.config.serving import MOST_REQUESTS
from gratbench.conversations.messages import BadCell, list_of, tokens_of
from gratbench.errors import BadInput
from gratbench.load.trace_blocks import BAILIAN_BLOCK_LEN, MOONCAKE_BLOCK_LEN, Hashed, block_len_of
from gratbench.load.trace_times import TIME_COLUMNS, Cell, Form, TimeColumn
from gratbench.remembering import remembered
from gratbench.tables import TableRow, each_row

_INPUTS = (
    *("input_len", "input_length", "input_tokens", "input", "prompt_tokens"),
    *("contexttokens", "context_tokens", "request_tokens"),
)
_OUTPUTS = (
    *("output_len", "output_length", "output_tokens", "output", "completion_tokens"),
    *("generatedtokens", "generated_tokens", "response_tokens"),
)
# Each is a set of columns that makes a trace: its time, its input and its output.
_USUAL = [
    ("time", "input_len", "output_len"),
    ("time_ms", "input_len", "output_len"),
    ("timestamp", "input_length", "output_length"),
    ("timestamp", "contexttokens", "generatedtokens"),
    ("timestamp", "request_tokens", "response_tokens"),
]
_WANTED = [*_USUAL, *product(TIME_COLUMNS, _INPUTS, _OUTPUTS)]
# The published forms have these columns too, so they need no warning.
_BURSTGPT_EXTRAS = ("model", "total_tokens", "log_type")
_BAILIAN_EXTRAS = ("chat_id", "parent_chat_id", "type", "turn")
_LONGEST_TOKENS = 10**9
# Matches counts such as 1,396 or 1.396 or 1 396. A count that ends like 1.000 does not match, as it may be
# the number 1 with three decimals.
_WITH_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?!\.000$)([,.'\s]\d{3})+")


class Arrival(NamedTuple):
    time_s: float
    line: int
    input_len: int
    output_len: int
    blocks: tuple[int, ...]  # equal numbers are equal blocks of text


@dataclass(frozen=True)
class Trace:
    arrivals: list[Arrival]  # in the order of their times
    block_len: int  # the tokens that one hash id stands for
    warnings: list[str]


class _Request(NamedTuple):
    """A row whose time is still as it was written, since only all the times together show their unit."""

    time: Cell
    input_len: int
    output_len: int
    blocks: tuple[int, ...]

    @property
    def failed(self) -> bool:
        return not (self.input_len and self.output_len)


@remembered
def read_trace(path: Path, unit: str | None = None, block_len: int | None = None) -> Trace:
    """Reads the file. The unit of the times and the size of the blocks are inferred unless given."""
    with doing(f"reading {path.name}"):
        rows = each_row(path, _WANTED)
        first = next(rows)
        reader = _Reader(path, first)
        requests = [reader.request(row) for row in islice(chain([first], rows), MOST_REQUESTS)]
        warnings = reader.warnings()
        if next(rows, None):
            warnings.append(f"{path.name}: only its first {MOST_REQUESTS:,} rows are read")
        failed = sum(1 for request in requests if request.failed)
        why = "have no input or no output tokens, which marks a failed request"
        if failed == len(requests):
            raise BadInput(f"{path} has 0 usable rows: all {len(requests):,} {why}")
        if failed:
            warnings.append(f"{path.name}: {failed:,} of {len(requests):,} rows are left out, as they {why}")
        block_len = reader.block_len(requests, block_len)
        times_s = reader.times_s(requests, block_len, unit)
    arrivals = [
        Arrival(time_s, request.time.line, request.input_len, request.output_len, request.blocks)
        for time_s, request in zip(times_s, requests, strict=True)
        if not request.failed
    ]
    return Trace(sorted(arrivals), block_len, warnings)


class _Reader:
    """Reads rows by the columns that the first row has."""

    def __init__(self, path: Path, first: TableRow) -> None:
        self._path = path
        self._names = list(first.cells)
        self._time = _first_of(TIME_COLUMNS, first)
        self._input = _first_of(_INPUTS, first)
        self._output = _first_of(_OUTPUTS, first)
        self._is_bailian = {"chat_id", "parent_chat_id"} <= first.cells.keys()
        self._block_numbers: dict[str, int] = {}

    def warnings(self) -> list[str]:
        extras = _BAILIAN_EXTRAS if self._is_bailian else _BURSTGPT_EXTRAS
        known = (self._time, self._input, self._output, "hash_ids", *extras)
        unused = ", ".join(name for name in self._names if name not in known)
        return [f"{self._path.name}: these columns are not used: {unused[:200]}"] if unused else []

    def request(self, row: TableRow) -> _Request:
        try:
            input_len = _tokens(self._input, row)
            output_len = _tokens(self._output, row)
            ids = list_of("hash_ids", row.cells.get("hash_ids"), "numbers")
        except BadCell as problem:
            raise BadInput(f"{self._path}, row {row.line}: {problem}") from None
        numbers = self._block_numbers  # each new id gets the next number
        blocks = tuple(numbers.setdefault(str(hash_id), len(numbers)) for hash_id in ids)
        return _Request(Cell(row.line, row.cells.get(self._time)), input_len, output_len, blocks)

    def block_len(self, requests: list[_Request], given: int | None) -> int:
        hashed = [
            Hashed(request.time.line, request.input_len, len(request.blocks))
            for request in requests
            if request.blocks and not request.failed
        ]
        if not hashed:
            return MOONCAKE_BLOCK_LEN  # any size gives the same prompts
        usual = BAILIAN_BLOCK_LEN if self._is_bailian else MOONCAKE_BLOCK_LEN
        return block_len_of(str(self._path), hashed, usual, given)

    def times_s(self, requests: list[_Request], block_len: int, unit: str | None) -> list[float]:
        column = TimeColumn(str(self._path), self._time, [request.time for request in requests])
        return column.seconds(self._form(block_len), unit)

    def _form(self, block_len: int) -> Form:
        is_burstgpt = self._input == "request_tokens"
        if self._is_bailian or is_burstgpt:
            return Form.IN_SECONDS
        if self._input == "contexttokens":
            return Form.AZURE
        if self._time != "timestamp":
            return Form.OTHER
        # Only a trace with hash ids has block numbers.
        if self._block_numbers:
            return Form.MOONCAKE if block_len == MOONCAKE_BLOCK_LEN else Form.LIKE_MOONCAKE
        has_mooncake_names = self._input == "input_length" and self._output == "output_length"
        is_spreadsheet = self._path.suffix.lower() in (".csv", ".tsv")
        return Form.LIKE_MOONCAKE if has_mooncake_names and not is_spreadsheet else Form.OTHER


def _tokens(column: str, row: TableRow) -> int:
    cell = row.cells.get(column)
    if isinstance(cell, str) and _WITH_THOUSANDS.fullmatch(cell.strip()):
        cell = re.sub(r"\D", "", cell)
    return tokens_of(column, cell, 0, _LONGEST_TOKENS)


def _first_of(names: Iterable[str], row: TableRow) -> str:
    return next(name for name in names if name in row.cells)
