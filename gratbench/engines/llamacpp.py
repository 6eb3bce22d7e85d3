"""llama.cpp's llama-server."""

from pathlib import Path
from typing import ClassVar

from gratbench.engines.launched import LaunchedEngine
from gratbench.engines.server import Server
from gratbench.errors import BadInput, Fault, JobFailed
from gratbench.load.dialect import LLAMACPP
from gratbench.load.target import Target
from gratbench.metrics.spec import GIB
from gratbench.models.gguf import TYPES, find_gguf, holds_gguf, make_gguf
from gratbench.models.source import is_local, short_name
from gratbench.models.weights import read_gguf
from gratbench.processes.causes import known_fault
from gratbench.processes.child import Child
from gratbench.processes.worker import device_env

_CACHE_TYPES = {"auto": "f16", "fp16": "f16", "bf16": "bf16", "q8_0": "q8_0", "q4_0": "q4_0"}
_HTTP_THREADS = 320  # each open connection holds one, and the default is about the number of slots


class LlamaCpp(LaunchedEngine):
    program = "llama-server"
    how_to_install = "install llama.cpp (conda-forge has it)"
    precisions = tuple(TYPES)
    kv_precisions = tuple(_CACHE_TYPES)
    keyed_flags: ClassVar = {
        **dict.fromkeys(("-m", "--model", "-hf", "--hf-repo"), "model.id"),
        **dict.fromkeys(("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"), "kv_precision"),
    }
    several_card_flags = (
        "--tensor-split",
        "--split-mode",
        "--device",
        "--main-gpu",
        "-ts",
        "-sm",
        "-dev",
        "-mg",
    )

    def check(self) -> None:
        super().check()
        if (converter := self.variant.engine.converter) and not Path(converter).is_file():
            raise BadInput(f"engine.converter={converter}: no such file")

    def stored_precision(self) -> str | None:
        if is_local(self.source.id) and holds_gguf(self.source.id):
            return read_gguf(find_gguf(self.source, self.variant.precision)).precision
        return super().stored_precision()

    def weights(self, log: Path) -> Path:
        variant, server = self.variant, self.executable
        assert server
        if variant.profile == "gpu":
            self._require_gpu_build(server, log)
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
        command = [
            str(self.executable),
            "--model",
            str(weights),
            "--alias",
            short_name(self.variant.model.id),
        ]
        # The context is divided among the slots.
        command += ["--parallel", str(engine.slots), "--ctx-size", str(engine.slots * engine.max_model_len)]
        command += ["--cache-type-k", cache_type, "--cache-type-v", cache_type]
        # Left alone, it moves layers that do not fit to the CPU, and keeps old prompts in host memory.
        command += ["--gpu-layers", "999"] if self.variant.profile == "gpu" else ["--device", "none"]
        return [*command, "--cache-ram", "0", "--metrics", "--threads-http", str(_HTTP_THREADS)]

    def describe(self, target: Target, weights: Path, log_text: str) -> Server:
        gguf, properties = read_gguf(weights), target.json("/props")
        return Server(
            target,
            short_name(self.variant.model.id),
            LLAMACPP,
            properties.get("build_info"),
            context=properties.get("default_generation_settings", {}).get("n_ctx"),
            readings={
                "weights_gib": gguf.tensor_bytes / GIB,
                "bits_per_weight": 8 * gguf.tensor_bytes / gguf.parameters,
            },
            details={"bytes_read_if_dense": gguf.tensor_bytes - gguf.lookup_bytes},
        )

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
