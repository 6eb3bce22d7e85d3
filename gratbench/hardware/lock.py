"""One user of a card at a time, among the gratbench processes of a machine."""

import errno
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gratbench.hardware.nvml import LocalCard

_RETRY_S = 0.5


@contextmanager
def card_if_free(card: LocalCard) -> Iterator[bool]:
    """Gives whether the card is now ours.

    The lock is a name in Linux's abstract socket namespace. Unlike a file it belongs to no user,
    and nothing is left of it when its process is killed.
    """
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(f"\0gratbench-{card.uuid}")
            ours = True
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            ours = False
        yield ours


@contextmanager
def card_in_turn(card: LocalCard, say: Callable[[str], None]) -> Iterator[None]:
    said = False
    while True:
        with card_if_free(card) as ours:
            if ours:
                yield
                return
        if not said:
            say(f"Waiting: another gratbench is measuring on {card.name} (Ctrl-C gives up)")
            said = True
        time.sleep(_RETRY_S)
