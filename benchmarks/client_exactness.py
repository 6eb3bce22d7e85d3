"""Holds gratbench and vLLM's two load generators against the metronome's log.

    python benchmarks/client_exactness.py --vllm .venv-vllm/bin/vllm [--against OTHER_CHECKOUT]

The server has one core and the client, with all its processes, another. CPU a token is the difference
between a full run and a run of one short wave, so that no tool is charged for starting up.

One metronome cannot feed thousands of streams. With --servers N, that many metronomes share a port, each on a
core of its own, and the client has all the other cores. On 16 cores:

    python benchmarks/client_exactness.py --vllm-rs PROGRAM --servers 5 --streams 8192 --runs 3
"""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from metronome import Metronome, build_metronome

from gratbench.load.passes import raise_open_file_limit
from gratbench.models.source import snapshot

INPUT_LEN, OUTPUT_LEN, WAVES = 32, 256, 4
CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, CLIENT_CORE = CORES[-2:]
COLUMNS = {
    "ttft_error_ms": "TTFT error, ms",
    "until_read_ms": "Of that, until the server read",
    "until_seen_ms": "Until the client read",
    "stated_error_ms": "The Record's own bound",
    "tpot_error_percent": "TPOT error, %",
    "cpu_us": "CPU µs per token",
    "cpu_us_with_start": "With start-up",
    "server_late_ms": "The server ran late by, ms",
    "processes": "Client processes",
}

Figures = dict[str, Any]  # of one run


@dataclass(frozen=True)
class Rig:
    """What all runs have in common."""

    metronome: Path
    itl_ms: float
    tokenizer: Path
    server_cores: list[int]  # one for each metronome
    client_cores: list[int]
    our_keys: list[str]  # more overrides for gratbench


def on_cores(cores: list[int]) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cores))]


@contextlib.contextmanager
def metronomes(rig: Rig, folder: Path) -> Iterator[list[Metronome]]:
    """Runs the metronomes. All have the same URL."""
    with contextlib.ExitStack() as running:
        servers: list[Metronome] = []
        for number, core in enumerate(rig.server_cores):
            port = servers[0].url.rpartition(":")[2] if servers else 0
            flags = ["--share-port", "--port", port, "--itl-ms", rig.itl_ms]
            server = Metronome(rig.metronome, folder / f"truth-{number}", *flags, prefix=on_cores([core]))
            servers.append(running.enter_context(server))
        yield servers


def ours(url: str, tokenizer: Path, streams: int, requests: int | str, output_len: int) -> list[str]:
    load = f"concurrency={streams} requests={requests} warmup=0 input_len={INPUT_LEN} output_len={output_len}"
    keys = [
        "profile=cpu",
        "stages=[serving]",
        "engine=endpoint",
        f"engine.url={url}",
        f"model.id={tokenizer}",
    ]
    keys += [
        "repeats=1",
        "output_dir=sweep",
        "mlflow.enabled=false",
        *(f"serving.{key}" for key in load.split()),
    ]
    return [sys.executable, "-m", "gratbench", *keys]


def peers(url: str, tokenizer: Path, streams: int, requests: int, output_len: int) -> list[str]:
    flags = (
        f"bench serve --backend openai-chat --endpoint /v1/chat/completions --base-url {url} "
        "--dataset-name random "
        f"--max-concurrency {streams} --num-prompts {requests} --random-input-len {INPUT_LEN} "
        f"--random-output-len {output_len} --num-warmups 0 --ready-check-timeout-sec 0 --disable-tqdm "
        "--save-result --result-dir . --result-filename result.json"
    )
    return [*flags.split(), "--model", str(tokenizer)]


def parts_of_error(requests: Path, truth: list[dict]) -> dict[str, float]:
    """The log starts a TTFT when the server reads the request, so the first part holds its delay too."""
    rows = [json.loads(line) for line in requests.read_text().splitlines()]
    sent_ms = 1000 * fmean(row["sent_s"] for row in rows)
    seen_ms = 1000 * fmean(row["first_token_s"] for row in rows)
    return {
        "until_read_ms": fmean(true["arrival_ns"] for true in truth) / 1e6 - sent_ms,
        "until_seen_ms": seen_ms - fmean(true["first_token_ns"] for true in truth) / 1e6,
    }


def measure(tool: str | Path, rig: Rig, *load: int) -> Figures:
    """A tool is a peer's program, or the Path of a checkout of gratbench."""
    program = tool if isinstance(tool, str) else None
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with metronomes(rig, folder) as servers:
            url = servers[0].url
            if program:
                command = [program, *peers(url, rig.tokenizer, *load)]
            else:
                command = [*ours(url, rig.tokenizer, *load), *rig.our_keys]
            env = os.environ | {
                "VLLM_NO_USAGE_STATS": "1",
                "VLLM_TARGET_DEVICE": "cpu",
                "HF_HUB_OFFLINE": "1",
                "PYTHONPATH": "" if program else str(tool),
            }
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            pinned = [*on_cores(rig.client_cores), *command]
            done = subprocess.run(pinned, cwd=folder, env=env, capture_output=True, text=True, timeout=500)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            truth = [row for server in servers for row in server.truth()]
        if (path := next(folder.rglob("result.json"), None)) is None:
            sys.exit(done.stdout + done.stderr)
        result = json.loads(path.read_text())
        if result.get("status") == "failed":
            sys.exit(f"gratbench failed: {result['reason']}")
        parts = {} if program else parts_of_error(path.with_name("requests.jsonl"), truth)
    told = result if program else {name: metric["value"] for name, metric in result["metrics"].items()}
    assert told["completed"] == len(truth) == load[1], "the tool and the server disagree on the requests"
    ttft_ms = fmean(row["first_token_ns"] - row["arrival_ns"] for row in truth) / 1e6
    tpot_ms = (
        fmean((row["last_token_ns"] - row["first_token_ns"]) / (row["tokens"] - 1) for row in truth) / 1e6
    )
    told_tpot_ms = told["mean_tpot_ms"]  # null if a metronome fell behind, and sent many tokens at once
    return {
        "ttft_error_ms": told["mean_ttft_ms"] - ttft_ms,
        "tpot_error_percent": 100 * (told_tpot_ms / tpot_ms - 1) if told_tpot_ms else None,
        "cpu_s": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        "tokens": sum(row["tokens"] for row in truth),
        "server_late_ms": fmean(row["max_late_ns"] for row in truth) / 1e6,
        "stated_error_ms": told.get("ttft_client_error_ms"),
        "processes": result.get("details", {}).get("client_processes"),
        **parts,
        "why_invalid": result.get("reason"),
    }


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--vllm", help="the vllm program")
    parser.add_argument("--vllm-rs", help="default: the one in that vLLM's package")
    parser.add_argument("--against", type=Path, help="another checkout of gratbench, to take turns with")
    parser.add_argument("--streams", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--servers", type=int, default=1, help="how many metronomes share the load")
    parser.add_argument("--itl-ms", type=float, default=10, help="their time between two tokens")
    parser.add_argument("--processes", type=int, help="gratbench's; by default it chooses their number")
    return parser.parse_args()


def tools_of(args: argparse.Namespace) -> dict[str, str | Path]:
    tools: dict[str, str | Path] = {"gratbench": Path(__file__).resolve().parents[1]}
    if args.against:
        tools[f"gratbench at {args.against.name}"] = args.against.resolve()
    vllm_rs = args.vllm_rs
    if args.vllm:
        tools["vllm bench serve"] = str(Path(args.vllm).absolute())
        vllm_rs = vllm_rs or next(Path(args.vllm).parents[1].glob("lib/*/site-packages/vllm/vllm-rs"))
    if vllm_rs:
        tools["vllm-rs bench serve"] = str(Path(vllm_rs).absolute())
    return tools


def rig_of(args: argparse.Namespace, scratch: Path) -> Rig:
    server_cores, client_cores = [SERVER_CORE], [CLIENT_CORE]
    if args.servers > 1:
        # If the cores are too few, the client keeps one, and the metronomes share the others.
        reserved = min(args.servers, len(CORES) - 1)
        server_cores = [CORES[number % reserved] for number in range(args.servers)]
        client_cores = CORES[reserved:]
    return Rig(
        metronome=build_metronome(scratch),
        itl_ms=args.itl_ms,
        tokenizer=snapshot("HuggingFaceTB/SmolLM2-135M-Instruct", None).path,
        server_cores=server_cores,
        client_cores=client_cores,
        our_keys=[f"serving.client_processes={args.processes}"] if args.processes else [],
    )


def print_table(runs: dict[tuple[int, str], list[Figures]]) -> None:
    headings = ["Streams", "Tool", *COLUMNS.values()]
    print(f"Median (range)\n\n| {' | '.join(headings)} |")
    print("|---" * len(headings) + "|")
    for (streams, name), results in sorted(runs.items()):
        values = ([run[key] for run in results if run.get(key) is not None] for key in COLUMNS)
        cells = " | ".join(f"{median(v):.2f} ({min(v):.2f}–{max(v):.2f})" if v else "" for v in values)
        invalid = sum(1 for run in results if run["why_invalid"])
        print(f"| {streams:,} | {name}{f' ({invalid} invalid)' if invalid else ''} | {cells} |")


def main() -> None:
    args = arguments()
    raise_open_file_limit()  # for the peers, which inherit it
    runs: dict[tuple[int, str], list[Figures]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        rig = rig_of(args, Path(scratch))
        for _ in range(args.runs):  # the tools take turns, so that the machine's drift meets them all
            for name, program in tools_of(args).items():
                start = measure(program, rig, 2, 2, 2)
                for streams in args.streams:
                    full = measure(program, rig, streams, WAVES * streams, OUTPUT_LEN)
                    full["cpu_us"] = (
                        1e6 * (full["cpu_s"] - start["cpu_s"]) / (full["tokens"] - start["tokens"])
                    )
                    full["cpu_us_with_start"] = 1e6 * full["cpu_s"] / full["tokens"]
                    runs.setdefault((streams, name), []).append(full)
                    print(streams, name, json.dumps(full), file=sys.stderr, flush=True)
    print_table(runs)


if __name__ == "__main__":
    main()
