"""Sends one load of requests, in a process of its own, so that no other thread competes for the GIL.

A counted load sends a fixed list of requests. A steady load follows a script, and goes on sending until it
has a finding. A row is the record of one request, and its gaps are the times between the chunks of its
reply. A heavy load is sent by several clients, which this process starts and dispatches to.
"""

import gc
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from gratbench.errors import JobFailed
from gratbench.load.client import Client, Options
from gratbench.load.client_processes import send_from_processes
from gratbench.load.connection import Dialer
from gratbench.load.counted import CountedLoad
from gratbench.load.dispatcher import Dispatcher, KeepRow
from gratbench.load.endless import EndlessLoad, Script
from gratbench.load.lane import Route
from gratbench.load.orders import Dispatch
from gratbench.load.payloads import CacheGuard, Payloads, RepeatedPayloads
from gratbench.load.replica_health import Outage, Silence
from gratbench.load.row import Row
from gratbench.load.target import Target
from gratbench.load.timetable import Timetable

Request = dict[str, Any]
Progress = Callable[[float], None]
_WRITE_BUFFER_BYTES = 2**16  # a write of this size holds the client up for some microseconds


def run(request: Request, progress: Progress) -> dict[str, Any]:
    try:
        return _steady(request, progress) if "script" in request else _counted(request, progress)
    except Silence as silence:
        return {"silent_replica": silence.replica}
    except Outage as outage:
        return {"failing_replica": outage.row.replica, "error_detail": outage.row.error_detail}


def _counted(request: Request, progress: Progress) -> dict[str, Any]:
    """Writes the rows and the gaps between their chunks at the end, in the order of the requests."""
    load = CountedLoad(request["offsets"], request["concurrency"], request["pauses_s"])
    payloads = Payloads(request.pop("bodies"), request["pauses_s"])
    rows: dict[int, Row] = {}
    gaps_ms: dict[int, bytes] = {}

    def keep(index: int, row: Row, gaps: bytes) -> None:
        rows[index] = row
        gaps_ms[index] = gaps

    reply = _send(request, load, payloads, keep, progress)
    Path(request["rows_file"]).write_bytes(msgspec.json.encode(sorted(rows.items())))
    Path(request["gaps_file"]).write_bytes(b"".join(gaps_ms[index] for index in sorted(gaps_ms)))
    return reply


def _steady(request: Request, progress: Progress) -> dict[str, Any]:
    """Writes each row as soon as it is complete, since a long load's rows would not fit in memory."""
    script = Script(**request["script"])
    timetable = Timetable(**request["timetable"])
    demand = script.demand(request["max_settle_s"], request["attainment"])
    load = EndlessLoad(
        script,
        timetable,
        request["concurrency"],
        demand,
        request["limits"],
        request["most_tokens"],
        replicas=len(request["targets"]),
    )
    guard = CacheGuard(**request["guard"])
    payloads = RepeatedPayloads(request.pop("bodies"), script, load.planned, guard)
    with (
        Path(request["rows_file"]).open("wb", _WRITE_BUFFER_BYTES) as rows,
        Path(request["gaps_file"]).open("wb", _WRITE_BUFFER_BYTES) as gaps_ms,
    ):

        def keep(index: int, row: Row, gaps: bytes) -> None:
            rows.write(msgspec.json.encode((load.planned[index].template, row)) + b"\n")
            gaps_ms.write(gaps)
            if not row.cancelled:
                load.parsed(index, row)

        reply = _send(request, load, payloads, keep, progress)
    assert load.finding
    return reply | {"finding": asdict(load.finding), "gave_up": load.gave_up, "ran_out": load.ran_out}


def _head(target: Target, route: str) -> bytes:
    """Returns the request line and the headers that all requests to one replica share."""
    headers = target.headers() | {"Content-Type": "application/json", "Accept": "text/event-stream"}
    lines = [
        f"POST {target.path_of(route)} HTTP/1.1",
        *(f"{name}: {value}" for name, value in headers.items()),
    ]
    return "".join(f"{line}\r\n" for line in lines).encode()


def _dialer(target: Target, timeout_s: float) -> Dialer:
    try:
        return Dialer(target, timeout_s)
    except OSError as error:
        raise JobFailed(f"cannot reach {target.host}:{target.port}: {error}") from None


def _send(
    request: Request,
    load: CountedLoad | EndlessLoad,
    payloads: Payloads | RepeatedPayloads,
    keep: KeepRow,
    progress: Progress,
) -> dict[str, Any]:
    options = Options(**request["options"])
    processes = request["processes"]
    targets = [Target(**fields) for fields in request["targets"]]
    dialers = [_dialer(target, options.timeout_s) for target in targets]
    heads = [_head(target, request["route"]) for target in targets]
    silent_after_s = options.timeout_s if request["ends_on_silence"] else None
    dispatcher = Dispatcher(load, payloads, keep, progress, len(targets), processes, silent_after_s)

    def make_client(process: int, dispatch: Dispatch) -> Client:
        routes = list(map(Route, dialers, heads, dispatcher.first_connections(process)))
        return Client(routes, dispatch, options)

    gc.disable()  # a collection would stop every clock for milliseconds
    if processes > 1:
        pauses_s = send_from_processes(dispatcher, make_client)
    else:
        client = make_client(0, dispatcher)
        client.run()
        pauses_s = client.pauses_s
    return {"started": load.schedule.started, "pauses_s": pauses_s}
