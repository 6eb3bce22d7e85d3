"""Says where a first token's time goes between vLLM's own TTFT counter and gratbench's figure.

vLLM loads this file as middleware, which notes when a request's handler began and when it wrote a token:

    export STOPWATCH_LOG=$PWD/stopwatch.txt PYTHONPATH=$PWD/benchmarks
    python -m gratbench +experiment=benchmarks/steady-gpu.yaml \\
        'engine.args=[--middleware,vllm_stopwatch.Stopwatch]'
    python benchmarks/vllm_stopwatch.py stopwatch.txt SWEEP

The server must run on this machine, so that both have the same clock.
"""

import argparse
import json
import os
import re
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import NamedTuple

_CHUNK_WITH_TEXT = re.compile(rb'"id":"(?P<id>[^"]+)".*"content":"[^"]')
COLUMNS = (
    "Point",
    "gratbench's TTFT",
    "Until the handler began",
    "vLLM's counter",
    "The rest of the handler",
    "Until gratbench had read the token",
)


class Stopwatch:
    """An ASGI middleware. It writes one line for each streamed reply."""

    def __init__(self, app) -> None:
        self._app = app
        self._log = Path(os.environ["STOPWATCH_LOG"]).open("a", buffering=1)  # noqa: SIM115

    async def __call__(self, scope, receive, send) -> None:
        began = monotonic()
        is_timed = False

        async def send_and_time(message) -> None:
            nonlocal is_timed
            chunk = None if is_timed else _CHUNK_WITH_TEXT.search(message.get("body", b""))
            if chunk is None:
                await send(message)
                return
            is_timed = True
            wrote = monotonic()
            await send(message)
            print(chunk["id"].decode(), began, wrote, file=self._log)

        await self._app(scope, receive, send_and_time)


class Handled(NamedTuple):
    began_s: float
    wrote_s: float


def read_log(path: Path) -> dict[str, Handled]:
    lines = (line.split() for line in path.read_text().splitlines())
    return {response_id: Handled(float(began), float(wrote)) for response_id, began, wrote in lines}


def parts_ms(point: Path, log: dict[str, Handled]) -> list[float]:
    """Returns the means that COLUMNS names, or none for a point without a TTFT."""
    metrics = json.loads((point / "result.json").read_bytes())["metrics"]
    ttft = metrics["mean_ttft_ms"]["value"]
    counter = metrics["server_ttft_ms"]["value"]
    if ttft is None or counter is None:
        return []
    requests = [json.loads(line) for line in (point / "requests.jsonl").read_text().splitlines()]
    in_handler_s = []
    until_read_s = []
    for request in requests:
        handled = log[request["response_id"]]
        in_handler_s.append(handled.wrote_s - handled.began_s)
        until_read_s.append(request["first_token_s"] - handled.wrote_s)
    in_handler = 1000 * fmean(in_handler_s)
    until_read = 1000 * fmean(until_read_s)
    return [ttft, ttft - in_handler - until_read, counter, in_handler - counter, until_read]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("sweep", type=Path)
    args = parser.parse_args()
    log = read_log(args.log)
    print(f"Means in ms\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for requests in sorted(args.sweep.rglob("requests.jsonl")):
        if parts := parts_ms(requests.parent, log):
            cells = [f"{ms:.2f}" for ms in parts]
            print(f"| {requests.parent.name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
