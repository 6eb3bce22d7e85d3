"""Figures as people read them."""

import math

from gratbench.record import Metric


def number(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:,.{_decimals(value)}f}"


def with_spread(metric: Metric | None) -> str:
    if metric is None or metric.value is None:
        return "unknown" if metric else ""
    spread = metric.spread
    return number(metric.value) + ("" if spread is None else f" ± {spread:,.{_decimals(metric.value)}f}")


def _decimals(value: float) -> int:
    return max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0


def in_long_units(seconds: Metric) -> Metric:
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds.value and seconds.value >= 2 * size:
            return Metric(seconds.value / size, unit, [value and value / size for value in seconds.repeats])
    return seconds
