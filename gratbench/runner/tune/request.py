"""Reads what the user asks `tune` for: their settings, their load, and the keys with several values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from gratbench.arguments.overrides import Axes, read_overrides
from gratbench.config import Config, SweepKeys
from gratbench.config.rules import check_rules
from gratbench.config.serving import USUAL_DURATION_S
from gratbench.errors import BadInput
from gratbench.runner.compose import compose_jobs
from gratbench.runner.experiment import load_experiment
from gratbench.runner.point_size import DURATION, REQUESTS
from gratbench.stages.capacity import Capacity
from gratbench.stages.registry import STAGES
from gratbench.tuning.goal import Goal
from gratbench.tuning.procedure import times_usual

LONGEST_MINUTES = 7 * 24 * 60
MOST_VALUES = 200  # of all settings together; even a long search tries fewer
_PROBE = "capacity.probe_s"
_SERVING_STAGES = ("serving", "capacity")
_LOAD_KEYS = ("serving.rate", "serving.concurrency", "serving.slo")
# The noise that matters lies between starts, so a trial has fewer repeats than a benchmark.
_REPEATS = {"serving": 3, "capacity": 1, "training": 2}
# A window takes this share of a short budget. With its three windows and its ramp, a trial then takes a
# twenty-fifth.
_WINDOW_SHARE = 0.01
_SHORTEST_WINDOW_S = 2.0
_FEWEST_ARRIVALS = 8  # in a window, or goodput would move in coarse steps


@dataclass(frozen=True)
class Request:
    own: Config  # the user's own settings, sized as a trial
    goal: Goal
    # For each key that has several values, a config for each value after the first.
    alternatives: dict[str, list[Config]]
    warnings: list[str]


def check_minutes(minutes: float) -> None:
    if (
        isinstance(minutes, bool)
        or not isinstance(minutes, int | float)
        or not 0 < minutes <= LONGEST_MINUTES
    ):
        raise BadInput(f"--minutes {minutes}: must be a number above 0, and at most {LONGEST_MINUTES:,}")


def read_request(overrides: Sequence[str], minutes: float, natural: bool = False) -> Request:
    """Composes the user's settings, in which a key with several values has its first.

    With `natural`, natural prompts take the place of random words that the user did not ask for.
    """
    typed = read_overrides(overrides, multirun=True)
    _refuse_keys_of_other_commands(typed)
    swept = {key: values for key, values in typed.items() if len(values) > 1}
    if sum(map(len, swept.values())) > MOST_VALUES:
        raise BadInput(f"{', '.join(swept)}: tune takes at most {MOST_VALUES} values in all")
    firsts = {key: values[:1] for key, values in typed.items()}

    as_typed = compose_jobs({key: values for key, values in firsts.items() if key != DURATION})[0]
    given = _given_keys(firsts)
    goal = _goal(as_typed, given, typed)
    axes = _sized_as_trials(firsts, given, goal, minutes)

    def composed(more: Axes) -> list[Config]:
        return [_without_count(config, goal) for config in compose_jobs(axes | more, natural=natural)]

    own, *of_experiment = composed({})
    if goal.stage == "serving":
        _check_trial_fits(own, minutes)
    alternatives = {
        key: [composed({key: [value]})[0] for value in values[1:]] for key, values in swept.items()
    }
    if of_experiment:
        alternatives["experiment"] = [*alternatives.get("experiment", []), *of_experiment]
    return Request(own, goal, alternatives, _stages_left_out(as_typed, given))


def _refuse_keys_of_other_commands(typed: Axes) -> None:
    if any(typed.get("baseline", [])):
        raise BadInput("baseline: tune compares with your own settings, and with no pin")
    if "starts" in typed:
        raise BadInput("starts: tune chooses its starts to fit --minutes")
    of_sweep = [key.name for key in fields(SweepKeys)]
    for key, values in typed.items():
        if len(values) > 1 and key.partition(".")[0] in (*of_sweep, "stages"):
            raise BadInput(f"{key} belongs to the whole sweep, so it cannot be searched")


def _given_keys(typed: Axes) -> set[str]:
    """Returns the keys that the command line or its experiment sets."""
    given = set(typed)
    for name in filter(None, typed.get("experiment", [])):
        experiment = load_experiment(str(name))
        given.update(experiment.overlay, experiment.grid, *experiment.points)
    return given


def _goal(config: Config, given: set[str], typed: Axes) -> Goal:
    check_rules(SweepKeys(**{key.name: getattr(config, key.name) for key in fields(SweepKeys)}), SweepKeys)
    if config.launcher.name != "direct":
        raise BadInput(f"launcher={config.launcher.name}: tune runs each trial on this machine, in turn")
    if config.launcher.cards:
        raise BadInput("launcher.cards: tune runs its trials in turn, so that none can slow another")
    if _is_for_training(config, given):
        return Goal("tokens_per_s")
    serving = config.serving
    if serving.trace:
        raise BadInput("serving.trace: tune needs a steady load, so give serving.rate or serving.concurrency")
    if any(typed.get(REQUESTS, [])):
        raise BadInput(f"{REQUESTS}: the trials of tune are steady points, which {DURATION} sizes")
    check_rules(serving, serving, "serving.")
    capacity = Capacity.of(config).capacity
    check_rules(capacity, capacity, "capacity.")
    if "stages" in given and "serving" not in config.stages:  # as in the experiment `capacity`
        serving = Capacity.of(config).serving
    return Goal.of_serving(serving, capacity.attainment)


def _is_for_training(config: Config, given: set[str]) -> bool:
    describes_load = any(key.startswith(_LOAD_KEYS) for key in given)
    if "stages" not in given:
        return not describes_load and any(key.startswith("training.") for key in given)
    serves = any(stage in config.stages for stage in _SERVING_STAGES)
    if not serves and "training" not in config.stages:
        raise BadInput("stages: tune takes [serving], [capacity] or [training]")
    return not serves


def _stages_left_out(config: Config, given: set[str]) -> list[str]:
    if "stages" not in given:
        return []
    known = [stage.name for stage in STAGES]
    for name in config.stages:
        if name not in known:
            raise BadInput(f"stages: there is no stage {name}")
    tuned = ("training",) if _is_for_training(config, given) else _SERVING_STAGES
    return [f"tune does not run the {name} stage" for name in config.stages if name not in tuned]


def _sized_as_trials(typed: Axes, given: set[str], goal: Goal, minutes: float) -> Axes:
    """Returns the overrides of a trial. Sizes that the user gave are kept."""
    axes: Axes = {**typed, "stages": [[goal.stage]], "starts": [1], "baseline": [None]}
    repeats = _REPEATS[goal.stage]
    window_s = min(USUAL_DURATION_S, max(_SHORTEST_WINDOW_S, round(_WINDOW_SHARE * 60 * minutes)))
    if goal.rate:
        # No busy spell outlasts a window, and it is in such spells that requests miss their limits. So the
        # windows are joined into one, which a long budget lengthens.
        shortest_s = math.ceil(_FEWEST_ARRIVALS / goal.rate)
        window_s = repeats * max(shortest_s, round(window_s * times_usual(minutes)))
        repeats = 1
    if "repeats" not in given:
        axes["repeats"] = [repeats]
    if goal.stage == "capacity":
        # The user cannot know beforehand which stage tune will run, so a duration sizes the probes too.
        duration = axes.pop(DURATION, None)
        if _PROBE not in given:
            axes[_PROBE] = duration or [window_s]
    elif goal.stage == "serving" and DURATION not in given:
        axes[DURATION] = [window_s]
    return axes


def _check_trial_fits(own: Config, minutes: float) -> None:
    measuring_s = own.repeats * (own.serving.duration_s or 0)
    if measuring_s >= 60 * minutes:
        raise BadInput(
            f"--minutes {minutes:g}: one trial alone measures for {measuring_s:,g} s, so give more minutes, "
            f"or a shorter {DURATION}"
        )


def _without_count(config: Config, goal: Goal) -> Config:
    """Keeps the CPU profile's tiny count of requests from cutting a capacity search's dataset down."""
    if goal.stage != "capacity":
        return config
    return replace(config, serving=replace(config.serving, requests=None, duration_s=USUAL_DURATION_S))
