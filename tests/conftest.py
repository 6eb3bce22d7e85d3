import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from fake_server import FakeServer
from hypothesis import settings
from metronome import Metronome, build_metronome
from stand_in import stand_in_engine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Run:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def records(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("*/result.json"))]

    @property
    def record(self):
        (only,) = self.records
        return only

    @property
    def values(self):
        return {name: metric["value"] for name, metric in self.record["metrics"].items()}

    @property
    def rows(self):
        files = sorted(self.folder.glob("*/requests.jsonl"))
        return [json.loads(line) for path in files for line in path.read_text().splitlines()]

    @property
    def warnings(self):
        return "\n".join(warning for record in self.records for warning in record["warnings"])


@pytest.fixture(scope="session")
def smol_files():
    """The tokenizer and config as a folder, so that the many short runs need no network."""
    from gratbench.models.source import snapshot

    return snapshot(SMOL, None).path


@pytest.fixture(scope="session")
def tiny_architecture(smol_files, tmp_path_factory):
    """A two-layer Llama with SmolLM2's tokenizer and no weights."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    folder.mkdir()
    for file in smol_files.glob("tokenizer*"):
        (folder / file.name).write_bytes(file.read_bytes())
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = json.loads((smol_files / "config.json").read_text()) | sizes | heads
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def engine(tmp_path, tiny_architecture, monkeypatch):
    monkeypatch.setenv("FAKE_STARTS", str(tmp_path / "starts"))
    return stand_in_engine(tmp_path, tiny_architecture)


@pytest.fixture
def command(tmp_path):
    """The command line of a run in its own folder."""
    runs = iter(range(1, 100))

    def build(*overrides, mlflow=False):
        folder = tmp_path / f"sweep-{next(runs)}"
        defaults = ["profile=cpu", f"output_dir={folder}", f"mlflow.enabled={mlflow}", "report.html=false"]
        return [sys.executable, "-m", "gratbench", *defaults, *map(str, overrides)], folder

    return build


@pytest.fixture
def gratbench(command, tmp_path):
    def run(*overrides, env=None, mlflow=False, prefix=()):
        argv, folder = command(*overrides, mlflow=mlflow)
        env = os.environ | {"MLFLOW_TRACKING_URI": ""} | (env or {})
        done = subprocess.run(
            [*prefix, *argv], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=900
        )
        assert "Traceback" not in done.stderr, done.stderr
        return Run(done.returncode, done.stdout, done.stderr, folder)

    return run


@pytest.fixture
def point(smol_files):
    """The overrides of one small serving point on an endpoint."""

    def overrides(url):
        load = ["serving.requests=4", "serving.warmup=0", "serving.input_len=16", "serving.output_len=4"]
        return [
            "stages=[serving]",
            "engine=endpoint",
            f"engine.url={url}",
            f"model.id={smol_files}",
            "repeats=1",
            *load,
        ]

    return overrides


@pytest.fixture
def serve(gratbench, point):
    return lambda server, *overrides, **options: gratbench(*point(server.url), *overrides, **options)


@pytest.fixture
def serve_here(cli, command, point, monkeypatch):
    """As `serve`, but the runner is this process, which saves its imports. The client stays a child."""
    monkeypatch.setattr(threading, "excepthook", threading.__excepthook__)  # pytest's only warns

    def run(server, *overrides):
        argv, folder = command(*point(server.url), *overrides)
        done = cli(*argv[3:])
        assert "Traceback" not in done.err, done.err
        return replace(done, folder=folder)

    return run


@pytest.fixture
def fake():
    with ExitStack() as servers:
        yield lambda *arguments, **options: servers.enter_context(FakeServer(*arguments, **options))


@pytest.fixture(scope="session")
def metronome_program(tmp_path_factory):
    return build_metronome(tmp_path_factory.mktemp("metronome"))


@pytest.fixture
def metronome(metronome_program, tmp_path):
    with ExitStack() as servers:
        yield lambda *flags: servers.enter_context(
            Metronome(metronome_program, tmp_path / "truth.jsonl", *flags)
        )


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """A command in this process, with tmp_path as the working folder."""
    from gratbench.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return lambda *arguments: Run(main([*map(str, arguments)]), *capsys.readouterr(), tmp_path)
