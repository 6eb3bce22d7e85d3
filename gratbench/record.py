"""The Record: what one execution of one stage measured. Everything else is a view of these."""

import hashlib
import json
import math
import os
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

SCHEMA = 1
Status = Literal["ok", "invalid", "failed"]


@dataclass(frozen=True)
class Metric:
    value: float | int | None
    unit: str
    repeats: list[float | int | None]
    reason: str | None = None  # why the value is null

    @property
    def spread(self) -> float | None:
        """The standard deviation over repeats."""
        known = [value for value in self.repeats if value is not None]
        return statistics.stdev(known) if len(known) > 1 else None


@dataclass(frozen=True)
class Verdict:
    gate: str
    verdict: Literal["pass", "fail", "skipped"]
    detail: str


@dataclass(frozen=True, kw_only=True)
class Record:
    schema: int = SCHEMA
    stage: str
    status: Status
    reason: str | None = None
    name: str
    sweep: str
    variant: str
    fingerprint: str
    attempt: int = 1
    started: float  # Unix time
    duration_s: float
    config: dict[str, Any]
    environment: dict[str, Any]
    metrics: dict[str, Metric] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    log_tail: str | None = None

    @property
    def passed(self) -> bool:
        return self.status == "ok" and all(verdict.verdict != "fail" for verdict in self.verdicts)

    def value(self, metric: str) -> float | None:
        return self.metrics[metric].value if metric in self.metrics else None

    def save(self, folder: Path) -> None:
        write_json(folder / "result.json", asdict(self))

    @staticmethod
    def load(path: Path) -> "Record":
        return msgspec.json.decode(path.read_bytes(), type=Record)


def strict(value: Any) -> Any:
    """As strict JSON can hold it: infinity is the string "inf", and NaN is null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def write_json(path: Path, value: Any) -> None:
    """Atomically, so that a reader or a crash never finds half a file."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("w", encoding="utf-8") as file:
            json.dump(strict(value), file, indent=1, allow_nan=False)
            file.write("\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(strict(value), sort_keys=True).encode()).hexdigest()[:16]


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
