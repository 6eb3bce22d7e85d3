"""Runs a command in a Docker or Podman container, which ends with gratbench as any other child does."""

import csv
import io
import json
import secrets
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from gratbench.errors import JobFailed
from gratbench.processes.child import Child, run_to_end
from gratbench.remembering import remembered

RUNTIMES = ("docker", "podman")
_ANSWER_TIMEOUT_S = 60  # a daemon that is busy with a large image can take many seconds


@dataclass(frozen=True)
class Image:
    id: str
    digest: str | None  # the name under which a registry has these exact layers; a local build has none
    has_entrypoint: bool


@dataclass(frozen=True)
class Run:
    """What a container runs, and what it gets of the host."""

    image: str
    entrypoint: str | None  # None keeps the image's own
    arguments: Sequence[str]
    mounts: Mapping[Path, Path]  # the host's file or folder, by its path in the container
    variables: Mapping[str, str | None]  # None passes the host's value on without showing it
    cards: Sequence[str]  # their indexes or UUIDs
    users_flags: Sequence[str]


@dataclass(frozen=True)
class Runtime:
    """Docker's or Podman's program. The two take the same flags, except for cards."""

    program: str

    @property
    def is_installed(self) -> bool:
        return shutil.which(self.program) is not None

    @property
    def is_podman(self) -> bool:
        return self.program == "podman" or (self.is_installed and _stands_for_podman(self.program))

    def has_image(self, name: str) -> bool:
        return self.ask("image", "inspect", "--", name).returncode == 0

    def image(self, name: str, log: Path) -> Image:
        """Describes an image, and first pulls it if this machine lacks it."""
        if not self.has_image(name):
            run_to_end(f"{self.program} pull {name}", [self.program, "pull", name], log)
        facts = self.inspected("image", name)
        if not facts:
            raise JobFailed(f"`{self.program} image inspect {name}` does not describe the image")
        return Image(
            id=facts["Id"].removeprefix("sha256:"),  # only Docker writes the hash's name
            digest=min(facts.get("RepoDigests") or [], default=None),
            has_entrypoint=bool(facts["Config"].get("Entrypoint")),
        )

    def inspected(self, kind: str, name: str) -> Any:
        """Returns the JSON that describes an image or a container, or None if there is none."""
        with suppress(ValueError, LookupError):
            return json.loads(self.ask(kind, "inspect", name).stdout)[0]
        return None

    def ask(self, *words: str) -> subprocess.CompletedProcess[str]:
        command = [self.program, *words]
        try:
            return subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_ANSWER_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            raise JobFailed(f"`{' '.join(command)}` did not answer within {_ANSWER_TIMEOUT_S} s") from None

    def command(self, run: Run, name: str | None = None) -> list[str]:
        command = [self.program, "run", "--rm"]
        if name:
            command += ["--name", name]
        # A published port would put a proxy between the client and the engine, and into every latency.
        command += ["--network", "host"]
        command += ["--ipc", "host"]  # vLLM's processes need more shared memory than a container's 64 MiB
        command += ["--security-opt", "label=disable"]  # SELinux would deny the mounts and the cards
        command += ["--no-healthcheck"]  # an image's own check would call another port of the host
        command += ["--log-driver", "none"]  # the runtime's log would keep the private text that ours blanks
        command += ["--stop-timeout", "0"]  # the keeper has already waited for an orderly end
        command += self._card_flags(run.cards)
        for target, source in run.mounts.items():
            command += [
                "--mount",
                _csv_line(["type=bind", f"source={source}", f"target={target}", "readonly"]),
            ]
        for variable, value in run.variables.items():
            command += ["--env", variable if value is None else f"{variable}={value}"]
        if run.entrypoint:
            command += ["--entrypoint", run.entrypoint]
        return [*command, *run.users_flags, run.image, *run.arguments]

    def _card_flags(self, cards: Sequence[str]) -> list[str]:
        if not cards:
            return []
        if self.is_podman:
            return [word for card in cards for word in ("--device", f"nvidia.com/gpu={card}")]
        return ["--gpus", _csv_line([f"device={','.join(cards)}"])]


@remembered
def find_runtime(wanted: str | None, image: str) -> Runtime:
    """Returns the wanted runtime, or else the one to choose for this image. It may not be installed."""
    if wanted:
        return Runtime(wanted)
    docker = Runtime("docker")
    podman = Runtime("podman")
    if podman.is_installed and (not docker.is_installed or podman.has_image(image)):
        return podman
    return docker


@remembered
def _stands_for_podman(program: str) -> bool:
    """Says whether `docker` is the script from the package podman-docker, which may ignore --gpus."""
    return Runtime(program).ask("--version").stdout.startswith("podman")


def _csv_line(fields: list[str]) -> str:
    """Returns a flag's value. Both runtimes read it as CSV, so a field with a comma has to be quoted."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()


class ContainerChild(Child):
    """A container. Docker's daemon is its parent, so the keeper removes it by its name."""

    def __init__(self, runtime: Runtime, run: Run, log: Path) -> None:
        self._runtime = runtime
        self._name = f"gratbench-{secrets.token_hex(6)}"
        removal = [runtime.program, "rm", "--force", self._name]
        super().__init__(runtime.command(run, self._name), log, cleanup=removal)

    def ancestor(self) -> int | None:
        """Returns the keeper under Podman, and the container's own monitor process under Docker."""
        match self._runtime.inspected("container", self._name):
            case {"Id": str(container_id), "State": {"Pid": int(first_pid)}} if first_pid:
                with suppress(psutil.Error):
                    parents = psutil.Process(first_pid).parents()
                    if self.pid in [parent.pid for parent in parents]:
                        return self.pid
                    # A daemon in a virtual machine gives a pid that means another process here.
                    if parents and container_id in parents[0].cmdline():
                        return parents[0].pid
        return None
