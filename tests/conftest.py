import gc
import json
import os
import runpy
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
from released import RELEASES, restore_store
from stand_in import SMOL, stand_in_engine

from gratbench.sizing import shapes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

STARTUP = Path(__file__).with_name("startup")
# These start an engine, a server in an engine's place, a trainer or a browser.
SLOW_FIXTURES = {"engine", "fake", "metronome", "train", "browser"}
# And these do so by themselves.
SLOW_TESTS = {
    "test_a_sound_machine_runs_a_kernel_and_a_4_bit_step",
    "test_each_death_of_an_engine_has_its_cause_and_remedy",
}


def pytest_configure():
    runpy.run_path(STARTUP / "sitecustomize.py")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    shapes.call_worker = shapes_in_this_process


def shapes_in_this_process(name, request, *_, **__):
    """Takes the place of the worker's process, which would import transformers again for each config."""
    from gratbench.workers.shapes import run

    return json.loads(json.dumps(run(request, progress=lambda _: None)))


@pytest.hookimpl(tryfirst=True)  # before -m and xdist read the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames) or item.name in SLOW_TESTS:
            item.add_marker("slow")
        if item.get_closest_marker("timed"):
            item.add_marker("slow")  # `make test` gives the others a lower priority
            assert not item.get_closest_marker("xdist_group"), f"{item.nodeid} can be in only one group"
            item.add_marker(pytest.mark.xdist_group("timed"))


def pytest_collection_finish():
    gc.freeze()  # each trainer asks for a full collection, which would go over all of torch and transformers


@pytest.fixture(autouse=True)
def forget_private_text():
    """Each test begins as a new process would. A test calls this to begin another."""
    from gratbench.private import echoes, vault

    def forget():
        for remembered in (vault._texts, echoes._secrets, echoes._traces):
            remembered.clear()

    forget()
    return forget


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
    """Returns a folder with the tokenizer and config, so that the many short runs need no network."""
    from gratbench.models.source import snapshot

    return snapshot(SMOL, None).path


@pytest.fixture(scope="session")
def tiny_architecture(smol_files, tmp_path_factory):
    """Returns the folder of a two-layer Llama with SmolLM2's tokenizer and no weights."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    folder.mkdir()
    for file in smol_files.glob("tokenizer*"):
        (folder / file.name).write_bytes(file.read_bytes())
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = json.loads((smol_files / "config.json").read_text()) | sizes | heads
    (folder / "config.json").write_text(json.dumps(config))
    shapes.shapes_of(config)  # fills the cache, so that no run starts a worker for it
    return folder


@pytest.fixture
def engine(tmp_path, tiny_architecture, monkeypatch):
    monkeypatch.setenv("FAKE_STARTS", str(tmp_path / "starts"))
    return stand_in_engine(tmp_path, tiny_architecture)


@pytest.fixture
def store(tmp_path):
    """Restores a release's MLflow store, which saves the seconds that making one takes."""
    return restore_store(RELEASES[0], tmp_path)


@pytest.fixture
def store_here(store, cli):
    """Makes that store the working folder's own, for commands in this process."""
    return store


@pytest.fixture
def command(tmp_path):
    """Returns a function that gives a run's command line, and a new folder for its results."""
    runs = iter(range(1, 100))

    def build(*overrides, mlflow=False):
        folder = tmp_path / f"sweep-{next(runs)}"
        defaults = ["profile=cpu", f"output_dir={folder}", f"mlflow.enabled={mlflow}", "report.html=false"]
        return [sys.executable, "-m", "gratbench", *defaults, *map(str, overrides)], folder

    return build


@pytest.fixture
def gratbench(command, tmp_path):
    def run(*overrides, env=None, mlflow=False, prefix=(), script=None):
        """A `script` takes the command's place, and gets the same arguments."""
        argv, folder = command(*overrides, mlflow=mlflow)
        if script:
            argv[1:3] = ["-c", script]  # in place of -m gratbench
        env = os.environ | {"MLFLOW_TRACKING_URI": ""} | (env or {})
        done = subprocess.run(
            [*prefix, *argv], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=900
        )
        assert "Traceback" not in done.stderr, done.stderr
        return Run(done.returncode, done.stdout, done.stderr, folder)

    return run


@pytest.fixture
def gratbench_here(cli, command, monkeypatch):
    """Works like `gratbench`, but the runner is this process, which saves the time of its imports."""
    monkeypatch.setattr(threading, "excepthook", threading.__excepthook__)  # pytest's only warns

    def run(*overrides, mlflow=False):
        argv, folder = command(*overrides, mlflow=mlflow)
        done = cli(*argv[3:])
        assert "Traceback" not in done.err, done.err
        return replace(done, folder=folder)

    return run


@pytest.fixture
def point(smol_files):
    """Returns a function that gives the overrides of one small serving point on an endpoint."""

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
def serve_here(gratbench_here, point):
    return lambda server, *overrides, **options: gratbench_here(*point(server.url), *overrides, **options)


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
    """Returns a function that runs a command in this process, with tmp_path as the working folder."""
    from gratbench.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)

    def run(*arguments):
        code = main([*map(str, arguments)])
        printed = capsys.readouterr()
        return Run(code, printed.out, printed.err, tmp_path)

    return run
