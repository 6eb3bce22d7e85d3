"""Which files of a hub model an engine fetches, and what it learns from them."""

import json
from fnmatch import fnmatch

import huggingface_hub
import pytest

from gratbench.config import EngineConfig, ModelConfig, Variant
from gratbench.engines.registry import engine_for
from gratbench.engines.weights import settings_at_hand
from gratbench.models.checkpoint import served_tokenizer_folder
from gratbench.models.source import snapshot
from gratbench.remembering import forget
from gratbench.sizing.checkpoint import names_fp8_cache

MODELOPT = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
OPEN_FILES = {
    "config.json": {"model_type": "llama"},
    "hf_quant_config.json": MODELOPT,
    "tokenizer.json": {},
    "model.safetensors": {},
    "modeling_own.py": {},
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Stands in for a hub on which only org/open can be read. Returns the folder of what was fetched."""
    folder = tmp_path / "commit"
    folder.mkdir()

    def download(source, allow_patterns, **_):
        if source != "org/open":
            raise OSError("gated")
        for name, content in OPEN_FILES.items():
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (folder / name).write_text(json.dumps(content))
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, name, **__: str(folder / name))
    yield folder
    forget()


def backend(engine):
    return engine_for(Variant("cpu", ModelConfig("org/open"), "bf16", "auto", engine))


@pytest.mark.parametrize(
    ("engine", "fetches_code"),
    [
        (EngineConfig("vllm"), False),
        (EngineConfig("vllm", args=["--trust_remote_code"]), True),
        (EngineConfig("vllm", args=["--trust-remote-code", "--no-trust-remote-code"]), False),
        (EngineConfig("transformers", args=["--trust-remote-code"]), True),
        (EngineConfig("command", command=["serve", "{model}"]), False),
        (EngineConfig("command", command=["serve", "{model}", "--trust-remote-code"]), True),
        (EngineConfig("command", command=["sh", "-c", "serve {model} --trust_remote_code"]), True),
        (EngineConfig("command", command=["serve", "{model}", "--no-trust-remote-code"]), False),
    ],
)
def test_a_model_s_code_is_fetched_only_if_the_user_trusts_it(cache, tmp_path, engine, fetches_code):
    weights = backend(engine).weights(tmp_path / "log")
    assert (weights / "modeling_own.py").exists() == fetches_code


def test_an_fp8_cache_that_only_modelopt_s_file_declares_is_seen(cache):
    model = ModelConfig("org/open")
    snapshot(model.id, model.revision)
    assert names_fp8_cache(settings_at_hand(model))


def test_a_third_party_s_checkpoint_needs_no_gated_tokenizer(cache):
    model = ModelConfig("org/gated", checkpoints={"awq": "org/open"})
    assert served_tokenizer_folder(model, "awq") == cache
