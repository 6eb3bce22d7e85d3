"""Opens the MLflow store, and keeps its trouble from stopping a measurement."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from gratbench.errors import first_line
from gratbench.redact import redact

LOCAL_STORE = "sqlite:///mlflow.db"  # where a bare `mlflow ui` looks
_DRAFT = ".mlflow.db.partial"
_LOCK_PATIENCE_S = 60

Warn = Callable[[str], None]


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or LOCAL_STORE


def open_client() -> Any:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    import mlflow  # takes seconds

    logging.getLogger("mlflow").setLevel(logging.CRITICAL)
    with store_lock():
        if tracking_uri() == LOCAL_STORE and not Path("mlflow.db").exists():
            # A store that is killed while its tables are being made never opens again.
            for left in Path().glob(f"{_DRAFT}*"):
                left.unlink()
            mlflow.MlflowClient(f"sqlite:///{Path(_DRAFT).absolute()}").search_experiments()
            Path(_DRAFT).rename("mlflow.db")
        return mlflow.MlflowClient(tracking_uri())


def store_lock() -> Any:
    """Processes that create a SQLite store at the same time corrupt it for good."""
    return FileLock("mlflow.db.lock", _LOCK_PATIENCE_S) if tracking_uri() == LOCAL_STORE else nullcontext()


@contextmanager
def forgiven(warn: Warn) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a store can fail in any of its drivers' ways
        cause = re.sub(r"://[^/\s]*@", "://", redact(first_line(error)))[:200]
        warn(f"MLflow could not be written ({cause}); the Records are whole, and `gratbench sync` logs them")
