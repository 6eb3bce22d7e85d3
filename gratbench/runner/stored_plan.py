"""plan.json: every job's resolved config, so that editing an experiment cannot change a sweep that began."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from gratbench.config import Config
from gratbench.errors import BadInput, first_line
from gratbench.record import SCHEMA, write_json

PLAN_FILE = "plan.json"


@dataclass(frozen=True)
class StoredPlan:
    working_folder: str  # relative paths and mlflow.db are found from there
    configs: list[Config]
    schema: int = SCHEMA


def store_plan(folder: Path, configs: list[Config]) -> None:
    write_json(folder / PLAN_FILE, asdict(StoredPlan(str(Path.cwd()), configs)))


def stored_plan(folder: Path) -> StoredPlan:
    path = folder / PLAN_FILE
    try:
        plan = msgspec.convert(json.loads(path.read_bytes()), StoredPlan, strict=False)  # "inf" is a number
        if plan.schema != SCHEMA or not plan.configs:
            raise ValueError("not a plan that this release reads")
    except FileNotFoundError:
        raise BadInput(f"{folder} has no {PLAN_FILE}, so it cannot be resumed: start a new sweep") from None
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise BadInput(f"{path}: {first_line(error)}") from None
    return plan
