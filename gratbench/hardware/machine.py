"""The software and hardware under a measurement."""

import contextlib
import hashlib
import json
import os
import platform
import re
import subprocess
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from typing import Any

import psutil

from gratbench import __version__
from gratbench.hardware.nvml import local_card
from gratbench.paths import PACKAGE

_PACKAGES = ("torch", "transformers", "trl", "peft", "bitsandbytes", "datasets", "tokenizers", "hydra-core")
_CARD_KEYS = ("card", "card_memory_bytes", "capability", "driver", "cuda", "power_limit_w")


@cache
def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def device_name(profile: str) -> str:
    if profile == "cpu":
        return cpu_name()
    return card.name if (card := local_card()) else "GPU"  # on a cluster's login node


def environment(on_card: bool) -> dict[str, Any]:
    """`unknown` gives the reason for each null."""
    card = local_card() if on_card else None
    facts: dict[str, Any] = dict.fromkeys(_CARD_KEYS)
    if card:
        figures = (
            card.name,
            card.memory_bytes,
            card.capability,
            card.driver,
            card.driver_cuda,
            card.power_limit_w,
        )
        facts = dict(zip(_CARD_KEYS, figures, strict=True))
    why = "NVML does not give it" if card else "no local GPU was used"
    unknown = {key: why for key, value in facts.items() if value is None}
    commit, dirty = _commit()
    if commit is None:
        unknown |= dict.fromkeys(("git_commit", "git_dirty"), "gratbench was not installed from git")
    return facts | {
        "cpu": cpu_name(),
        "cpu_cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        "packages": {"gratbench": __version__, **_versions()},
        "git_commit": commit,
        "git_dirty": dirty,
        "unknown": unknown,
    }


@cache
def code_digest() -> str:
    sources = sorted(PACKAGE.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@cache
def _versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


@cache
def _commit() -> tuple[str | None, bool | None]:
    """Of gratbench itself: its checkout's, or the one that pip installed it from."""
    try:
        if (PACKAGE.parent / ".git").exists():
            return _git("rev-parse", "HEAD"), bool(_git("status", "--porcelain", "--untracked-files=no"))
        return json.loads(distribution("gratbench").read_text("direct_url.json") or "")["vcs_info"][
            "commit_id"
        ], False
    except (OSError, subprocess.CalledProcessError, PackageNotFoundError, ValueError, KeyError):
        return None, None


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(PACKAGE.parent), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
