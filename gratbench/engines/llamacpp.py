"""llama.cpp's llama-server."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from gratbench.config.precisions import GGUF_TYPES, OTHER_GGUF
from gratbench.engines.base import Server
from gratbench.engines.launched import LaunchedEngine
from gratbench.errors import BadInput, Fault, Finding, JobFailed
from gratbench.files import scratch_folder
from gratbench.hardware.nvml import local_card
from gratbench.load.dialect import LLAMACPP
from gratbench.load.target import Target
from gratbench.metrics import GIB
from gratbench.models.gguf import make_gguf
from gratbench.models.gguf_file import find_gguf, holds_gguf, read_gguf
from gratbench.models.source import is_local, short_name
from gratbench.processes.causes import known_fault
from gratbench.processes.child import Child
from gratbench.processes.worker import device_env
from gratbench.sizing.fit import Scenario

_CACHE_TYPES = {"auto": "f16", "fp16": "f16", "bf16": "bf16", "q8_0": "q8_0", "q4_0": "q4_0"}
_HTTP_THREADS = 320  # each open connection holds one, and the default is about the number of slots
_LAYER_FLAGS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_PRESET_FLAG = re.compile(r"--(fim|gpt-oss|vision|embd|tts)-.*-(default|spec)")  # each loads its own model


class LlamaCpp(LaunchedEngine):
    name = "llamacpp"
    has_slots = reads_gguf = True
    cpu_arithmetic = "fp32"  # it widens its weights, where torch emulates 16 bits slowly
    program = "llama-server"
    how_to_install = "install llama.cpp (conda-forge has it)"
    precisions = (*GGUF_TYPES, OTHER_GGUF)
    kv_precisions = tuple(_CACHE_TYPES)
    keyed_flags: ClassVar = {
        **dict.fromkeys(("-m", "--model", "-mu", "--model-url", "-dr", "--docker-repo"), "model.id"),
        **dict.fromkeys(("-hf", "-hfr", "--hf-repo", "-hff", "--hf-file", "-a", "--alias"), "model.id"),
        **dict.fromkeys(("--models-dir", "--models-preset", "--override-kv"), "model.id"),
        **dict.fromkeys(("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"), "kv_precision"),
        **dict.fromkeys(("-np", "--parallel", "--n-parallel"), "engine.slots"),
        **dict.fromkeys(("-c", "--ctx-size"), "engine.max_model_len"),
        "--rpc": "profile",
    }
    several_card_flags = (
        *("--tensor-split", "--split-mode", "--device", "--main-gpu"),
        *("-ts", "-sm", "-dev", "-mg"),
    )
    offload_flags = (
        *("-ot", "--override-tensor", "-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe"),
        *("-nkvo", "--no-kv-offload", *_LAYER_FLAGS),
    )
    variable_prefixes = ("LLAMA_", "GGML_")
    env: ClassVar = {"LLAMA_API_KEY": ""}

    @property
    def workload(self) -> Scenario:
        return Scenario(self.variant.engine.max_model_len, self.variant.engine.slots, 1.0)

    @property
    def planned_weights(self) -> str:
        if is_local(self.source.id) and Path(self.source.id).is_file():
            return self.source.id
        return f"<{GGUF_TYPES.get(self.variant.precision)} GGUF of {super().planned_weights.strip('<>')}>"

    def options(self) -> Iterator[tuple[str, str, str]]:
        """Each flag is also a variable. Our own host and port win over those that its images set."""
        yield from super().options()
        for name, value in os.environ.items():
            if name.startswith("LLAMA_ARG_") and name not in ("LLAMA_ARG_HOST", "LLAMA_ARG_PORT"):
                flag = "-" + name.removeprefix("LLAMA_ARG").lower().replace("_", "-")
                if flag == "--kv-offload" and value in ("0", "off", "false", "disabled"):
                    flag = "--no-kv-offload"
                yield f"the variable {name}", flag, value

    def key_for(self, flag: str, value: str) -> str | None:
        on_card = self.variant.profile == "gpu"
        if flag in ("-dev", "--device") and (value == "none") == on_card:
            return "profile"
        if flag in _LAYER_FLAGS and on_card and not value.strip("+-0 "):
            return "profile"
        return "model.id" if _PRESET_FLAG.fullmatch(flag) else super().key_for(flag, value)

    def check(self) -> None:
        self.check_converter()
        super().check()

    def check_converter(self) -> None:
        if (converter := self.variant.engine.converter) and not Path(converter).is_file():
            raise BadInput(f"engine.converter={converter}: no such file")

    def stored_precision(self) -> str | None:
        if is_local(self.source.id) and holds_gguf(self.source.id):
            return read_gguf(find_gguf(self.source, self.variant.precision)).precision
        return super().stored_precision()

    def weights(self, log: Path) -> Path:
        assert self.executable
        if self.variant.profile == "gpu":
            self._require_gpu_build(self.executable, log)
        return self.gguf(log)

    def gguf(self, log: Path) -> Path:
        variant, server = self.variant, self.executable or Path(self.program)
        if holds_gguf(self.source.id):
            path = find_gguf(self.source, variant.precision)
        else:
            path = make_gguf(
                self.source, variant.precision, variant.profile, server, variant.engine.converter, log
            )
        if (stored := read_gguf(path).precision) != variant.precision:
            raise JobFailed(f"precision={variant.precision}, but {path.name} is {stored}")
        return path

    def arguments(self, weights: Path) -> list[str]:
        engine, cache_type = self.variant.engine, _CACHE_TYPES[self.variant.kv_precision]
        command = [self.program_path, "--model", str(weights), "--alias", short_name(self.variant.model.id)]
        # The context is divided among the slots.
        command += ["--parallel", str(engine.slots), "--ctx-size", str(engine.slots * engine.max_model_len)]
        command += ["--cache-type-k", cache_type, "--cache-type-v", cache_type]
        # Left alone, it moves layers that do not fit to the CPU, and keeps old prompts in host memory.
        ours = {
            _LAYER_FLAGS: ["--gpu-layers", "999"] if self.variant.profile == "gpu" else [],
            ("-dev", "--device"): [] if self.variant.profile == "gpu" else ["--device", "none"],
            ("-cram", "--cache-ram"): ["--cache-ram", "0"],
            (): ["--metrics"],
            ("--threads-http",): ["--threads-http", str(_HTTP_THREADS)],
        }
        theirs = {flag for _, flag, _ in self.options()}  # a flag of ours would win over their variable
        return command + [word for flags, words in ours.items() if theirs.isdisjoint(flags) for word in words]

    def describe(self, target: Target, weights: Path, log_text: str) -> Server:
        gguf, properties = read_gguf(weights), target.json("/props")
        switched = any(flag == "--cache-prompt" for _, flag, _ in self.options())
        return Server(
            target,
            short_name(self.variant.model.id),
            replace(LLAMACPP, cache_switch=None) if switched else LLAMACPP,  # a request's field beats a flag
            properties.get("build_info"),
            context=properties.get("default_generation_settings", {}).get("n_ctx"),
            readings={
                "weights_gib": gguf.tensor_bytes / GIB,
                "bits_per_weight": 8 * gguf.tensor_bytes / gguf.parameters,
            },
            details={"bytes_read_if_dense": gguf.tensor_bytes - gguf.lookup_bytes},
            environment={"kv_cache_precision": self.variant.kv_precision.replace("auto", "fp16")},
        )

    @staticmethod
    def recognise(server: Server) -> None:
        """Adds what a llama-server that is not ours says of itself."""
        properties = server.target.json("/props")
        server.dialect, server.version = LLAMACPP, properties.get("build_info")
        match properties:
            case {"default_generation_settings": {"n_ctx": int(context)}} if context:
                server.context = context

    def diagnose(self, timeout_s: float) -> Iterator[Finding]:
        assert self.executable
        yield _started(self.executable, timeout_s)

    @staticmethod
    def _require_gpu_build(server: Path, log: Path) -> None:
        """A CPU build takes --gpu-layers with only a warning."""
        with Child([str(server), "--list-devices"], log, device_env("gpu")) as child:
            if child.wait(60) == 0 and (fault := gpu_fault(server, child.output())):
                raise JobFailed(str(fault))


def gpu_fault(server: Path, listing: str) -> Fault | None:
    """From the output of --list-devices."""
    if "MiB" in listing.rpartition("Available devices")[2]:
        return None
    cpu_build = Fault(f"{server} sees no GPU", "set engine.executable to a CUDA build, or profile=cpu")
    return known_fault(listing) or cpu_build


def _started(server: Path, timeout_s: float) -> Finding:
    """Whether it starts, and sees the card."""
    with (
        scratch_folder() as scratch,
        Child([str(server), "--list-devices"], scratch / "log", device_env("gpu")) as child,
    ):
        if (status := child.wait(timeout_s)) != 0:
            what = f"did not end within {timeout_s:g} s" if status is None else "failed"
            failure = child.failure(f"`{server} --list-devices` {what}")
            return Finding("llamacpp", "fail", str(failure), "reinstall or rebuild llama.cpp")
        if local_card() is None:
            return Finding("llamacpp", "ok", f"{server} starts")
        if fault := gpu_fault(server, child.output()):
            return Finding.of("llamacpp", "warn", fault)
    return Finding("llamacpp", "ok", f"{server} sees the card")
