"""Requests as columns of numbers, so that a long run's figures take little time and memory."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gratbench.load.metrics import FAILURES
from gratbench.load.row import Row, latencies_ms, meets

Table = NDArray[Any]  # with the columns below; what is unknown is NaN
Span = tuple[float, float]  # on the monotonic clock

_TIMES = ("due_s", "sent_s", "first_token_s", "last_token_s", "ended_s")
_LATENCIES = ("ttft_ms", "tpot_ms", "e2el_ms")
_DELAYS = (
    "connect_ms",
    "slot_wait_ms",
    "schedule_lag_ms",
    "write_ms",
    "first_read_delay_ms",
    "last_read_delay_ms",
)
_COUNTS = (
    "turn",
    "chunks",
    "characters",
    "cached_tokens",
    "unstreamed_tokens",
    "input_tokens",
    "input_tokens_asked",
    "input_tokens_expected",
    "output_tokens",
    "output_tokens_asked",
    "cut_tokens",
    "decode_steps",
    "drafts",
    "drafted_tokens",
    "accepted_tokens",
)
COLUMNS = np.dtype(
    [
        *((name, np.float64) for name in (*_TIMES, *_LATENCIES)),
        *((name, np.float32) for name in (*_DELAYS, *_COUNTS)),
        ("replica", np.int8),
        ("failure", np.int8),  # 0, or its place in FAILURES counted from 1
        ("cancelled", np.bool_),
        ("held_back", np.bool_),
        ("succeeded", np.bool_),
        ("within_limits", np.bool_),
    ]
)


def table_of(rows: Iterable[Row], limits: Mapping[str, float]) -> Table:
    return np.fromiter((_cells(row, limits) for row in rows), COLUMNS)


def _cells(row: Row, limits: Mapping[str, float]) -> tuple[object, ...]:
    succeeded = row.error is None and not row.cancelled
    latencies = latencies_ms(row) if succeeded else {}
    numbers = [getattr(row, name) for name in _TIMES]
    numbers += [latencies.get(name) for name in _LATENCIES]
    numbers += [getattr(row, name) for name in (*_DELAYS, *_COUNTS)]
    failure = FAILURES.index(row.error) + 1 if row.error else 0
    within_limits = succeeded and bool(limits) and meets(row, limits)
    cells = (math.nan if number is None else number for number in numbers)
    return (*cells, row.replica, failure, row.cancelled, row.held_back, succeeded, within_limits)


def values(table: Table, column: str) -> NDArray[np.float64]:
    """Returns the column's known values."""
    cells = table[column].astype(np.float64)
    return cells[~np.isnan(cells)]


def successful(table: Table) -> Table:
    """Returns the successful requests. If those are all, it makes no copy, as a long run's table is large."""
    return table if table["succeeded"].all() else table[table["succeeded"]]


def successes(table: Table, column: str) -> NDArray[np.float64]:
    """Returns the column's known values among the successful requests."""
    cells = table[column][table["succeeded"]].astype(np.float64)
    known: NDArray[np.float64] = cells[~np.isnan(cells)]
    return known


def prompt_tokens(table: Table) -> NDArray[np.float64]:
    """Returns each request's prompt tokens as the server counted them, or else as we did."""
    counted = np.where(np.isnan(table["input_tokens"]), table["input_tokens_expected"], table["input_tokens"])
    return np.nan_to_num(counted.astype(np.float64))


def within(times: NDArray[np.float64], span: Span) -> NDArray[np.bool_]:
    return (span[0] <= times) & (times < span[1])


def occupancy(
    starts: NDArray[np.float64], ends: NDArray[np.float64], span: Span
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Returns how many intervals are open over time, as a step function within `span`.

    The intervals run from `starts` to `ends`. The first array has the count between each start or end and the
    next, and the second has the seconds for which that count lasts.
    """
    # An unknown time is NaN, which compares as false, so its interval is left out.
    inside = (starts <= span[1]) & (ends >= span[0])
    edges = np.clip(np.concatenate([ends[inside], starts[inside]]), *span)
    steps = np.repeat(np.array([-1, 1], np.int64), inside.sum())
    order = np.argsort(edges, kind="stable")  # at one time, what ends comes before what starts
    return np.cumsum(steps[order])[:-1], np.diff(edges[order])
