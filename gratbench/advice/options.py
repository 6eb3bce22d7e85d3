"""Checks the options of `fit` and `advise`, as they are typed or as the API is given them."""

import re
from collections.abc import Collection, Sequence

from gratbench.config.rules import in_tokens
from gratbench.errors import BadInput

LARGEST_NUMBER = 10**9


def count(option: str, value: object, most: int = LARGEST_NUMBER) -> int | None:
    if re.fullmatch(r"\d{1,3}(,\d{3})+", str(value)):  # as we print it
        value = str(value).replace(",", "")
    return None if value is None else int(number(option, value, most, whole=True) or 0)


def length(option: str, value: object, most: int = LARGEST_NUMBER) -> int | None:
    return count(option, in_tokens(value), most)


def number(option: str, value: object, most: int = LARGEST_NUMBER, whole: bool = False) -> float | None:
    if value is None:
        return None
    try:
        if not 0 < float(text := str(value)) <= most:
            raise _refused(option, f"must be above 0 and at most {most:,}, not {text}")
        return int(text) if whole else float(text)
    except ValueError:
        raise _refused(option, f"must be a {'whole ' * whole}number, not {text!r}") from None


def choice(option: str, value: object, known: Collection[str]) -> str | None:
    if value is not None and (value := str(value).lower()) not in known:
        raise _refused(option, f"invalid choice: {value!r} (choose from {', '.join(map(repr, known))})")
    return None if value is None else str(value)


def choices(option: str, values: str | Sequence[str] | None, known: Collection[str]) -> list[str]:
    listed = values.split(",") if isinstance(values, str) else values or []
    return list(dict.fromkeys(str(choice(option, str(value).strip(), known)) for value in listed))


def _refused(option: str, why: str) -> BadInput:
    return BadInput(f"argument {option}: {why}; see --help")
