"""Finds a model's files: presets, local folders and the hub.

A preset is a model that has a file in conf/model. A `source` is what `canonical` returns: a hub id, or the
absolute path of a local model.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from gratbench.errors import BadInput, JobFailed, first_line
from gratbench.models.hub import downloading, hub_fault, limit_hub_waits
from gratbench.paths import CONF, user_path
from gratbench.record import digest
from gratbench.remembering import remembered

_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")
SMALL_FILES = ("*config.json", "*.jinja", "chat_template.json", *_TOKENIZER_FILES)
SAFETENSORS_FILES = "model*.safetensors"
SAFETENSORS_INDEX = "model.safetensors.index.json"  # names the shards of a checkpoint that has several
WEIGHT_FILES = (SAFETENSORS_FILES, SAFETENSORS_INDEX)
_ARCHITECTURES = Path(__file__).with_name("architectures")
_MODELOPT_FILE = "hf_quant_config.json"  # where NVIDIA's older checkpoints declare their format
_LARGEST_CONFIG_BYTES = 16 * 2**20  # a larger file is probably the weights, named by mistake
# The kinds of file whose sizes and times make up a local model's revision.
_STAMPED_SUFFIXES = (".safetensors", ".bin", ".gguf", ".json")
# The CPU profile's quality gate rests on this model's answers, so the model is pinned to a commit.
_COMMITS = {"HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac"}


@dataclass(frozen=True)
class Snapshot:
    path: Path
    revision: str  # the hub's commit, or a stamp of the local files


@remembered
def presets() -> dict[str, dict[str, Any]]:
    files = sorted((CONF / "model").glob("*.yaml"))
    return {path.stem: yaml.safe_load(path.read_text(encoding="utf-8")) for path in files}


def preset_checkpoints(source: str) -> dict[str, str]:
    """Returns a preset's checkpoints by their precision, or nothing for a model that is no preset."""
    for preset in presets().values():
        if preset["id"] == source:
            return dict(preset.get("checkpoints", {}))
    return {}


def canonical(name: str) -> str:
    """Returns the hub id of a preset, the absolute path of a local model, or else the name as given."""
    if name in presets():
        return str(presets()[name]["id"])
    path = user_path(name)
    if name and (path.exists() or name.startswith((".", "~"))):
        return str(path.resolve())
    return name


def is_local(source: str) -> bool:
    return source.startswith("/")


def short_name(source: str) -> str:
    return Path(source).name


def check_source(key: str, source: str) -> None:
    if not source.strip():
        raise BadInput(f"{key} is empty: give a hub id or a folder")
    if is_local(source) and not Path(source).exists():
        raise BadInput(f"{key}={source}: no such file or folder")


def shipped_architecture(source: str) -> Path | None:
    """Returns the config.json that gratbench ships for this hub id, if it has one."""
    path = _ARCHITECTURES / f"{source.replace('/', '--')}.json"
    return path if not is_local(source) and path.is_file() else None


def model_config(name: str, revision: str | None = None) -> dict[str, Any]:
    """Returns a model's config.json. For a preset, this needs no network."""
    source = canonical(name)
    check_source("model", source)
    shipped = None if revision else shipped_architecture(source)
    path = shipped or snapshot(source, revision, ("config.json", _MODELOPT_FILE)).path
    if path.is_dir():
        path = path / "config.json"
    return read_model_config(path)


def read_model_config(path: Path) -> dict[str, Any]:
    """Reads a config.json, together with a quantization that is declared only in a file beside it."""
    settings = read_settings(path)
    modelopt_file = path.with_name(_MODELOPT_FILE)
    if not settings.get("quantization_config") and modelopt_file.is_file():
        settings["quantization_config"] = read_settings(modelopt_file).get("quantization")
    return settings


def read_settings(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST_CONFIG_BYTES:
            raise BadInput(f"{path}: too large for a config (the limit is 16 MiB)")
        settings = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: not JSON ({first_line(error)})") from None
    if not isinstance(settings, dict):
        raise BadInput(f"{path}: not a JSON object")
    return settings


@remembered
def snapshot(source: str, revision: str | None, patterns: tuple[str, ...] = SMALL_FILES) -> Snapshot:
    """Returns a local model as it is, or a hub model's folder with the files that fit `patterns`."""
    if is_local(source):
        return Snapshot(Path(source), _stamp(Path(source)))
    from huggingface_hub import snapshot_download  # slow to import, and a preset or folder does not need it

    revision = revision or _COMMITS.get(source)
    limit_hub_waits()
    try:
        with downloading(source) as bar:
            folder = snapshot_download(
                source, revision=revision, allow_patterns=list(patterns), tqdm_class=bar
            )
    except Exception as error:  # the library's HTTP errors pass through, and differ between releases
        raise JobFailed(f"cannot get {source} from the hub: {hub_fault(error, revision)}") from None
    path = Path(folder)
    return Snapshot(path, revision=path.name)  # the library names the folder after the commit


def _stamp(path: Path) -> str:
    """Returns a revision for a local model, which changes with the size or time of any of its files."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stamped = [file for file in files if file.is_file() and file.suffix in _STAMPED_SUFFIXES]
    return "local-" + digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in stamped])
