"""Faults of the machine and of workers, with real processes. An engine's own are in test_engines.py."""

import json
import os
import signal
import subprocess
import threading

import psutil
import pytest
from fake_server import whole_reply
from stand_in import survivors, wait_until

FAKE_NVML = """
from types import SimpleNamespace

class NVMLError(Exception):
    value = 3

nvmlMemory_v2 = 2
_ANSWERS = {{
    "nvmlInit": None, "nvmlDeviceGetCount": 1, "nvmlDeviceGetHandleByIndex": 0,
    "nvmlDeviceGetName": "Test Card", "nvmlDeviceGetUUID": {uuid!r},
    "nvmlSystemGetDriverVersion": "580.1", "nvmlSystemGetCudaDriverVersion": 13000,
}}

def __getattr__(name):
    if not name.startswith("nvml"):
        raise AttributeError(name)
    def call(*_):
        if name not in _ANSWERS:
            raise NVMLError
        return _ANSWERS[name]
    return call
"""


def test_a_worker_that_crashes_fails_its_job_alone(command, engine):
    argv, folder = command(*engine, "-m", "serving.output_len=1000,2")

    def client():
        found = psutil.Process(sweep.pid).children(recursive=True)
        return [one for one in found if one.cmdline()[2:4][-1:] == ["load"]]

    with subprocess.Popen(argv, cwd=folder.parent, stdout=subprocess.PIPE, text=True) as sweep:
        wait_until(client)[0].send_signal(signal.SIGSEGV)
        assert "the load worker ended early (Segmentation fault)" in sweep.stdout.read()
    statuses = [json.loads(path.read_text())["status"] for path in sorted(folder.glob("*/result.json"))]
    assert (sweep.returncode, statuses, survivors()) == (1, ["failed", "ok"], [])


def test_a_full_disk_stops_the_sweep_and_resume_ends_it(command, engine, cli, tmp_path):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a small disk needs a mount namespace")
    argv, folder = command(*engine, "-m", "serving.rate=50,60,70,80")
    folder.mkdir()
    script = 'mount -t tmpfs -o size=72k none "$0" && "$@"; status=$?; cp -r "$0" copy; exit $status'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    done = subprocess.run([*small_disk, *argv], cwd=tmp_path, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "the disk is full" in line and "gratbench resume" in line
    kept = {path: path.read_bytes() for path in tmp_path.glob("copy/*/result.json")}
    assert 0 < len(kept) < 4 and not survivors()

    assert cli("resume", "copy").code == 0
    assert len(list(tmp_path.glob("copy/*/result.json"))) == 4
    assert all(path.read_bytes() == content for path, content in kept.items())


def test_a_second_sweep_waits_for_the_card(command, point, fake, tmp_path):
    (tmp_path / "pynvml.py").write_text(FAKE_NVML.format(uuid=f"GPU-test-{os.getpid()}"))
    released = threading.Event()
    server = fake(lambda *request: released.wait() and whole_reply(*request))

    def start():
        argv, folder = command(*point(server.url), "profile=gpu")
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
        return subprocess.Popen(argv, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True), folder

    first, first_folder = start()
    wait_until(lambda: server.bodies)
    second, second_folder = start()
    try:
        assert second.stdout.readline().startswith("Waiting: another gratbench is measuring on Test Card")
    finally:
        released.set()
        first.communicate(), second.communicate()
    one, two = (json.loads(next(f.glob("*/result.json")).read_text()) for f in (first_folder, second_folder))
    assert one["started"] + one["duration_s"] <= two["started"]
    assert two["environment"]["card"] == "Test Card"
