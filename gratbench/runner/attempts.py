"""Clears a job's folder for another attempt. Each step is a rename, so a kill at any point loses nothing."""

import itertools
from pathlib import Path

from gratbench.record import Record

_SET_ASIDE = ("attempt-", "interrupted-", "result.json")


def clear_for_attempt(folder: Path) -> None:
    """The raw files go first: while result.json is there, it says whose they are."""
    folder.mkdir(exist_ok=True)
    result = folder / "result.json"
    if result.exists():
        place = folder / f"attempt-{Record.load(result).attempt}"
    else:
        places = (folder / f"interrupted-{number}" for number in itertools.count(1))
        place = next(one for one in places if not one.exists())
    for path in [path for path in folder.iterdir() if not path.name.startswith(_SET_ASIDE)]:
        place.mkdir(exist_ok=True)
        path.rename(place / path.name)
    if result.exists():
        result.rename(place.with_suffix(".json"))


def next_attempt(folder: Path) -> int:
    return 1 + len([*folder.glob("attempt-*.json"), *folder.glob("result.json")])
