"""What is said of a card, on a stand-in whose readings a test sets."""

import os
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gratbench.config import ModelConfig
from gratbench.config.training import TrainingConfig
from gratbench.errors import BadInput
from gratbench.hardware.monitor import Monitor
from gratbench.hardware.nvml import LocalCard
from gratbench.runner import profile
from gratbench.sizing.fit import Workload
from gratbench.stages import fitting
from gratbench.verdicts.device import sole_user, throttle_warnings
from gratbench.verdicts.roof import shortfall_warnings

CARD = LocalCard(None, "NVIDIA GeForce RTX 5090", 2**35, "580.10", "13.0", "sm_120", 575, 575, "GPU-5090", 0)


def test_auto_takes_the_card_and_refuses_it_if_torch_cannot_use_it(monkeypatch):
    monkeypatch.setattr(profile, "local_card", lambda: CARD)
    monkeypatch.setattr(profile, "local_cards", lambda: (CARD,))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert profile.detect_profile() == "gpu"
    with pytest.raises(
        BadInput, match=r"NVML sees NVIDIA GeForce RTX 5090, but torch cannot use it.*profile=cpu"
    ):
        profile.require_torch_on_card()


@pytest.mark.parametrize(
    ("driver_cuda", "torch_cuda", "problem", "cause"),
    [
        ("13.0", None, "not compiled with CUDA", "a CPU build"),
        ("12.8", "13.0", "driver too old", "580 or newer"),
        ("13.0", "12.6", "no kernel image is available", "no kernels for sm_120"),
    ],
)
def test_each_cause_has_its_remedy(driver_cuda, torch_cuda, problem, cause):
    card = replace(CARD, driver_cuda=driver_cuda)
    assert cause in str(profile.cause_and_remedy(card, "2.13", torch_cuda, problem))


@pytest.mark.parametrize(
    ("change", "throttles", "cause"),
    [
        ({"driver": "570.1"}, {}, "driver 570.1"),
        ({"power_limit_w": 400}, {}, "400 W"),
        ({}, {"heat": 1}, "heat"),
    ],
)
def test_a_shortfall_names_its_likely_cause(change, throttles, cause):
    (warning,) = shortfall_warnings("read_gbps", 0.6, replace(CARD, **change), throttles)
    assert "60%" in warning and cause in warning
    assert not shortfall_warnings("read_gbps", 0.93, replace(CARD, **change), throttles)


@pytest.mark.parametrize(
    ("others", "busy", "verdict"), [((), (), "pass"), ((1,), (1,), "fail"), ((1,), (2,), "pass")]
)
def test_the_monitor_gives_energy_throttling_and_other_users(others, busy, verdict):
    pids = set(others)
    card = SimpleNamespace(
        compute_pids=lambda: frozenset(pids),
        busy_pids=lambda _: frozenset(busy),
        used_bytes=lambda: 7,
        throttles=lambda: frozenset({"heat"}),
        joules=lambda: 300 * time.monotonic(),
    )
    with Monitor(card) as monitor:
        monitor.watch(os.getpid())
        pids.add(2)  # ours, under the id that the host gives it
        time.sleep(1)
        window = (monitor.samples((0, time.monotonic()))[0].time, time.monotonic())
        assert monitor.joules(window) == pytest.approx(300 * (window[1] - window[0]), rel=0.2)
    assert monitor.peak_device_bytes(window) == 7
    assert sole_user(monitor.other_users([window])).verdict == verdict
    assert "heat" in throttle_warnings(monitor.throttle_shares([window]))[0]


def test_the_plan_warns_of_jobs_that_cannot_fit(monkeypatch):
    monkeypatch.setattr(fitting, "local_card", lambda: CARD)
    qwen = ModelConfig("Qwen/Qwen3-8B")
    assert not fitting.fit_warnings("gpu", qwen, "bf16", "auto", Workload(8192, 1, 0.9))
    assert "will not fit" in fitting.fit_warnings("gpu", qwen, "bf16", "auto", Workload(8192, 16, 0.9))[0]
    assert not fitting.training_fit_warnings("gpu", qwen, TrainingConfig())
    assert "will not fit" in fitting.training_fit_warnings("gpu", qwen, TrainingConfig(method="full"))[0]
