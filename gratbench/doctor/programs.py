"""Finds the programs that a run would start."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

from gratbench.config import EngineConfig, ModelConfig, Variant
from gratbench.doctor.finding import Finding, Status
from gratbench.engines.launched import LaunchedEngine
from gratbench.paths import sibling_program


def engine_program(
    kind: type[LaunchedEngine], name: str, given: str | None, if_absent: Status
) -> Path | Finding:
    engine = kind(Variant("gpu", ModelConfig(), "bf16", "auto", EngineConfig(name=name, executable=given)))
    if engine.executable:
        return engine.executable
    if given:
        return Finding(name, "fail", f"{given}: no such program", f"check the path after --{name}")
    detail = f"{kind.program} was not found, so engine={name} cannot run"
    return Finding(name, if_absent, detail, kind.how_to_install)


def interpreter_of(program: Path) -> str | None:
    """The one in its first line. For a long path pip writes a shell script, with the Python beside it."""
    with program.open("rb") as script:
        named = re.match(rb"#!\s*(/\S*/python[\d.]*)\s", script.readline(4096))
    beside = program.resolve().with_name("python")
    return os.fsdecode(named[1]) if named else str(beside) if beside.exists() else None


def unsloth_python() -> str | None:
    beside = sibling_program("unsloth", "python")
    if beside.exists() or beside.is_symlink():  # a link to nothing is a broken environment, not a missing one
        return str(beside)
    return sys.executable if find_spec("unsloth") else None
