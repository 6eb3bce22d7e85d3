"""Finds out whether torch can run a kernel on the card."""

from collections.abc import Callable
from typing import Any

import torch

from gratbench.errors import first_line
from gratbench.workers.device import card_uuid


def run(request: dict[str, Any], progress: Callable[[float], None]) -> dict[str, Any]:
    problem = uuid = None
    try:
        (torch.ones(8, device="cuda") * 2).sum().item()
        uuid = card_uuid()
    except (RuntimeError, AssertionError) as error:
        problem = first_line(error)
    return {
        "problem": problem,
        "uuid": uuid,
        "torch": str(torch.__version__),
        "torch_cuda": torch.version.cuda,
    }
