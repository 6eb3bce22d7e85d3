"""The chosen card as NVML sees it: its driver, its other users and its power limit."""

from collections.abc import Iterator

from gratbench.config import EngineConfig
from gratbench.doctor.finding import Finding, Options
from gratbench.hardware.nvml import LocalCard, choice_fault, driver_fault, local_card, local_cards
from gratbench.metrics.spec import GIB
from gratbench.verdicts.roof import lowered_power, slow_driver


def check(options: Options) -> Iterator[Finding]:
    if card := local_card():
        yield from (_identity(card), _driver(card), _other_users(card), _power(card))
    elif fault := choice_fault() or driver_fault():
        yield Finding.of("card", "fail", fault)
    else:
        remedy = "if there is one, install its driver; a container needs `--gpus all`, a SLURM job `--gpus 1`"
        yield Finding("card", "skipped", "NVML sees no GPU, so runs take profile=cpu", remedy)


def _identity(card: LocalCard) -> Finding:
    memory = f"{card.memory_bytes / GIB:.1f} GiB" if card.memory_bytes else None
    detail = ", ".join(filter(None, (card.name, card.capability, memory)))
    if (count := len(local_cards())) > 1:
        detail += f"; index {card.index} among {count} cards, and CUDA_VISIBLE_DEVICES chooses another"
    return Finding("card", "ok", detail)


def _driver(card: LocalCard) -> Finding:
    if fault := slow_driver(card):
        return Finding.of("driver", "warn", fault)
    return Finding("driver", "ok", f"{card.driver}, for CUDA {card.driver_cuda}")


def _other_users(card: LocalCard) -> Finding:
    name, pids, used = "other users", card.compute_pids(), card.used_bytes()
    listed = f"pid {', '.join(map(str, sorted(pids)))}" if pids else "no compute process is listed"
    detail = listed if used is None else f"{listed}; {used / GIB:.1f} GiB in use"
    share = EngineConfig().gpu_memory_utilization
    if used and card.memory_bytes and used > (1 - share) * card.memory_bytes:
        detail += f", so an engine cannot take {share:.0%} of the card"
        remedy = "stop what holds it (see `nvidia-smi`), or lower engine.gpu_memory_utilization"
        return Finding(name, "fail", detail, remedy)
    if pids:
        return Finding(name, "warn", detail, "stop them: a job is invalid if another process works beside it")
    if pids is None:
        return Finding(name, "skipped", "NVML lists no processes here", "make sure that nothing else runs")
    return Finding(name, "ok", detail)


def _power(card: LocalCard) -> Finding:
    if fault := lowered_power(card):
        return Finding.of("power limit", "warn", fault)
    limit, default = card.power_limit_w, card.default_power_limit_w
    if limit is None or default is None:
        return Finding("power limit", "skipped", "NVML does not give both the limit and its default")
    return Finding("power limit", "ok", f"{limit:.0f} W, of a default {default:.0f} W")
