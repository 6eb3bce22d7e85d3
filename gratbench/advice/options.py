"""Checks the options of `fit` and `advise`, as they are typed or as the API is given them."""

import re
from collections.abc import Collection, Sequence

from gratbench.config.rules import in_tokens
from gratbench.errors import BadInput

LARGEST_NUMBER = 10**9
_WITH_THOUSANDS_COMMAS = re.compile(r"\d{1,3}(,\d{3})+")  # such as 4,096, which is how we print counts
_PERCENTAGE_WITHOUT_SIGN = re.compile(r"[1-9]\d(\.\d+)?|100")


def count(option: str, value: object, most: int = LARGEST_NUMBER) -> int | None:
    if _WITH_THOUSANDS_COMMAS.fullmatch(str(value)):
        value = str(value).replace(",", "")
    checked = number(option, value, most, whole=True)
    return None if checked is None else int(checked)


def length(option: str, value: object, most: int = LARGEST_NUMBER) -> int | None:
    """Checks a length in tokens, in any form that the config accepts for one."""
    return count(option, in_tokens(value), most)


def number(option: str, value: object, most: int = LARGEST_NUMBER, whole: bool = False) -> float | None:
    """Returns the option as a number above 0 and at most `most`, or None if it was not given."""
    if value is None:
        return None
    text = str(value)
    try:
        if not 0 < float(text) <= most:
            raise _refused(option, f"must be above 0 and at most {most:,}, not {text}")
        return int(text) if whole else float(text)
    except ValueError:
        kind = "a whole number" if whole else "a number"
        raise _refused(option, f"must be {kind}, not {text!r}") from None


def share(option: str, value: object) -> float | None:
    """Checks a share, which is typed as 0.95 or as 95%."""
    text = str(value).strip()
    if _PERCENTAGE_WITHOUT_SIGN.fullmatch(text):
        raise _refused(option, f"must be at most 1, or a percentage such as {text}%, not {text}")
    if not text.endswith("%"):
        return number(option, value, most=1)
    percent = number(option, text.removesuffix("%"), most=100)
    return percent and round(percent / 100, 12)


def choice(option: str, value: object, known: Collection[str]) -> str | None:
    return None if value is None else _known_name(option, str(value), known)


def choices(option: str, values: str | Sequence[str] | None, known: Collection[str]) -> list[str]:
    """Returns each choice once. The choices may come as a list, or as one string with commas."""
    if isinstance(values, str):
        values = values.split(",")
    names = [_known_name(option, str(value).strip(), known) for value in values or []]
    return list(dict.fromkeys(names))


def _known_name(option: str, text: str, known: Collection[str]) -> str:
    name = text.lower()
    if name not in known:
        raise _refused(option, f"invalid choice: {name!r} (choose from {', '.join(map(repr, known))})")
    return name


def _refused(option: str, why: str) -> BadInput:
    return BadInput(f"argument {option}: {why}; see --help")
