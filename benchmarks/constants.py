"""Fits the constants of gratbench/sizing/step.py to the H100's pins, and gives the errors that remain.

    python benchmarks/constants.py

For a new vLLM, first pin +experiment=benchmarks/constants/points.yaml again, once for each pin beside it.
"""

from pathlib import Path

import numpy as np

from gratbench.advice.learn import FIGURES, fit_overheads, log_errors, measured_points
from gratbench.hardware.catalogue import find_card
from gratbench.sizing.step import catalogued_gpu

PINS = [*sorted(Path(__file__).with_suffix("").glob("*.json")), "h100", "h100-fp8"]
ASSUMED = ("cache_share",)


def main() -> None:
    card = find_card("h100")
    assert card
    shipped = catalogued_gpu(card)
    points = [point for pin in PINS for point in measured_points(pin, shipped)]
    names = [name for name in vars(shipped.overheads) if name not in ASSUMED]
    fitted = fit_overheads(shipped, points, {(name,): 0.01 for name in names})
    print(f"{'':20}{'shipped':>9}{'fitted':>9}")
    for name in names:
        print(f"{name:20}{getattr(shipped.overheads, name):9.3g}{getattr(fitted.overheads, name):9.3g}")
    print(f"\nThe shipped constants on these {len(points)} points:")
    for figure, errors in zip(FIGURES, np.abs(np.expm1(log_errors(shipped, points))).T, strict=True):
        print(f"{figure:20} median error {np.median(errors):.1%}, largest {errors.max():.0%}")


if __name__ == "__main__":
    main()
