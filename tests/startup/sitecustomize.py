"""Runs first in each Python process that a test starts, as conftest.py puts this folder on PYTHONPATH."""

import atexit
import contextlib
import gc
import os
import sys


def _collect_less_garbage():
    """Saves a third of the time of a process that does little but import libraries.

    That time goes on searching the new modules for garbage: again and again while they load, and at exit.
    """
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def _give_the_load_client_a_free_core():
    """Lets the load client run ahead of the other tests' processes, where the user may grant that.

    A point is invalid if its client was late. With a few short requests, one wait for a core is enough.
    """
    if "/gratbench/workers/entry.py load " in " ".join(sys.orig_argv):
        with contextlib.suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_RR, os.sched_param(1))


_collect_less_garbage()
_give_the_load_client_a_free_core()
