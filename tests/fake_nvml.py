"""Stands in for NVML's library calls. A handle is the card itself."""

from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import pynvml
import pytest

from gratbench.hardware.nvml import local_cards


@dataclass
class FakeCard:
    name: str = "NVIDIA GeForce RTX 5090"
    uuid: str = "GPU-5090aaaa"
    used_gib: float = 0
    pids: tuple[int, ...] = ()
    limit_w: int = 575
    error: int | None = None  # what asking for its handle gives


@contextmanager
def fake_nvml(*cards, driver="580.10", cuda=13000, visible=None):
    def handle(index):
        if cards[index].error:
            raise pynvml.NVMLError(cards[index].error)
        return cards[index]

    calls = {
        "Init": lambda: None,
        "SystemGetDriverVersion": lambda: driver,
        "SystemGetCudaDriverVersion": lambda: cuda,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": handle,
        "DeviceGetName": lambda card: card.name,
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetCudaComputeCapability": lambda card: (12, 0),
        "DeviceGetEnforcedPowerLimit": lambda card: card.limit_w * 1000,
        "DeviceGetPowerManagementDefaultLimit": lambda card: 575_000,
        "DeviceGetComputeRunningProcesses": lambda card: [SimpleNamespace(pid=pid) for pid in card.pids],
        "DeviceGetTotalEnergyConsumption": lambda card: 0,
        "DeviceGetCurrentClocksEventReasons": lambda card: 0,
        "DeviceGetMemoryInfo": lambda card, _: SimpleNamespace(
            total=32 << 30, reserved=0, used=int(card.used_gib * 2**30)
        ),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, call in calls.items():
            patch.setattr(pynvml, f"nvml{name}", call)
        if visible is None:
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        else:
            patch.setenv("CUDA_VISIBLE_DEVICES", visible)
        local_cards.cache_clear()
        try:
            yield
        finally:
            local_cards.cache_clear()
