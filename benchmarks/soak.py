"""Kills sweeps at random moments and resumes them, and checks that nothing is lost, doubled or left behind.

    python benchmarks/soak.py --kills 50 --seed 0

The engine is a stand-in with a grandchild, as vLLM has; the runner, the client and the MLflow store are real.
Each sweep has a folder of its own, so the making of a store is hit too.
"""

import argparse
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil

from gratbench.models.source import snapshot

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from stand_in import stand_in_engine

SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
ORPHAN_PATIENCE_S = 10
# Python turns SIGINT into a traceback until gratbench's first line has run.
EARLIEST_S = 0.3
RUNS = """
    select runs.run_uuid, runs.status, json_group_object(tags.key, tags.value)
    from runs join tags using (run_uuid) group by run_uuid
"""


class Broken(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Broken(otherwise)


class Soaked:
    """One sweep, from its first start to its end."""

    def __init__(self, folder: Path, points: int) -> None:
        folder.mkdir()
        tokenizer = snapshot("HuggingFaceTB/SmolLM2-135M-Instruct", None).path
        grid = ["-m", "precision=bf16,fp16", f"serving.rate=range(50,{50 + points})"]
        rest = ["profile=cpu", "output_dir=sweep", "report.html=false"]
        self._arguments = [*stand_in_engine(folder, tokenizer), *grid, *rest]
        self._folder, self._sweep, self._jobs = folder, folder / "sweep", 2 * points
        self._seen: set[bytes] = set()

    def run(self, kill_after_s: float | None, number: signal.Signals = signal.SIGKILL) -> bool:
        """Gives whether the signal was sent."""
        arguments = ["resume", "sweep"] if (self._sweep / "sweep.json").exists() else self._arguments
        env = os.environ | {"FAKE_STARTS": str(self._folder / "starts"), "MLFLOW_TRACKING_URI": ""}
        command = [sys.executable, "-m", "gratbench", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=self._folder, env=env, text=True, **pipes) as process:
            try:
                (out, err), killed = process.communicate(timeout=kill_after_s), False
            except subprocess.TimeoutExpired:
                process.send_signal(number)
                (out, err), killed = process.communicate(timeout=60), True
        require(len(err.splitlines()) <= 1, f"more than one line:\n{err}")
        require(killed or process.returncode in (0, 1), f"exit status {process.returncode}:\n{err}")
        require("MLflow could not" not in out + err, out + err)
        self._require_no_orphan()
        now = {path.read_bytes() for path in self._record_files()}
        require(self._seen <= now, "a Record was lost or changed")
        self._seen = now
        return killed

    @property
    def whole(self) -> bool:
        return len(list(self._sweep.glob("*/result.json"))) == self._jobs

    def audit(self) -> int:
        """Gives the number of Records."""
        records = [json.loads(path.read_bytes()) for path in self._record_files()]
        require(self.whole, "a job has no Record")
        good = Counter(record["name"] for record in records if record["status"] == "ok")
        require(set(good.values()) == {1}, f"a job was measured twice: {good}")
        # A busy machine makes a point invalid, and that is retried. Nothing else may be.
        require(all(record["status"] != "failed" for record in records), "a job failed")
        for result in self._sweep.glob("*/result.json"):
            rows = result.with_name("requests.jsonl").read_text().splitlines()
            require(len(rows) == 2, f"{result.parent.name} has the rows of several attempts")
        with closing(sqlite3.connect(self._folder / "mlflow.db")) as store:
            runs = {run: (status, json.loads(tags)) for run, status, tags in store.execute(RUNS)}
            doubled = store.execute(
                "select key from metrics where key not like 'jobs%' "
                "and run_uuid in (select run_uuid from tags where key = 'fingerprint') "
                "group by run_uuid, key having count(*) > 1"
            ).fetchall()
        (parent,) = [run for run, (_, tags) in runs.items() if tags["stage"] == "sweep"]
        children = [tags for run, (_, tags) in runs.items() if run != parent]
        logged = sorted((tags["fingerprint"], int(tags["attempt"])) for tags in children)
        require(
            logged == sorted((r["fingerprint"], r["attempt"]) for r in records), "runs and Records differ"
        )
        require(all(tags["mlflow.parentRunId"] == parent for tags in children), "a run has another parent")
        require(all(status != "RUNNING" for status, _ in runs.values()), "a run was left RUNNING")
        require(not doubled, f"metrics were logged twice: {doubled}")
        return len(records)

    def _record_files(self) -> list[Path]:
        return [*self._sweep.glob("*/result.json"), *self._sweep.glob("*/attempt-*.json")]

    def _require_no_orphan(self) -> None:
        """Every descendant inherits the variable."""
        mark = str(self._folder / "starts")
        marked = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("FAKE_STARTS") == mark
        ]
        _, alive = psutil.wait_procs(marked, ORPHAN_PATIENCE_S)
        require(not alive, f"left behind: {alive}")


def soak(scratch: Path, kills: int, seed: int, points: int, span_s: float | None) -> dict[str, int]:
    chance, counts = random.Random(seed), Counter[str]()
    if span_s is None:
        began = time.monotonic()
        Soaked(scratch / "timed", points).run(None)
        span_s = time.monotonic() - began
    while counts["kills"] < kills:
        sweep = Soaked(scratch / f"sweep-{counts['sweeps']}", points)
        while counts["kills"] < kills and not sweep.whole:
            number, moment_s = chance.choice(SIGNALS), chance.uniform(EARLIEST_S, span_s)
            if sweep.run(moment_s, number):
                counts.update(["kills", number.name])
                print(f"{counts['kills']:3}  {number.name:7} at {moment_s:4.1f} s", flush=True)
        sweep.run(None)
        counts.update({"sweeps": 1, "records": sweep.audit()})
    return dict(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--points", type=int, default=6, help="for each of two variants")
    parser.add_argument(
        "--span", type=float, help="the latest kill, in seconds (default: a whole run's time)"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gratbench-soak-") as scratch:
        try:
            print(json.dumps(soak(Path(scratch), args.kills, args.seed, args.points, args.span)))
        except Broken as broken:
            sys.exit(f"BROKEN: {broken}")


if __name__ == "__main__":
    main()
