"""vLLM. A flag that 0.11 lacks is passed only to a release that is known to need it."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import yaml

from gratbench.config.precisions import CHECKPOINT_FORMATS, INTEGER_FORMATS
from gratbench.engines.base import Server
from gratbench.engines.launched import LOOPBACK, OUR_FLAGS, SECRET_FLAGS, LaunchedEngine, settings_at_hand
from gratbench.errors import BadInput, Fault, Finding, JobFailed, NotHere, first_line
from gratbench.hardware.machine import compiler_fault, interpreter
from gratbench.hardware.nvml import local_card
from gratbench.load.dialect import VLLM
from gratbench.load.target import Target
from gratbench.metrics import GIB
from gratbench.models.described import own_precision
from gratbench.models.source import presets, short_name
from gratbench.record import digest
from gratbench.sizing.checkpoint import declared_quantization
from gratbench.sizing.fit import Scenario

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
_OUR_WORDS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8"}
# From this release on, PyPI's wheel has FlashAttention 2 and Marlin for sm_12x only as PTX of this CUDA.
_PTX_RELEASE, _PTX_CUDA, _PTX_DRIVER = (0, 35), (13, 2), 595
_BACKEND_FLAGS = ("--attention-backend", "--attention-config", "-ac", "--linear-backend", "--kernel-config")
_OTHER_BACKEND_FLAGS = ("--moe-backend", "--mm-encoder-attn-backend")
_CACHE_SIZE_FLAGS = ("--kv-cache-memory-bytes", "--num-gpu-blocks-override")


class Vllm(LaunchedEngine):
    name = program = "vllm"
    if_missing = "warn"
    brings_torch = simulated = True
    how_to_install = "run `make environments`"
    precisions = ("bf16", "fp16", "fp8", "nvfp4", "mxfp4", *INTEGER_FORMATS)
    kv_precisions = ("auto", "bf16", "fp16", "fp8")
    keyed_flags: ClassVar = {
        **dict.fromkeys(("--dtype", "--quantization", "-q", "--quantization-config"), "precision"),
        **dict.fromkeys(("--kv-cache-dtype", "--kv-cache-dtype-skip-layers"), "kv_precision"),
        "--max-model-len": "engine.max_model_len",
        **dict.fromkeys(
            ("--gpu-memory-utilization", "--device-memory-utilization", *_CACHE_SIZE_FLAGS),
            "engine.gpu_memory_utilization",
        ),
        **dict.fromkeys(("--model", "--served-model-name", "--hf-config-path", "--hf-overrides"), "model.id"),
        "--revision": "model.revision",
        "--tokenizer": "model.tokenizer",
        "--load-format": "model.weights",
        "--device-ids": "CUDA_VISIBLE_DEVICES",
    }
    several_card_flags = (
        *("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"),
        *("-tp", "-pp", "-dp", "--prefill-context-parallel-size", "-pcp"),
    )
    offload_flags = ("--cpu-offload-gb", "--offload-group-size")
    variable_prefixes = ("VLLM_",)
    env: ClassVar = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "VLLM_API_KEY": ""}

    @property
    def workload(self) -> Scenario:
        return Scenario(self.variant.engine.max_model_len, 1, self.variant.engine.gpu_memory_utilization)

    def options(self) -> Iterator[tuple[str, str, str]]:
        """Its parser also takes the beginning of a flag, `-qfp8`, and a YAML file of flags."""
        known = [*OUR_FLAGS, *SECRET_FLAGS, *self.keyed_flags, *_BACKEND_FLAGS, *_OTHER_BACKEND_FLAGS]
        known += [*self.several_card_flags, *self.offload_flags]
        for where, flag, value in [*super().options(), *self._config_file()]:
            begun = [full for full in known if flag.strip("-") and full.startswith(flag)]
            yield where, "-q" if flag.startswith("-q") else min(begun, key=len, default=flag), value

    def _config_file(self) -> Iterator[tuple[str, str, str]]:
        for path in (value for _, flag, value in super().options() if flag == "--config"):
            where = f"engine.args: --config {path}"
            try:
                settings = yaml.safe_load(Path(path).read_bytes())
            except (OSError, yaml.YAMLError) as error:
                raise BadInput(f"{where}: {first_line(error)}") from None
            if not isinstance(settings, dict):
                raise BadInput(f"{where}: not a YAML mapping of flags")
            for name, value in settings.items():
                flag, dotted, key = f"--{name}".partition(".")
                value = {key: value} if dotted else value
                text = value if isinstance(value, str) else json.dumps(value, default=str)
                yield where, flag.replace("_", "-"), text

    def check(self) -> None:
        for word in self.variant.engine.args:
            if word.startswith("--config="):
                raise BadInput(f"engine.args: vLLM takes {word} and ignores it; write a space for the =")
        super().check()

    def key_for(self, flag: str, value: str) -> str | None:
        harmless = (
            (flag == "--load-format" and value.lower() != "dummy")
            or (flag == "--tokenizer" and self.variant.model.tokenizer)
            or (flag == "--hf-overrides" and _only_positions(value))
            or (flag in _CACHE_SIZE_FLAGS and self.variant.profile == "cpu")
        )
        return None if harmless else super().key_for(flag, value)

    def _own_backend(self, kind: str) -> str | None:
        """The user's choice for a kind of layer, in any of its spellings."""
        key = '"backend"' if kind == "attention" else f'"{kind}_backend'
        for _, flag, value in self.options():
            if flag == f"--{kind}-backend" or (flag in _BACKEND_FLAGS and key in value):
                return value
        return None

    @property
    def _packages(self) -> dict[str, str]:
        """Of its environment, where it will run on a card of this machine."""
        python = self.variant.profile == "gpu" and local_card() and self.python
        return found.packages if python and (found := interpreter(python)) else {}

    @property
    def _recent_on_sm_12x(self) -> bool:
        release, card = re.match(r"(\d+)\.(\d+)", self._packages.get("vllm", "")), local_card()
        recent = release is not None and (int(release[1]), int(release[2])) >= _PTX_RELEASE
        return recent and card is not None and (card.capability or "").startswith("sm_12")

    def ptx_fault(self) -> Fault | None:
        """A tag such as +cu129 names a wheel's CUDA. Any other marks the user's own build."""
        if not (self._recent_on_sm_12x and (card := local_card())):
            return None
        version = self._packages["vllm"]
        tag = re.search(r"\+cu(\d+)(\d)$", version)
        cuda = (int(tag[1]), int(tag[2])) if tag else (0, 0) if "+" in version else _PTX_CUDA
        if tuple(map(int, card.driver_cuda.split("."))) >= cuda:
            return None
        return Fault(
            f"driver {card.driver} cannot load FlashAttention 2 or Marlin, which vLLM {version} has for "
            f"{card.capability} only as PTX of CUDA {cuda[0]}.{cuda[1]}",
            f"update the driver to {_PTX_DRIVER} or newer",
        )

    def flashinfer_fault(self) -> Fault | None:
        """vLLM's own rule: without its prebuilt kernels, FlashInfer has to compile them."""
        if "flashinfer" not in self._packages or "flashinfer_cubin" in self._packages:
            return None
        path, toolkit = self.search_path, os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        nvcc = shutil.which("nvcc", path=f"{toolkit}/bin" if toolkit else f"{path}:/usr/local/cuda/bin")
        if nvcc and shutil.which("ninja", path=path):
            return None
        cause = f"FlashInfer is off, as {'ninja' if nvcc else 'nvcc'} was not found"
        return Fault(cause, f"run `{self.executable} download-kernels`")

    def diagnose(self, timeout_s: float) -> Iterator[Finding]:
        if fault := self.ptx_fault():
            detail = f"{fault.cause}, so attention runs on TRITON_ATTN and precision=awq is refused"
            yield Finding("vllm: PTX", "warn", detail, fault.remedy)
        if fault := self.flashinfer_fault():
            yield Finding.of("vllm: FlashInfer", "warn", fault)

    def _attention_fault(self) -> Fault | None:
        """Why vLLM's own choice would fail: FlashAttention 2, or FlashInfer for an FP8 cache."""
        if not self._recent_on_sm_12x or self._own_backend("attention"):
            return None
        settings = settings_at_hand(self.source) or settings_at_hand(self.variant.model)
        if settings.get("kv_lora_rank"):  # latent attention has backends of its own
            return None
        declared = json.dumps(settings.get("quantization_config"))
        names_cache = self.variant.precision == "nvfp4" or re.search(r'"kv_cache_\w+": [{"]', declared)
        narrow = self.variant.kv_precision == "fp8" or names_cache
        return self.ptx_fault() or (self.flashinfer_fault() if narrow else None)

    def _other_backends(self) -> list[str]:
        """MXFP4 experts would run on Marlin. A vision tower, run at the start, picks FlashAttention."""
        if not self.ptx_fault():
            return []
        settings = settings_at_hand(self.source) or settings_at_hand(self.variant.model)
        needed = {
            "moe": self.variant.precision == "mxfp4" and "triton",
            "mm-encoder-attn": "vision_config" in settings and "TORCH_SDPA",
        }
        chosen = {kind: name for kind, name in needed.items() if name and not self._own_backend(kind)}
        return [word for kind, name in chosen.items() for word in (f"--{kind}-backend", name)]

    def _refuse_marlin(self, other: str, error: type[BadInput]) -> None:
        if (fault := self.ptx_fault()) and re.search("marlin|auto", self._own_backend("linear") or "auto"):
            raise error(
                f"precision={self.variant.precision} runs on Marlin, but {fault}, take precision=fp8, or try "
                f"another kernel with 'engine.args=[--linear-backend,{other}]'"
            )

    def check_installed(self) -> None:
        super().check_installed()
        if self.variant.profile == "gpu" and local_card():
            if fault := compiler_fault(interpreter(self.python) if self.python else None, self.search_path):
                raise NotHere(f"engine=vllm: {fault}")
            if self.variant.precision in ("awq", "w8a16"):
                self._refuse_marlin("triton", NotHere)

    def plan_warnings(self) -> list[str]:
        declared = json.dumps(settings_at_hand(self.source).get("quantization_config"))
        if self.variant.precision == "nvfp4" and re.search(r'W4A16|"input_activations": null', declared):
            self._refuse_marlin("humming", BadInput)  # with 4-bit activations, CUTLASS runs it
        warnings, ptx_fault = super().plan_warnings(), self.ptx_fault()
        if fault := self._attention_fault():
            warnings.append(f"attention runs on TRITON_ATTN, which may be slower: {fault}")
        elif ptx_fault and re.search(r"(?i)FLASH_ATTN|\bauto\b", self._own_backend("attention") or ""):
            warnings.append(f"engine.args leads to FLASH_ATTN, but {ptx_fault}")
        if others := self._other_backends():
            warnings.append(f"vLLM gets {' '.join(others)}, which may be slower: {ptx_fault}")
        return warnings

    def impossible(self) -> str | None:
        model, precision, kv_precision = self.variant.model, self.variant.precision, self.variant.kv_precision
        preset = any(model.id == p["id"] for p in presets().values())
        lacks_it = model.weights == "random" or (
            preset and own_precision(replace(model, revision=None)) != precision
        )
        if (
            precision in CHECKPOINT_FORMATS
            and precision in self.precisions
            and self.source is model
            and lacks_it
        ):
            return (
                f"precision={precision} needs real weights and a checkpoint in model.checkpoints.{precision}"
            )
        if kv_precision in _DTYPES and kv_precision != precision:
            return f"engine=vllm keeps a 16-bit cache in the model's own type: no kv_precision={kv_precision}"
        return super().impossible()

    def arguments(self, weights: Path) -> list[str]:
        variant = self.variant
        command = [
            self.program_path,
            "serve",
            str(weights),
            "--served-model-name",
            short_name(variant.model.id),
        ]
        command += ["--dtype", _DTYPES.get(variant.precision, "auto")]
        command += ["--max-model-len", str(variant.engine.max_model_len)]
        # Always given, as its default differs between releases.
        command += ["--gpu-memory-utilization", str(variant.engine.gpu_memory_utilization)]
        declared = variant.model.weights == "real" and declared_quantization(settings_at_hand(variant.model))
        if variant.precision == "fp8" and self.source is variant.model and not declared:
            command += ["--quantization", "fp8"]
        if variant.kv_precision == "fp8":
            command += ["--kv-cache-dtype", "fp8"]
        if not any("enable-prompt-tokens-details" in flag for _, flag, _ in self.options()):
            command += ["--enable-prompt-tokens-details"]  # each reply then says what it found in the cache
        if self._attention_fault():
            command += ["--attention-backend", "TRITON_ATTN"]
        return command + self._other_backends()

    def describe(self, target: Target, weights: Path, log_text: str) -> Server:
        facts, readings = read_log(log_text), self.stored_readings(weights)
        if self.variant.profile == "gpu" and "device_config=cpu" in log_text:
            raise JobFailed(
                "profile=gpu, but vLLM runs on the CPU: install its CUDA build, or set profile=cpu"
            )
        if loaded := facts.pop("weights_gib"):
            readings["weights_gib"] = loaded
        cache_gib = facts.pop("kv_cache_gib")
        if from_file := [(flag, value) for _, flag, value in self._config_file()]:
            facts["engine_config_file"] = digest(from_file)
        return Server(
            target,
            short_name(self.variant.model.id),
            VLLM,
            target.json("/version").get("version"),
            kv_cache_bytes=cache_gib * GIB if cache_gib else read_metrics(target.text("/metrics") or "")[0],
            readings=readings,
            environment=facts,
        )

    @staticmethod
    def recognise(server: Server) -> None:
        """Adds what a vLLM that is not ours says of itself."""
        server.dialect, server.version = VLLM, server.target.json("/version").get("version")
        server.kv_cache_bytes, cache = read_metrics(server.target.text("/metrics") or "")
        server.environment = {"kv_cache_precision": cache} if cache else {}


def read_log(text: str) -> dict[str, Any]:
    """What vLLM chose as it started; None for what the log does not say."""

    def last(pattern: str) -> str | None:
        return next(reversed(re.findall(pattern, text)), None)

    def gib(words: str) -> float | None:
        return float(found) if (found := last(rf"{words}(\d+\.?\d*) ?GiB")) else None

    # The table under "Backends selected for". A second one is a draft model's.
    table = "".join(text.split("Backends selected for")[1:2])
    rows = re.findall(r" (attention|linear|moe) +\| +\d+ \| (\w+)(?: \[(.*?)\])? *\|", table)
    attention = sorted({name for kind, name, _ in rows if kind == "attention"})
    kernels = sorted({name for kind, name, _ in rows if kind != "attention"})
    caches = re.findall(r"kv_cache=(\w+)", table)
    cache = caches[0] if caches else last(r"\bkv_cache_dtype=(\w+)")
    if cache == "auto":
        cache = last(r"\bdtype=torch\.(\w+), max_seq_len")
    captured = sorted(set(re.findall(r"Capturing CUDA graphs \([^)]*?(FULL|PIECEWISE)\)", text)))
    eager = re.search(r"enforce_eager=True|Skipping CUDA graph capture|CUDAGraphMode\.NONE: 0", text)
    return {
        "weights_gib": gib("Model loading took "),
        # "Available" is an estimate from before the graphs are captured.
        "kv_cache_gib": gib(r"Extended KV cache to \d+ blocks \(") or gib("Available KV cache memory: "),
        "kv_cache_precision": cache and _OUR_WORDS.get(cache, cache),
        "attention_backend": ", ".join(attention)
        or last(r"Using ([\w ]+?) (?:attention backend|backend on V1)"),
        "cuda_graphs": "_AND_".join(captured) or ("NONE" if eager else None),
        "linear_kernel": ", ".join([name for name in kernels if name != "unquantized"] or kernels)
        or last(r"Using (\w+LinearKernel) for"),
    }


def read_metrics(page: str) -> tuple[float | None, str | None]:
    """The cache's bytes and type, which /metrics gives only where they were not left to vLLM."""
    size = re.search(r'kv_cache_memory_bytes="(\d+)"', page)
    kind = re.search(r'\bcache_dtype="(?!auto)(\w+)"', page)
    return float(size[1]) if size else None, _OUR_WORDS.get(kind[1], kind[1]) if kind else None


def _only_positions(overrides: str) -> bool:
    """A longer context is the one change to a model's config that leaves it the same model."""
    try:
        return all(key.startswith(("rope_", "max_position_embeddings")) for key in json.loads(overrides))
    except (ValueError, TypeError, AttributeError):
        return False
