"""Holds `tune`'s proof of a gain in goodput against a long run with true Poisson arrivals.

    python benchmarks/tune_arrivals.py

The server is the one that `advise` simulates for benchmarks/tune-vllm.yaml on an H200. The candidate has 512
batched tokens in place of 8,192. Starts do not drift, so all the noise comes from the arrivals.
"""

import argparse
import math
from itertools import islice
from statistics import fmean, median

from predictions import card_named

from gratbench.advice.model import read_model
from gratbench.config.serving import ServingConfig
from gratbench.load.schedule import arrivals
from gratbench.load.timetable import Timetable
from gratbench.sizing.predict import Setup, capacity_of, simulate
from gratbench.sizing.scheduler import BatchLimits, Traffic
from gratbench.sizing.step import catalogued_gpu
from gratbench.tuning.bench import Order, Reading
from gratbench.tuning.findings import gain_of
from gratbench.tuning.proof import prove
from gratbench.tuning.space import OWN, Candidate, Change

LENGTHS = (4096, 128)
TTFT_MS = 1500
TPOT_MS = 25
RATES = (5, 5.5, 6, 6.25, 6.5)
LONG_RUN_REQUESTS = 40_000
TUNED = frozenset({Change("max-num-batched-tokens", "512")})
QWEN = read_model("qwen3-8b").arch
H200 = catalogued_gpu(card_named("h200"))
SETUPS = {
    OWN: Setup(QWEN, H200, own_limits=BatchLimits(8192, 1024)),
    TUNED: Setup(QWEN, H200, own_limits=BatchLimits(512, 512)),
}


def within_limits(candidate: Candidate, due: list[float]) -> list[bool]:
    """Says of each request whether it meets the limits. Equal requests end in the order of their arrival."""
    run = simulate(SETUPS[candidate], Traffic([LENGTHS] * len(due), due, None))
    return [
        ttft <= TTFT_MS and tpot <= TPOT_MS for ttft, tpot in zip(run.ttfts_ms, run.tpots_ms, strict=True)
    ]


class SimulatedBench:
    """Measures one window, in the third of four cycles, by when the load has settled."""

    seconds_left = math.inf

    def __init__(self, rate: float, window_s: float, seed: int) -> None:
        self._serving = ServingConfig(rate=rate, duration_s=window_s)
        self._seed = seed

    def measure(self, order: Order) -> Reading:
        timetable = Timetable.of(self._serving, windows=1, seed=self._seed + order.draw)
        cycle = timetable.cycle_arrivals
        due = [time for time, _ in islice(timetable.arrivals(), 4 * cycle)]
        attainment = fmean(within_limits(order.candidate, due)[2 * cycle : 3 * cycle])
        return Reading(seconds=0, figure=attainment * self._serving.rate, attainment=attainment)


def capacity() -> float:
    traffic = Traffic([LENGTHS], [0], None)
    return capacity_of(SETUPS[TUNED], traffic, SETUPS[TUNED].pools(traffic).likely)


def print_row(rate: float, window_s: float, most_pairs: int, runs: int) -> None:
    due = arrivals(LONG_RUN_REQUESTS, rate, "poisson", burstiness=1, seed=0)
    true_gain = fmean(within_limits(TUNED, due)) / fmean(within_limits(OWN, due)) - 1
    # The seeds lie far apart, so that no two runs share a pair's arrivals.
    seeds = range(0, 1000 * runs, 1000)
    proofs = [
        prove(SimulatedBench(rate, window_s, seed), TUNED, dict.fromkeys(SETUPS), most_pairs, seed)
        for seed in seeds
    ]
    gains = [gain_of(proof) for proof in proofs]
    cells = [
        f"{rate:g} ({rate / capacity():.0%})",
        f"{true_gain:+.0%}",
        f"{median(gain.value for gain in gains):+.0%}",
        f"{fmean(gain.low <= true_gain <= gain.high for gain in gains):.0%}",
        f"{fmean(proof.is_won for proof in proofs):.0%}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=50, help="at each rate")
    parser.add_argument("--pairs", type=int, default=6, help="the most that a proof may take")
    parser.add_argument("--window-s", type=float, default=24)
    args = parser.parse_args()
    print("| Rate (of the capacity) | True gain | Median gain | The interval holds the true gain | Proved |")
    print("|---|---|---|---|---|")
    for rate in RATES:
        print_row(rate, args.window_s, args.pairs, args.runs)
