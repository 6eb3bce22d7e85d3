"""The software and hardware under a measurement."""

import contextlib
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from typing import Any

import psutil

from gratbench import __version__
from gratbench.errors import Fault
from gratbench.hardware.nvml import Cards, first_of
from gratbench.paths import PACKAGE
from gratbench.remembering import remembered

_PACKAGES = ("torch", "transformers", "trl", "peft", "bitsandbytes", "datasets", "tokenizers", "hydra-core")
CARD_KEYS = ("card", "card_memory_bytes", "capability", "driver", "cuda", "power_limit_w")
_AS_CARD = {"card": "name", "card_memory_bytes": "memory_bytes", "cuda": "driver_cuda"}  # LocalCard's names
HOST = "host"  # the key of a Record's details that holds `host_id`
_MACHINE_ID = Path("/etc/machine-id")
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
WSL = Fault(
    "this is WSL2, where NVML lists no processes, vLLM pins no memory and the clock can drift",
    "compare only with other runs under WSL2, or measure on Linux itself",
)
# Another Python runs this script to print the fields of `Interpreter`. It finds packages without importing
# them, so it takes milliseconds. It first drops the working folder from the import path, and it looks for
# Python's C headers where Triton does.
_DESCRIBE_INTERPRETER = """
import sys
sys.path[:] = filter(None, sys.path)
import json, sysconfig
from importlib.metadata import distributions
from importlib.util import find_spec
scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
headers = sysconfig.get_path("include", scheme)
packages = {}
for name in ("vllm", "flashinfer", "flashinfer_cubin", "unsloth", "trl"):
    if find_spec(name):
        packages[name] = next((package.version for package in distributions(name=name)), "")
print(json.dumps([sys.version_info.minor, headers, packages]))
"""
_PROBE_TIMEOUT_S = 60


@dataclass(frozen=True)
class Interpreter:
    minor: int  # of Python 3
    headers: str  # the folder that should hold Python.h
    packages: dict[str, str]  # the version of each engine or trainer package that it has


@remembered
def interpreter(python: str) -> Interpreter | None:
    """Describes an interpreter, or returns None if the program is not a working Python."""
    try:
        answer = subprocess.check_output(
            [python, "-c", _DESCRIBE_INTERPRETER],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_PROBE_TIMEOUT_S,
        )
        minor, headers, packages = json.loads(answer.splitlines()[-1])
        return Interpreter(minor, headers, packages)
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError):
        return None


def compiler_fault(python: Interpreter | None, path: str | None = None) -> Fault | None:
    """Returns why Triton cannot build its small C launcher at first use, or None if Triton can."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    locations = [shutil.which(name, path=path) for name in names]
    compiler = next((location for location in locations if location), None)
    if compiler is None:
        cause = f"Triton needs a C compiler, and {' or '.join(names)} was not found"
        return Fault(cause, "install one (`apt install build-essential`), or set CC to one")
    if python is None:
        return None
    command = [compiler, "-E", "-xc", f"-I{python.headers}", "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        cause = f"Triton needs Python.h, which {compiler} cannot include from {python.headers}"
        return Fault(cause, f"install the headers (`apt install python3.{python.minor}-dev build-essential`)")
    return None


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def free_memory_bytes() -> int:
    """Returns the host's free memory, within the limit of every cgroup above this process."""
    free = [psutil.virtual_memory().available]
    listed = OWN_CGROUPS.read_text() if OWN_CGROUPS.exists() else ""
    # Version 1 of cgroups has a line for its memory controller. Version 2 has one line, with no controller's
    # name.
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)", listed, re.MULTILINE):
        for level in (Path(group), *Path(group).parents):
            folder = CGROUPS / controller / level
            with contextlib.suppress(OSError, ValueError):  # without a limit, there is "max" or no file
                free.append(_free_in_cgroup(folder, is_version_1=controller == "memory"))
    return int(min(free))


def _free_in_cgroup(folder: Path, is_version_1: bool) -> int:
    """Returns the cgroup's limit less the memory that its processes hold.

    The page cache gives way when memory is needed, so it counts as free.
    """
    limit_file = "memory.limit_in_bytes" if is_version_1 else "memory.max"
    held_lines = r"^total_(?:rss|shmem) (\d+)" if is_version_1 else r"^(?:anon|shmem) (\d+)"
    limit = int((folder / limit_file).read_text())
    held = re.findall(held_lines, (folder / "memory.stat").read_text(), re.MULTILINE)
    return max(0, limit - sum(map(int, held)))


@cache
def cpu_name() -> str:
    match = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else platform.machine()


@cache
def host_id() -> str | None:
    """Returns a short digest that tells this machine from others with the same hardware, if it has an id."""
    machine_id = _MACHINE_ID.read_bytes().strip() if _MACHINE_ID.is_file() else b""
    # The id itself is meant to stay private, so only a hash with our own name in it is kept.
    return hashlib.sha256(b"gratbench " + machine_id).hexdigest()[:8] if machine_id else None


def device_name(profile: str, cards: Cards) -> str:
    if profile == "cpu":
        return cpu_name()
    return cards[0].name if cards else "GPU"  # on a cluster's login node


def environment(cards: Cards) -> dict[str, Any]:
    """Describes this machine and the first of the cards. `unknown` gives the reason for each null."""
    card = first_of(cards)
    facts: dict[str, Any] = dict.fromkeys(CARD_KEYS)
    if card:
        facts = {key: getattr(card, _AS_CARD.get(key, key)) for key in CARD_KEYS}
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
        "wsl": is_wsl(),
        "python": platform.python_version(),
        "packages": {"gratbench": __version__, **_versions()},
        "git_commit": commit,
        "git_dirty": dirty,
        "unknown": unknown,
    }


@cache
def code_digest() -> str:
    """Returns a short hash of gratbench's Python files, which changes whenever its code does."""
    sources = sorted(PACKAGE.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@cache
def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


@cache
def _commit() -> tuple[str | None, bool | None]:
    """Returns gratbench's own commit, from its checkout or from pip, and whether files have changed since."""
    try:
        if (PACKAGE.parent / ".git").exists():
            commit = _git("rev-parse", "HEAD")
            changes = _git("status", "--porcelain", "--untracked-files=no")
            return commit, bool(changes)
        origin = json.loads(distribution("gratbench").read_text("direct_url.json") or "")
        return origin["vcs_info"]["commit_id"], False
    except (OSError, subprocess.CalledProcessError, PackageNotFoundError, ValueError, KeyError):
        return None, None


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(PACKAGE.parent), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
