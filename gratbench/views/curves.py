"""Serving Records that differ only in their load, and what a reader of any figure must be told."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gratbench.config.training import FULL_ROWS, SHORT_ROWS
from gratbench.record import Record, digest, flatten
from gratbench.verdicts.gap import closed_loop
from gratbench.verdicts.quality import variant_gates

QUALITY_FAILED = "QUALITY FAILED"
_LOAD = ("serving.rate", "serving.concurrency", "serving.requests", "serving.warmup", "repeats")


@dataclass(frozen=True)
class Curve:
    name: str
    closed: bool
    points: list[Record]  # by rising load


def load_of(record: Record) -> float:
    """Its rate, or its streams: a closed loop is no wider than its requests can fill."""
    serving = record.config["serving"]
    return float(min(serving["concurrency"], serving["requests"]) if closed_loop(record) else serving["rate"])


def curves(records: Sequence[Record]) -> list[Curve]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        if record.stage == "serving":
            others = {key: value for key, value in flatten(record.config).items() if key not in _LOAD}
            cap = "closed" if closed_loop(record) else record.config["serving"]["concurrency"]
            groups.setdefault(digest([others, cap]), []).append(record)
    return [Curve(_name(g[0]), closed_loop(g[0]), sorted(g, key=load_of)) for g in groups.values()]


def failed_quality(record: Record, records: Sequence[Record]) -> bool:
    """Whether this Record's variant gave too many wrong answers, which makes its speed worth little."""
    return "engine" in record.config and variant_gates(records).get(record.variant) == "fail"


def conditions(shown: Sequence[Record], records: Sequence[Record]) -> list[str]:
    """What sets the figures of `shown` apart from those of real use. `records` is their whole sweep."""
    configs = [flatten(record.config) for record in shown if record.stage in ("serving", "training")]
    gates = variant_gates(records)
    checks = {gates.get(record.variant, "skipped") for record in shown if record.stage == "serving"}
    found = {
        "random weights": any(_weights(record) == "random" for record in shown),
        "synthetic data": any(
            c.get("serving.dataset", c.get("training.dataset")) in (FULL_ROWS, SHORT_ROWS) for c in configs
        ),
        "quality skipped": "skipped" in checks,
        "quality unknown": "unknown" in checks,
        "served on another machine": any(record.details.get("local") is False for record in shown),
    }
    return [condition for condition, holds in found.items() if holds]


def _weights(record: Record) -> str | None:
    section = record.config.get("training") or record.config.get("model") or {}
    return section.get("weights")


def _name(record: Record) -> str:
    load = "concurrency|requests|warmup|repeats" if closed_loop(record) else "rate|requests|warmup|repeats"
    return re.sub(rf"^serving | ({load})=\S+", "", record.name)
