"""Finds `training.dataset`, reads it once for a whole sweep, and hands it to the worker."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from gratbench.activity import doing
from gratbench.config.training import FULL_ROWS, SHORT_ROWS, TrainingConfig
from gratbench.errors import BadInput
from gratbench.files import scratch_folder
from gratbench.models.source import is_local
from gratbench.paths import user_path
from gratbench.processes.worker import call_worker
from gratbench.remembering import remembered
from gratbench.tables import LARGEST_BYTES, SUFFIXES, TableRow, check_table, read_rows
from gratbench.training.examples import FORMS, PREFERENCE, Examples, examples_of

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Data:
    examples: Examples
    # A hash of the examples' content, which does not depend on the file's name.
    digest: str


def canonical_dataset(name: str) -> str:
    """Returns a file's absolute path, and any other name as it was given."""
    if name in (FULL_ROWS, SHORT_ROWS) or not name or "://" in name:
        return name
    path = user_path(name)
    is_file = path.suffix.lower() in SUFFIXES or name.startswith((".", "~")) or path.exists()
    return str(path.resolve()) if is_file else name


def check_dataset(training: TrainingConfig) -> None:
    name = training.dataset
    if is_local(name):
        try:
            check_table(Path(name))
        except BadInput as problem:
            raise BadInput(f"training.dataset={problem}") from None
    elif not training.synthetic and not _HUB_NAME.fullmatch(name):
        raise BadInput(
            f"training.dataset={name}: must be {FULL_ROWS}, {SHORT_ROWS}, a file or a hub name (owner/name)"
        )
    if (is_local(name) or training.synthetic) and (training.subset or training.split != "train"):
        raise BadInput("training.subset and training.split apply only to a dataset on the hub")


def read_dataset(training: TrainingConfig) -> Data:
    return _read(training.dataset, training.subset, training.split)


def completion_only(training: TrainingConfig, examples: Examples) -> bool:
    """Says whether only completions carry loss.

    By default, as in TRL, that is so only if the dataset has a separate column for the completions.
    """
    if training.loss_on == "auto":
        return examples.form in ("prompt and completion", PREFERENCE)
    return training.loss_on == "completion"


def write_examples(path: Path, examples: Examples) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(vars(example), default=str) + "\n" for example in examples.items)


@remembered
def _read(name: str, subset: str | None, split: str) -> Data:
    with doing(f"reading {name}"):
        rows = read_rows(Path(name), list(FORMS.values())) if is_local(name) else _fetch(name, subset, split)
        examples = examples_of(name, rows)
    hashed = hashlib.sha256(examples.form.encode())
    for example in examples.items:
        parts = [example.prompt, example.completion, *(example.tools or []), *example.options.items()]
        hashed.update(json.dumps(parts, default=str, sort_keys=True).encode())
    return Data(examples, hashed.hexdigest()[:16])


def _fetch(name: str, subset: str | None, split: str) -> list[TableRow]:
    with scratch_folder() as scratch:
        file = scratch / "dataset.parquet"
        request = {"name": name, "subset": subset, "split": split, "file": str(file)}
        reply = call_worker("training.hub", request | {"most_bytes": LARGEST_BYTES}, scratch / "log")
        if "refusal" in reply:
            raise BadInput(f"training.dataset={name}: {reply['refusal']}")
        try:
            return read_rows(file, list(FORMS.values()))
        except BadInput as problem:
            raise BadInput(str(problem).replace(str(file), f"training.dataset={name}")) from None
