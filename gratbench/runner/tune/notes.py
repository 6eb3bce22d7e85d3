"""The sentences below the answer's table, which say what the verdict alone would leave out."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from gratbench.config import Config
from gratbench.formatting import number
from gratbench.record import Record
from gratbench.tuning.answer import TrialEntry
from gratbench.tuning.goal import Goal
from gratbench.tuning.procedure import Outcome
from gratbench.tuning.proof import Proof
from gratbench.tuning.search import Search

Means = Mapping[str, float | None]
_LATENCY_NAMES = {"mean_ttft_ms": "TTFT", "mean_tpot_ms": "TPOT"}


def about_the_search(outcome: Outcome, entries: Sequence[TrialEntry]) -> Iterator[str]:
    search = outcome.search
    for setting in search.space.settings:
        value = setting.value_in(outcome.winner)
        if setting.note and value != setting.own:
            yield f"{setting.name}={value}: {setting.note}"
    for entry in entries:
        if entry.phase == "fidelity" and entry.status == "rejected":
            yield f"{entry.label} is not recommended, as it failed the fidelity gate: {entry.reason}."
        elif entry.phase == "fidelity" and entry.status != "ok":
            yield f"The answers of {entry.label} could not be checked: {entry.reason}."
    leader = search.leader()
    if isinstance(outcome.result, Proof) and outcome.result.candidate != leader:
        yield f"{search.space.label(leader)} was ahead in the search, but the time left went to this proof."


def about_untried_values(search: Search, left_out: Collection[str]) -> Iterator[str]:
    """Names the values that a longer budget would try. `left_out` labels the candidates that cannot run."""
    if any(trial.reading.at_ceiling for trial in search.trials):
        return
    leader = search.leader()
    untried = []
    for setting in search.space.settings:
        labels = {
            value: search.space.label(setting.set_in(leader, value)) for value in search.untried(setting)
        }
        if values := [value for value, label in labels.items() if label not in left_out]:
            untried.append(f"{setting.name}={','.join(values)}")
    if untried:
        yield f"Not tried within the budget: {' '.join(untried)}."


def about_an_unproved_candidate(keys: str, means: Means) -> Iterator[str]:
    """Offers a candidate that was ahead, with its latencies, as its gain may have cost one of them."""
    figures = []
    for metric, name in _LATENCY_NAMES.items():
        if (latency := means.get(metric)) is not None:
            figures.append(f"a mean {name} of {number(latency)} ms")
    if figures:
        yield f"In the pairs, that candidate had {' and '.join(figures)}."
    if (attainment := means.get("slo_attainment")) is not None:
        yield f"It met the limits for {attainment:.1%} of the requests."
    yield f"To try that candidate yourself, add {keys}"


def about_missed_limits(whose: str, means: Means, goal: Goal) -> Iterator[str]:
    """At a rate, the best goodput is the answer even if too few requests meet the limits."""
    attainment = means.get("slo_attainment")
    if goal.rate and attainment is not None and not goal.holds_limits(attainment):
        yield (
            f"{whose} do not hold your limits at this rate: {attainment:.1%} of the "
            f"requests met them, and {goal.attainment:.1%} should."
        )


def about_the_load(config: Config, goal: Goal, own_start: Record) -> Iterator[str]:
    """Says for which load the answer holds, as the user may have left much of it at its defaults."""
    prompt = own_start.value("mean_input_len")
    reply = own_start.value("mean_output_len")
    if prompt and reply:
        yield f"The mean request had {prompt:,.0f} tokens in and {reply:,.0f} out."
    if goal.rate and config.serving.arrival != "constant":
        yield (
            f"The busy spells of the arrivals lasted at most {config.serving.duration_s:g} s. Real traffic "
            "has longer ones, in which more requests miss the limits. If the server is near its capacity, "
            "raise serving.duration_s."
        )


def about_replicas(config: Config) -> Iterator[str]:
    if config.stages != ["training"] and config.engine.replicas:
        yield (
            f"The command starts the first of {config.engine.replicas} replicas. Give each of the others a "
            "port of its own, and the next cards in turn, and spread the load over all of them."
        )
