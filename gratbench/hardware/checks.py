"""Whether anything disturbed the card while it was measured, or holds it below the catalogue's figures."""

from collections.abc import Iterator, Mapping, Sequence

from gratbench.errors import Fault
from gratbench.hardware.monitor import OtherUse, OtherUser
from gratbench.hardware.nvml import LocalCard
from gratbench.record import Verdict

_THROTTLED_SHARE = 0.1
_FALLEN_CLOCK = 0.6  # of the highest; dense matmuls at the power cap keep about 0.7
_REMEDIES = {
    "heat": "cooling",
    "hardware slowdown": "cooling and power supply",
    "power brake": "power supply",
}
# Utilization that counts as real use. At an idle card's low clock, a little drawing shows as much.
_BUSY_PROCESS, _BUSY_DESKTOP, _BUSY_IDLE_CARD = 0.01, 0.1, 0.3
_NO_FIGURES = "this card gives no utilization for each process"
# Healthy cards reach these shares. Dense matmuls meet the power limit long before the maker's peak.
_HEALTHY = {"copy_gbps": 0.75, "read_gbps": 0.82}
_HEALTHY_MATMUL = 0.55
_FIRST_FULL_SPEED_DRIVER = {"sm_120": 575}


def sole_user(use: OtherUse, shared_gpu: bool = False) -> Verdict:
    """An idle desktop is normal. Only real use by others makes a Record invalid."""
    if found := _real_use(use):
        if shared_gpu:
            return Verdict("sole_user", "skipped", f"{found}, which shared_gpu=true allows")
        return Verdict("sole_user", "fail", f"{found}: stop it and run again, or set shared_gpu=true")
    if not use.certain:
        return Verdict("sole_user", "skipped", "NVML cannot tell our processes from others here")
    desktop, others = ([user for user in use.users if user.desktop == kind] for kind in (True, False))
    idle = [
        f"{what} ({_pids(users)})" for what, users in (("a desktop", desktop), ("others", others)) if users
    ]
    if not idle:
        return Verdict("sole_user", "pass", "no other process")
    seen = "idled" if use.users[0].busy_share is not None else f"no work of theirs was seen; {_NO_FIGURES}"
    return Verdict("sole_user", "pass", f"{' and '.join(idle)} held memory, but {seen}")


def unwatched_warnings(use: OtherUse) -> list[str]:
    """Unlike a desktop, a compute process is there to work."""
    others = [user for user in use.users if user.busy_share is None and not user.desktop]
    if not others or _real_use(use):
        return []
    return [f"another process held the GPU ({_pids(others)}), and may have worked: {_NO_FIGURES}"]


def _real_use(use: OtherUse) -> str | None:
    def worked(user: OtherUser) -> bool:
        if user.busy_share is not None:
            return user.busy_share >= (_BUSY_DESKTOP if user.desktop else _BUSY_PROCESS)
        return not user.desktop and (user.came_later or use.busy_before is None)  # it may have

    if busy := [user for user in use.users if worked(user)]:
        return f"another process used the GPU ({_pids(busy)})"
    unmeasured = any(user.busy_share is None for user in use.users) or not (use.users or use.certain)
    if unmeasured and (use.busy_before or 0) > _BUSY_IDLE_CARD:
        return f"another process kept the GPU {use.busy_before:.0%} busy before this job reached it"
    return None


def _pids(users: Sequence[OtherUser]) -> str:
    return f"pid {', '.join(str(user.pid) for user in users)}"


def throttle_warnings(card: LocalCard, shares: Mapping[str, float], clock_mhz: float | None) -> Iterator[str]:
    """A healthy card meets its power cap under load, so that alone is only recorded."""
    throttled = {reason: share for reason, share in shares.items() if share >= _THROTTLED_SHARE}
    for reason in sorted(throttled.keys() & _REMEDIES.keys()):
        remedy = f"check its {_REMEDIES[reason]}"
        yield f"the card throttled ({reason}) for {shares[reason]:.0%} of the time: {remedy}"
    if "power cap" in throttled and (fault := lowered_power(card)):
        yield f"the card ran at a lowered power limit: {fault}"
    elif clock_mhz and (highest := card.clock_mhz(highest=True)) and clock_mhz < _FALLEN_CLOCK * highest:
        yield (
            f"the card's clock fell to {clock_mhz:,.0f} MHz under load, of at most {highest:,}: "
            "look for locked clocks, and check its cooling and power supply"
        )


def shortfall_warnings(
    probe: str, share: float, card: LocalCard, throttles: Mapping[str, float]
) -> list[str]:
    if share > 1.02 and probe in _HEALTHY:
        return [f"{probe} is {share:.0%} of the catalogue's figure: is the memory overclocked?"]
    if share >= _HEALTHY.get(probe, _HEALTHY_MATMUL):
        return []
    return [f"{probe} is only {share:.0%} of the catalogue's figure: {_cause(card, throttles)}"]


def slow_driver(card: LocalCard) -> Fault | None:
    needed = _FIRST_FULL_SPEED_DRIVER.get(card.capability or "", 0)
    if int(card.driver.partition(".")[0]) < needed:
        return Fault(f"driver {card.driver} holds this card back", f"install {needed} or newer")
    return None


def lowered_power(card: LocalCard) -> Fault | None:
    limit, default = card.power_limit_w, card.default_power_limit_w
    if limit and default and limit < 0.95 * default:
        return Fault(
            f"the power limit is {limit:.0f} W, of a default {default:.0f} W",
            f"`sudo nvidia-smi -i {card.index} -pl {default:.0f}` restores it",
        )
    return None


def _cause(card: LocalCard, throttles: Mapping[str, float]) -> str:
    if fault := slow_driver(card) or lowered_power(card):
        return str(fault)
    if reasons := sorted(throttles.keys() - {"power cap"}):  # every probe meets the cap
        return f"the card throttled ({', '.join(reasons)}); check its cooling and power supply"
    return "neither driver, power limit nor throttling explains it; look for locked clocks or a shared card"
