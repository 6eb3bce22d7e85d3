"""A comparison in a sentence or two: the one that `ab` ends on, and the verdict against a pin."""

from gratbench.baseline.changes import Change
from gratbench.baseline.compare import FAILED_GATE, Comparison, Pair
from gratbench.formatting import counted, number

_MOST_NAMED = 3
_TIMES = {"mean_tpot_ms": "per token", "mean_ttft_ms": "to the first token"}
_NAMES = {
    "mean_tpot_ms": "TPOT",
    "output_throughput": "throughput",
    "tokens_per_s": "training speed",
    "mean_ttft_ms": "TTFT",
    "request_goodput": "goodput",
    "slo_attainment": "share of requests within the limits",
    "sustainable_rate": "sustainable rate",
    "accepted": "count of accepted answers",
    **dict.fromkeys(("peak_device_gib", "peak_allocated_gib", "peak_resident_gib"), "peak memory"),
}
_FIRST = ("regressed", "improved", "inconclusive", "same")


def answer(comparison: Comparison) -> str:
    unmet = [f"As for B, {gate.reason.rstrip('.')}." for gate in comparison.other_failed_gates[:1]]
    return " ".join([_b_against_a(comparison), *unmet])


def _b_against_a(comparison: Comparison) -> str:
    after = f"after {counted(comparison.pairs or 0, 'pair')}"
    if comparison.verdict == "failed":
        failure = comparison.failures[0]
        if failure.reason.startswith(FAILED_GATE):
            return f"B is worse {after}: {failure.reason.rstrip('.')}."
        return f"There is no answer {after}, because of {failure.name} ({failure.reason.rstrip('.')})."
    if comparison.verdict == "unmatched":
        return "There is no answer, as A and B have no gated metric in common."
    gated = comparison.gated
    if comparison.verdict == "inconclusive":  # the question is speed, so less memory is no answer
        gated = [one for one in gated if (one[1].verdict, _name(one[1])) != ("improved", "peak memory")]
    pair, change = min(gated, key=lambda one: _rank(one[1]))
    where = _where(pair, comparison)
    if change.verdict == "same":
        return f"B is the same as A on every gated metric, with {_seen(change)}{where}, {after}."
    if change.verdict == "inconclusive":
        leaning = f", which leans towards {change.leans}" if change.leans else ""
        return f"There is no clear answer {after}: B has {_seen(change)}{where}{leaning}."
    undecided = dict.fromkeys(_name(one) for _, one in comparison.gated if one.verdict == "inconclusive")
    rest = f", but its {' and '.join(undecided)} could still be worse" if undecided else ""
    return f"{_shown(change)}{where}, {after}{rest if change.verdict == 'improved' else ''}."


def verdict(comparison: Comparison, baseline: str | None = None) -> str:
    """With the largest change of each metric that decided it. `baseline` is another name for the pin."""
    if comparison.pairs is not None:
        return answer(comparison)
    opening = f"Verdict: {comparison.verdict} against {baseline or comparison.baseline}."
    if comparison.verdict == "failed":
        failure = comparison.failures[0]
        return f"{opening} The cause is {failure.name} ({failure.reason.rstrip('.')})."
    if comparison.verdict == "unmatched":
        return f"{opening} No gated metric could be compared, so this is not a pass."
    deciding = [one for one in comparison.gated if one[1].verdict == comparison.verdict]
    largest: dict[str, tuple[Pair, Change]] = {}
    for pair, change in sorted(deciding, key=lambda one: (_rank(one[1]), -abs(one[1].change or 0))):
        largest.setdefault(change.metric, (pair, change))
    if comparison.verdict == "same":
        most = max(largest.values(), key=lambda one: abs(one[1].change or 0))
        return f"{opening} Every gated metric is within its tolerance. {_moved(*most)} No change is larger."
    shown = [_moved(*one) for one in largest.values()][:_MOST_NAMED]
    rest = len(deciding) - len(shown)
    more = [f"That verdict holds for {counted(rest, 'more gated figure')}."] if rest else []
    return " ".join([opening, *shown, *more])


def _moved(pair: Pair, change: Change) -> str:
    before, after = ("unknown" if one is None else number(one) for one in (change.baseline, change.value))
    size = "" if change.change is None else f" ({change.change:+z.1%})"
    name = f"{_NAMES[change.metric]} ({change.metric})" if change.metric in _NAMES else change.metric
    return f"In {pair.name}, the {name} went from {before} to {after} {change.unit}{size}."


def _rank(change: Change) -> tuple[int, bool, int]:
    return (
        _FIRST.index(str(change.verdict)),
        change.leans != "regressed",
        [*_NAMES, change.metric].index(change.metric),
    )


def _name(change: Change) -> str:
    return _NAMES.get(change.metric, change.metric)


def _shown(change: Change) -> str:
    if change.change is None:
        return f"B's {_name(change)} is {change.value:.3g} {change.unit} where A's is 0"
    size, rose = f"{abs(change.change):.1%}", change.change > 0
    ends = " ({:.1%} to {:.1%})".format(*sorted(map(abs, change.interval))) if change.interval else ""
    if change.metric in _TIMES:
        return f"B is {size} {'slower' if rose else 'faster'} {_TIMES[change.metric]}{ends}"
    return f"B's {_name(change)} is {size} {'higher' if rose else 'lower'}{ends}"


def _seen(change: Change) -> str:
    if change.change is None:
        return f"no figure for the change in {_name(change)} ({change.note})"
    ends = " ({:+z.1%} to {:+z.1%})".format(*change.interval) if change.interval else ""
    return f"a change of {change.change:+z.1%} in {_name(change)}{ends}"


def _where(pair: Pair, comparison: Comparison) -> str:
    return f" in {pair.name.replace(' B: ', ' ', 1)}" if len(comparison.points) > 1 else ""
