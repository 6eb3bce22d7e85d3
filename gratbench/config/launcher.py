"""The `launcher` keys: where a sweep's jobs run."""

import re
from dataclasses import dataclass, field

from gratbench.config.rules import one_of, rule, within

_FLAG = re.compile(r"--[a-z][a-z-]*(=[^\n\r]*)?")


@dataclass
class LauncherConfig:
    name: str = one_of("direct", "slurm", "local")
    partition: str | None = rule(None, str.isprintable, "one line of text")
    timeout_min: int = within(240, 5, 525_600)
    cpus: int = within(8, 1, 4096)
    memory_gib: int | None = within(64, 1, 1_000_000)
    parallel: int = within(16, 1, 10_000)
    args: list[str] = field(
        default_factory=list,
        metadata={
            "holds": lambda flags: all(_FLAG.fullmatch(str(flag)) for flag in flags),
            "expected": "a list of sbatch's long flags, such as ['--qos=high','--exclusive']",
        },
    )
