"""Draws the figures and the sentences of the answer from a finished search and its proof."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from gratbench.formatting import counted, number
from gratbench.metrics import Unknown
from gratbench.tuning.answer import Gain, Worth
from gratbench.tuning.belief import Belief, Observation
from gratbench.tuning.bench import Reading
from gratbench.tuning.drift import Drift, measured_drift
from gratbench.tuning.goal import Goal
from gratbench.tuning.procedure import Outcome
from gratbench.tuning.proof import Proof
from gratbench.tuning.search import Search, exact_figures
from gratbench.tuning.space import OWN, Candidate, Change, Setting
from gratbench.verdicts.regression import CONFIDENCE, FALSE_ALARMS, FEWEST_PAIRS

_UNKNOWN_DRIFT = Unknown("too few starts were repeated to measure the noise between starts")
_FROM_ZERO = Unknown(
    "your settings did not hold the limits, so their figure is 0 and a gain has no percentage"
)


def gain_of(proof: Proof) -> Gain:
    judgement = proof.judgement
    assert judgement
    pairs = len(proof.pairs)
    if judgement.interval is None or not all(pair.own.figure for pair in proof.pairs):
        return Gain(None, None, None, CONFIDENCE, pairs, _FROM_ZERO.reason)
    low, high = judgement.interval
    return Gain(judgement.change, low, high, CONFIDENCE, pairs)


def most_missed(outcome: Outcome, goal: Goal) -> float | Unknown:
    """Returns the largest gain that a tried candidate could have, or why that has no bound.

    The candidate of the proof is bounded by its pairs, and each other one by its trials in the search.
    """
    search = outcome.search
    proof = outcome.result if isinstance(outcome.result, Proof) else None
    own_figures = _own_figures(outcome)
    if not all(own_figures):
        return _FROM_ZERO
    most_possible = _most_possible_gain(outcome, goal)
    if outcome.result == "at_ceiling" and most_possible < math.inf:
        return most_possible
    if not search.usable:
        return Unknown("no candidate that can be used gave a figure")
    drift = measured_drift(exact_figures(outcome.trials))
    if drift is None:
        return _UNKNOWN_DRIFT
    # The ceiling is exact, but the figure of the user's settings may lie below its mean.
    own_margin = drift.deviations * drift.size / math.sqrt(len(own_figures))
    bound_of_any = (1 + most_possible) * math.exp(own_margin) - 1
    if proof and _has_other_arrivals(proof):  # only the search's trials had the same arrivals
        own_figures = [figure for candidate, figure in exact_figures(search.trials) if candidate == OWN]
    bounds = {
        candidate: min(_bound(search, candidate, own_figures, drift), bound_of_any)
        for candidate in search.usable
    }
    if proof and proof.judgement:
        bounds[proof.candidate] = gain_of(proof).high or 0
    return max(0.0, *bounds.values())


def _own_readings(outcome: Outcome) -> list[Reading]:
    return [trial.reading for trial in outcome.trials if trial.candidate == OWN]


def _own_figures(outcome: Outcome) -> list[float]:
    return [reading.figure for reading in _own_readings(outcome) if reading.figure is not None]


def _most_possible_gain(outcome: Outcome, goal: Goal) -> float:
    """Returns the gain in goodput if every request met the limits. The other figures have no such limit."""
    attainments = [reading.attainment for reading in _own_readings(outcome) if reading.attainment]
    if not goal.rate or not attainments:
        return math.inf
    return 1 / fmean(attainments) - 1


def _bound(search: Search, candidate: Candidate, own_figures: list[float], drift: Drift) -> float:
    """Returns the upper end of the interval of a candidate's gain, by its trials in the search."""
    trials = sum(trial.candidate == candidate for trial in search.trials)
    margin = drift.deviations * drift.size * math.sqrt(1 / trials + 1 / len(own_figures))
    return (search.figure_of(candidate) or 0) / fmean(own_figures) * math.exp(margin) - 1


def worth_of_values(outcome: Outcome) -> Iterator[Worth]:
    """Yields each value's estimated worth, with the other settings as in the search's best candidate."""
    search = outcome.search
    best = outcome.winner or search.leader()
    measured = _comparable_figures(outcome)
    # The doubted belief, as the other would show an effect that it cannot see as almost exactly 0.
    belief = Belief(search.space, measured).doubted(noise_too=False) if measured else None
    drift = measured_drift(exact_figures(outcome.trials))
    for setting in search.space.settings:
        with_figures = {setting.value_in(observation.candidate) for observation in measured}
        for value in setting.others:
            worth = Worth(setting.name, setting.own, value, Change(setting.name, value) in outcome.winner)
            if belief and value in with_figures and setting.own in with_figures:
                before = setting.set_in(best, setting.own)
                after = setting.set_in(best, value)
                yield _estimated(worth, belief, drift, before, after)
            else:
                yield replace(worth, reason=_why_unknown(search, setting, value))


def _comparable_figures(outcome: Outcome) -> list[Observation]:
    """Returns the trials' figures, without the luck of the pairs' own arrivals.

    Otherwise, hard arrivals in the search would count against every value that ran only there. So such a pair
    says only how the user's settings stand to the candidate's figure in the search.
    """
    proof = outcome.result
    if not isinstance(proof, Proof) or not _has_other_arrivals(proof):
        return exact_figures(outcome.trials)
    figures = exact_figures(outcome.search.trials)
    in_search = outcome.search.figure_of(proof.candidate)
    for pair in proof.pairs:
        if in_search and pair.own.figure and pair.candidate.figure:
            figures.append(Observation(OWN, in_search * pair.own.figure / pair.candidate.figure))
    return figures


def _has_other_arrivals(proof: Proof) -> bool:
    return any(pair.own.rests_on_arrivals for pair in proof.pairs)


def _estimated(
    worth: Worth, belief: Belief, drift: Drift | None, before: Candidate, after: Candidate
) -> Worth:
    forecast = belief.forecast([before, after])
    shift = forecast.means[1] - forecast.means[0]
    if drift is None:  # the belief's noise is then an assumption, which cannot carry an interval
        return replace(worth, change=math.expm1(shift), reason=_UNKNOWN_DRIFT.reason)
    variance = forecast.covariance.trace() - 2 * forecast.covariance[0, 1]
    # The belief leans towards a quiet machine, so its interval is widened where the starts were noisier.
    widening = max(1, drift.size / belief.noise)
    margin = drift.deviations * widening * math.sqrt(max(variance, 0))
    low = math.expm1(shift - margin)
    high = math.expm1(shift + margin)
    return replace(worth, change=math.expm1(shift), low=low, high=high)


def _why_unknown(search: Search, setting: Setting, value: str) -> str:
    readings = [trial.reading for trial in search.trials if setting.value_in(trial.candidate) == value]
    if not readings:
        return "not tried" if value in search.untried(setting) else "not tried, as it lies beyond a loser"
    if all(reading.figure is None for reading in readings):
        return "it failed"
    if any(reading.is_upper_bound for reading in readings):
        return "dropped early, as a clear loser"
    if any(reading.figure for reading in readings):
        return f"no trial with {setting.name}={setting.own} held the limits"
    return "it did not hold the limits"


def summary(outcome: Outcome, goal: Goal, minutes: float) -> str:
    """Returns the verdict in words."""
    result = outcome.result
    if isinstance(result, Proof) and result.is_won:
        return _improved(result, goal)
    sentences = ["Keep your settings.", _why_kept(outcome, goal, minutes)]
    missed = most_missed(outcome, goal)
    if missed == _UNKNOWN_DRIFT:
        sentences.append(
            f"How much could have been missed is unknown, as {_UNKNOWN_DRIFT.reason}. "
            "`gratbench ab` can test a close candidate against your settings."
        )
    elif missed == _FROM_ZERO and outcome.search.usable:
        sentences.append("How much could have been missed is unknown, as a start of your settings gave 0.")
    elif not isinstance(missed, Unknown) and result != "at_ceiling":
        sentences.append(
            f"The most that could have been missed among the settings tried is {share(missed)}, "
            f"which is the upper end of a {CONFIDENCE:.0%} interval."
        )
    return " ".join(sentences)


def _improved(proof: Proof, goal: Goal) -> str:
    gain = gain_of(proof)
    pairs = f"{counted(gain.pairs, 'fresh pair')} of starts"
    if gain.value is None:
        after = number(fmean(pair.candidate.figure or 0 for pair in proof.pairs))
        failing = sum(not pair.own.figure for pair in proof.pairs)
        return (
            f"Improved: {goal.name} is {after} {goal.unit} in {pairs}. "
            f"With your settings it was 0 in {failing} of them, so the gain has no percentage."
        )
    change = f"{share(abs(gain.value))} {'higher' if gain.value > 0 else 'lower'}"
    proved = f"{goal.name} is {change} ({interval(gain)}), in {pairs}"
    if all(pair.own.misses_limits for pair in proof.pairs):
        return f"Improved: these settings hold the limits, which yours miss, and {proved}."
    return f"Improved: {proved}."


def _why_kept(outcome: Outcome, goal: Goal, minutes: float) -> str:
    result = outcome.result
    search = outcome.search
    others = {trial.candidate for trial in search.trials} - {OWN}
    tried = counted(len(others), "candidate")
    if result == "at_ceiling":
        if goal.metric == "sustainable_rate":
            return "They already hold capacity.max_rate, which is the highest rate that is tried."
        attainments = [reading.attainment or 0 for reading in _own_readings(outcome)]
        held = f"for {fmean(attainments):.1%} of the requests in {counted(len(attainments), 'start')}"
        return f"They already hold your limits at this rate, {held}."
    if not others:
        return f"No candidate was tried. {_more_time(outcome, minutes)}"
    if all(search.figure_of(candidate) is None for candidate in others):
        return "No candidate gave a figure to compare with yours. Each trial says why."
    if result == "none_holds":
        return f"No usable settings held your limits, with {tried} tried: lower the load, or loosen them."
    if result == "no_lead":
        no_lead = f"With {tried} tried, {_why_no_lead(outcome)}."
        return f"{no_lead} {_more_time(outcome, minutes)}" if search.has_untried_values else no_lead
    if isinstance(result, Proof) and result.judgement:
        return _why_not_proved(result, outcome, minutes)
    label = search.space.label(search.leader())
    return (
        f"{label} was ahead in the search, but no time was left to prove it. {_more_time(outcome, minutes)}"
    )


def _why_not_proved(proof: Proof, outcome: Outcome, minutes: float) -> str:
    gain = gain_of(proof)
    best = f"The best candidate, {outcome.search.space.label(proof.candidate)},"
    pairs = counted(gain.pairs, "fresh pair")
    measured = "" if gain.value is None else f": {gain.value:+.1%} ({interval(gain)})"
    if not proof.is_promising:
        return f"{best} showed no gain in {pairs}{measured}."
    ahead = f"all {pairs}"
    if proof.pairs_ahead < gain.pairs:
        ahead = f"{proof.pairs_ahead} of {pairs}, and behind in none"
    return (
        f"{best} was ahead in {ahead}{measured}. That is no proof, which takes "
        f"{1 - FALSE_ALARMS:.0%} confidence. {_more_time(outcome, minutes)}"
    )


def _why_no_lead(outcome: Outcome) -> str:
    search = outcome.search
    figures = [search.figure_of(candidate) or 0 for candidate in search.usable]
    if not figures:
        return "none can be used"
    if max(figures) <= fmean(_own_figures(outcome)):
        return "none that can be used measured higher than your settings"
    return "none that can be used was far enough ahead to be worth a proof"


def _more_time(outcome: Outcome, minutes: float) -> str:
    values = sum(len(setting.others) for setting in outcome.search.space.settings)
    # One start for the user's settings and for each value, and a proof of twice the fewest pairs.
    needed = math.ceil((1 + values + 4 * FEWEST_PAIRS) * outcome.trial_s / 60)
    return f"A trial takes {outcome.trial_s:,.0f} s, so give --minutes {max(needed, math.ceil(2 * minutes))}."


def interval(gain: Gain) -> str:
    return f"{gain.confidence:.0%} interval {gain.low:+.1%} to {gain.high:+.1%}"


def share(value: float) -> str:
    return f"{value:,.1%}"
