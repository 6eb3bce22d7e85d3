"""Why a child died, from its output and the kernel's count of OOM kills."""

import re
from pathlib import Path

from gratbench.errors import Fault

VMSTAT = Path("/proc/vmstat")
UPDATE_DRIVER = "update the driver (CUDA 13 needs 580 or newer)"
_SMALLER = "take a smaller model or precision"
MORE_HOST_MEMORY = f"free some, raise the limit of the container or job, or {_SMALLER}"

NO_KERNELS = Fault(
    "this build has no kernels for the card",
    "install one for its architecture (sm_120 needs CUDA 12.8 or newer)",
)
# The first pattern that matches a line counts, so an engine's own words come before torch's.
_FAULTS = {
    r"no kernel image|no device code compatible": NO_KERNELS,
    r"driver on your system is too old|driver version is insufficient": Fault(
        "the driver is too old for this build", f"{UPDATE_DRIVER} or install a build for an older CUDA"
    ),
    r"with an unsupported toolchain": Fault(
        "the driver cannot load this build's PTX, which is from a newer CUDA",
        "update the driver to that CUDA's (595 or newer for CUDA 13.2 and vLLM 0.35); "
        "vLLM's attention does without it under engine.args=[--attention-backend,TRITON_ATTN]",
    ),
    r"Failed to find C compiler|Python\.h: No such file|'Python\.h' file not found": Fault(
        "Triton needs a C compiler and Python's headers", "`apt install build-essential python3-dev`"
    ),
    r"contains custom code which must be executed|setting `trust_remote_code=True`": Fault(
        "the model brings its own Python code",
        "if you trust that code, add --trust-remote-code to engine.args",
    ),
    # Docker and Podman
    r"Cannot connect to the Docker daemon|failed to connect to the docker API": Fault(
        "Docker's daemon is not running", "start it, or set engine.container_runtime=podman"
    ),
    r"permission denied while trying to connect to the [Dd]ocker": Fault(
        "you may not use Docker's daemon", "join the group `docker`, or set engine.container_runtime=podman"
    ),
    r"could not select device driver|unresolvable CDI devices": Fault(
        "the container cannot get the card",
        "install the NVIDIA Container Toolkit; Podman also needs `nvidia-ctk cdi generate`",
    ),
    # vLLM
    r"is less than desired GPU memory utilization": Fault(
        "out of memory, as part of the card is taken",
        "stop its other users (see `nvidia-smi`), or lower engine.gpu_memory_utilization",
    ),
    r"No available memory for the cache blocks": Fault(
        "out of memory, as the weights leave no room for a cache",
        f"raise engine.gpu_memory_utilization, or {_SMALLER}",
    ),
    r"To serve at least one request": Fault(
        "out of memory, as the cache cannot hold one request of full length",
        "lower engine.max_model_len, raise engine.gpu_memory_utilization, or set kv_precision=fp8",
    ),
    r"out of memory occurred when warming up": Fault(
        "out of memory, as the cache leaves no room to work in", "lower engine.gpu_memory_utilization"
    ),
    # llama.cpp
    r"(unable|failed) to allocate \w+ buffer$|unable to allocate \w+ buffer": Fault(
        "out of memory for the weights", f"stop other users of the device, or {_SMALLER}"
    ),
    r"failed to allocate (buffer for \w+ cache|compute \w+ buffers)": Fault(
        "out of memory for the cache and its buffers",
        "lower engine.slots or engine.max_model_len, or set kv_precision=q8_0",
    ),
    # transformers
    r"Memory footprint \d+ is more than available memory": Fault(
        "out of memory for the cache", f"raise engine.gpu_memory_utilization, or {_SMALLER}"
    ),
    r"CUDA out of memory|CUDA error: out of memory|cudaMalloc failed: out of memory|_STATUS_ALLOC_FAILED"
    r"|modules are dispatched on the CPU or the disk": Fault(
        "out of memory on the card",
        f"stop its other users (see `nvidia-smi`), lower the length or concurrency, or {_SMALLER}",
    ),
    r"can't allocate memory|Cannot allocate memory|std::bad_alloc|\bMemoryError$": Fault(
        "out of memory on the host", MORE_HOST_MEMORY
    ),
}
_RECENT_LINES = 400  # room for vLLM's two tracebacks, but not for an error that was survived long ago
# An explanation is one line, so it quotes only so many characters of the child's words.
_QUOTED_BESIDE_A_CAUSE = 300
_QUOTED_ALONE = 400
# A program goes on after lines like these, so such lines do not explain its death.
_SURVIVED = re.compile(r"Warning: |\bWARNING\b|failed to initialize CUDA")
_ERROR_LINE = re.compile(
    r"\w*(?:Error|Exception): .+|\berror\b.*: .+|^.*\b(?:unrecognized|invalid) option\b.*", re.MULTILINE
)
# These error lines only point to an earlier error.
_NO_CAUSE = re.compile(r"See root cause above|exiting due to")


def oom_kills() -> int | None:
    """Counts the OOM kills since boot, including kills at a cgroup's limit.

    Some sandboxes have no such count.
    """
    try:
        match = re.search(r"^oom_kill (\d+)$", VMSTAT.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(match[1]) if match else None


def known_fault(text: str) -> Fault | None:
    return next((fault for words, fault in _FAULTS.items() if re.search(words, text)), None)


def explain(output: str, killed: bool, oom_kills_before: int | None) -> str | None:
    """Returns one line: a known cause with its remedy and the child's own words, if there is one.

    Otherwise, returns the child's last error.

    `killed` says that the child ended by SIGKILL. `oom_kills_before` is what `oom_kills` returned when the
    child started; if the count has risen, the kernel has killed some process for lack of memory.
    """
    killer_struck = _oom_killer_struck(oom_kills_before)
    if killed:
        return _why_killed(killer_struck)
    if cause := _known_cause(output):
        return cause
    error = _last_error(output)
    if not killer_struck:
        return error
    # vLLM outlives its EngineCore, and then exits by itself.
    doubt = "perhaps out of memory on the host, as the kernel's OOM killer ended a process meanwhile"
    guess = f"{doubt}; {MORE_HOST_MEMORY}"
    return f"{error}; {guess}" if error else guess


def _oom_killer_struck(kills_before: int | None) -> bool | None:
    """Returns None where the kernel gives no count."""
    kills_now = oom_kills()
    if kills_now is None or kills_before is None:
        return None
    return kills_now > kills_before


def _why_killed(killer_struck: bool | None) -> str:
    if killer_struck is None:
        return f"most likely out of memory on the host; {MORE_HOST_MEMORY}"
    if killer_struck:
        return f"out of memory on the host, so the kernel's OOM killer ended it; {MORE_HOST_MEMORY}"
    return "not by the kernel's OOM killer; look for a scheduler's limit, earlyoom or systemd-oomd"


def _known_cause(output: str) -> str | None:
    for line in reversed(output.splitlines()[-_RECENT_LINES:]):
        fault = known_fault(line)
        if fault and not _SURVIVED.search(line):
            error = _ERROR_LINE.search(line)
            quote = error[0] if error else line
            return f"{fault} ({quote.strip()[:_QUOTED_BESIDE_A_CAUSE]})"
    return None


def _last_error(output: str) -> str | None:
    errors: list[str] = [line for line in _ERROR_LINE.findall(output) if not _NO_CAUSE.search(line)]
    return errors[-1].strip()[:_QUOTED_ALONE] if errors else None
