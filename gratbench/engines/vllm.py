"""vLLM. Only flags that both 0.11 and the current release accept."""

import re
from pathlib import Path
from typing import ClassVar

from gratbench.engines.launched import LOOPBACK, LaunchedEngine
from gratbench.engines.server import Server
from gratbench.load.dialect import VLLM
from gratbench.load.target import Target
from gratbench.metrics.spec import GIB
from gratbench.models.source import presets, short_name

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


class Vllm(LaunchedEngine):
    program = "vllm"
    how_to_install = "run `make environments`"
    precisions = ("bf16", "fp16", "fp8", "awq", "nvfp4")
    kv_precisions = ("auto", "bf16", "fp16", "fp8")
    keyed_flags: ClassVar = {
        "--dtype": "precision",
        "--quantization": "precision",
        "--kv-cache-dtype": "kv_precision",
        "--max-model-len": "engine.max_model_len",
        "--gpu-memory-utilization": "engine.gpu_memory_utilization",
        "--model": "model.id",
        "--served-model-name": "model.id",
    }
    several_card_flags = (
        *("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"),
        *("-tp", "-pp", "-dp"),
    )
    env: ClassVar = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "VLLM_API_KEY": ""}

    def impossible(self) -> str | None:
        model, precision, kv_precision = self.variant.model, self.variant.precision, self.variant.kv_precision
        unquantized = model.weights == "random" or any(model.id == p["id"] for p in presets().values())
        if precision in ("awq", "nvfp4") and self.source is model and unquantized:
            return (
                f"precision={precision} needs real weights and a checkpoint in model.checkpoints.{precision}"
            )
        if kv_precision in _DTYPES and kv_precision != precision:
            return f"engine=vllm keeps a 16-bit cache in the model's own type: no kv_precision={kv_precision}"
        return super().impossible()

    def arguments(self, weights: Path) -> list[str]:
        variant = self.variant
        command = [str(self.executable), "serve", str(weights)]
        command += ["--served-model-name", short_name(variant.model.id)]
        command += ["--dtype", _DTYPES.get(variant.precision, "auto")]
        command += ["--max-model-len", str(variant.engine.max_model_len)]
        # Always given, as its default differs between releases.
        command += ["--gpu-memory-utilization", str(variant.engine.gpu_memory_utilization)]
        if variant.precision == "fp8" and self.stored_precision() is None:
            command += ["--quantization", "fp8"]
        if variant.kv_precision == "fp8":
            command += ["--kv-cache-dtype", "fp8"]
        return command

    def describe(self, target: Target, weights: Path, log_text: str) -> Server:
        readings = self.stored_readings(weights)
        if loaded := _gib_after("Model loading took", log_text):
            readings["weights_gib"] = loaded
        cache_gib = _gib_after("Available KV cache memory:", log_text)
        return Server(
            target,
            short_name(self.variant.model.id),
            VLLM,
            target.json("/version").get("version"),
            kv_cache_bytes=cache_gib * GIB if cache_gib else published_cache_bytes(target),
            readings=readings,
        )


def published_cache_bytes(target: Target) -> float | None:
    found = re.search(r'kv_cache_memory_bytes="(\d+)"', target.text("/metrics") or "")
    return float(found[1]) if found else None


def _gib_after(words: str, log_text: str) -> float | None:
    found = re.search(rf"{words} (\d+\.?\d*) GiB", log_text)
    return float(found[1]) if found else None
