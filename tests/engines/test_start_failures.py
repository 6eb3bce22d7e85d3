"""Deaths at start are told apart. Real processes print what the engines print."""

import json
import sys

import pytest

from gratbench.errors import JobFailed
from gratbench.processes import causes
from gratbench.processes.child import run_to_end
from gratbench.processes.worker import call_worker

CORE = "(EngineCore_DP0 pid=7) ERROR 12-01 10:00:00 [core.py:708] "
WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"
CUDA_MALLOC = (
    "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 14438.56 MiB on device 0: "
    "cudaMalloc failed: out of memory\n"
)
DEATHS = {
    f"{CORE}ValueError: Free memory on device (9.5/31.36 GiB) on startup is less than desired GPU memory "
    f"utilization (0.9, 28.22 GiB).\n{WRAPPER}": ("out of memory", "stop its other users"),
    f"{CORE}ValueError: No available memory for the cache blocks.\n{WRAPPER}": (
        "out of memory",
        "raise engine.gpu_memory_utilization",
    ),
    f"{CORE}ValueError: To serve at least one request with the model's max seq len (40960)\n{WRAPPER}": (
        "out of memory",
        "lower engine.max_model_len",
    ),
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.16 GiB.": (
        "out of memory on the card",
        "Tried to allocate 1.16 GiB",
    ),
    "MemoryError: Memory footprint 900 is more than available memory 800": (
        "out of memory for the cache",
        "raise engine.gpu_memory_utilization",
    ),
    f"{CUDA_MALLOC}llama_model_load: error loading model: unable to allocate CUDA0 buffer": (
        "out of memory for the weights",
        "a smaller model",
    ),
    f"{CUDA_MALLOC}llama_init_from_model: failed to initialize the context: failed to allocate buffer for kv "
    "cache\nmain: exiting due to model loading error": ("out of memory for the cache", "lower engine.slots"),
    f"{CORE}torch.AcceleratorError: {NO_KERNEL}\n{WRAPPER}": ("this build has no kernels", "CUDA 12.8"),
    f"{CORE}RuntimeError: The NVIDIA driver on your system is too old (found version 12080).\n{WRAPPER}": (
        "the driver is too old",
        "580 or newer",
    ),
    "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old\n"
    "ggml_cuda_init: failed to initialize CUDA: CUDA driver version is insufficient\nKeyError: 'rope'": (
        "KeyError",
        "'rope'",
    ),
}


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_each_death_of_an_engine_has_its_cause_and_remedy(gratbench, tiny_architecture, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    for file in tiny_architecture.iterdir():
        (model / file.name).symlink_to(file)
    header = json.dumps({}).encode()
    (model / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    programs = [
        script(tmp_path / f"engine-{number}", f"cat >&2 <<'END'\n{words}\nEND\nexit 1")
        for number, words in enumerate(DEATHS)
    ]
    sweep = ["-m", "stages=[serving]", "engine=vllm", f"engine.executable={','.join(programs)}"]
    run = gratbench(*sweep, f"model.id={model}")
    assert run.code == 1
    for record, (cause, more) in zip(run.records, DEATHS.values(), strict=True):
        assert record["reason"].startswith(f"vllm died while starting (exit status 1): {cause}")
        assert more in record["reason"]
        assert "\n" not in record["reason"]


def test_a_worker_is_read_in_the_same_way(tmp_path):
    python = script(tmp_path / "python", f"echo 'RuntimeError: {NO_KERNEL}'; exit 1")
    with pytest.raises(JobFailed, match=r"the vram worker ended early .* no kernels .* CUDA 12\.8 or newer"):
        call_worker("vram", {}, tmp_path / "log", python=python)


def test_a_real_allocation_that_fails(tmp_path):
    with pytest.raises(JobFailed, match="out of memory on the host; free some"):
        run_to_end("it", [sys.executable, "-c", "bytearray(2**60)"], tmp_path / "log")


def test_a_flag_that_a_program_does_not_know_is_named_despite_its_usage_text(tmp_path):
    refusal = "server: unrecognized option --bogus"
    program = script(tmp_path / "engine", f"echo '{refusal}'; echo 'usage: server [options]'; exit 2")
    with pytest.raises(JobFailed, match=f"{refusal}$"):
        run_to_end("it", [program], tmp_path / "log")


@pytest.mark.parametrize(
    ("count", "death", "cause"),
    [
        ("oom_kill 4", "kill -9 $$", r"\(Killed\): out of memory on the host, so the kernel's OOM killer"),
        ("oom_kill 3", "kill -9 $$", r"\(Killed\): not by the kernel's OOM killer"),
        ("", "kill -9 $$", r"\(Killed\): most likely out of memory on the host"),
        ("oom_kill 4", f"echo '{WRAPPER}'; exit 1", "the kernel's OOM killer ended a process meanwhile"),
    ],
)
def test_the_oom_killer_is_known_by_its_count(tmp_path, monkeypatch, count, death, cause):
    monkeypatch.setattr(causes, "VMSTAT", tmp_path / "vmstat")
    causes.VMSTAT.write_text("oom_kill 3\n")
    program = script(tmp_path / "engine", f"echo {count} > {causes.VMSTAT}; {death}")
    with pytest.raises(JobFailed, match=cause):
        run_to_end("it", [program], tmp_path / "log")
