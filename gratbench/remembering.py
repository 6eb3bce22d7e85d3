"""Remembers what was read from the user's files and programs, until the next call of the API.

A command reads each file once, so all its jobs see the same content. A notebook lives longer than a command,
and its user edits files between two calls.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar, cast

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_cache_clearers: list[Callable[[], None]] = []


def remembered(read: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Caches a function whose result also depends on something that the user can change, such as a file."""
    cached = cache(read)
    _cache_clearers.append(cached.cache_clear)
    return cast(Callable[_Arguments, _Result], cached)


def forget() -> None:
    for clear in _cache_clearers:
        clear()


def reading_afresh(call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes each call begin as a new command does, with nothing remembered."""

    @wraps(call)
    def afresh(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        forget()
        return call(*args, **kwargs)

    return afresh
