"""Expands overrides and an experiment into one typed Config for each job.

Overrides are held as Axes, which map each dotted key to the list of values that it is swept over. A group
here is a Hydra config group: a key such as `model`, whose value names a file in conf/.
"""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gratbench.arguments.overrides import GROUPS, MOST_JOBS, Axes, options, read_overrides
from gratbench.config import UNKNOWN_PRECISION, Config, SweepKeys
from gratbench.config.precisions import PRECISIONS
from gratbench.engines.layout_keys import settle_layout
from gratbench.engines.registry import engine_named, engine_reading
from gratbench.engines.speculation_keys import settle_speculation
from gratbench.errors import BadInput, first_line, suggestion
from gratbench.models.source import canonical, preset_checkpoints, presets
from gratbench.paths import CONF
from gratbench.private.keys import hide_private_text, refuse_passwords
from gratbench.record import flatten
from gratbench.remembering import remembered
from gratbench.runner.data_choice import settle_data
from gratbench.runner.device import detect_profile
from gratbench.runner.experiment import Experiment, load_experiment
from gratbench.runner.keys import refuse_secrets, require_decoded, set_key
from gratbench.runner.link_cards import settle_link_cards
from gratbench.runner.point_size import (
    DURATION,
    make_full_sized,
    refuse_unused_duration,
    settle_size,
    with_one_size,
    without_the_other_size,
)
from gratbench.runner.spelling import settle_spelling
from gratbench.stages.registry import Schema

# `ab` may stop once it has shown that the sides differ by less than the tolerance.
# With the usual 10% for latency, `ab` could stop on "the same" before it had shown a slowdown of 5%.
_AB_DEFAULTS: Axes = {"starts": [20], "tolerance.latency": [0.05]}
# For each of these groups, the key that choosing one of its files sets.
_SET_BY_GROUP = {"model": "model.id", "engine": "engine.name", "launcher": "launcher.name"}


def compose_jobs(command_line: Axes, defaults: Axes | None = None, natural: bool = False) -> list[Config]:
    """Returns a config for each job.

    Later layers win: conf/, `defaults`, the experiment's overlay, its grid, a point, the command line.
    If `natural`, a job whose data the user did not choose gets serving.dataset=natural.
    """
    given = {key: values for key, values in command_line.items() if key != "experiment"}
    experiments = []
    for name in command_line.get("experiment", [None]):
        experiment = _experiment(str(name), given) if name else Experiment()
        experiments.append(replace(experiment, overlay=(defaults or {}) | experiment.overlay))
    configs = compose_experiments(experiments, given, natural)
    if any(given.get(DURATION, [])):
        refuse_unused_duration(configs)
    return configs


def compose_side(shared: Axes, flag: str, overrides: Sequence[str], natural: bool = False) -> list[Config]:
    """Returns the configs of one side of `ab`. `flag` is --a or --b."""
    side = read_overrides(overrides, multirun=True)
    sweep_keys = [sweep_key.name for sweep_key in fields(SweepKeys)]
    for key, values in side.items():
        if len(values) > 1:
            raise BadInput(f"{flag} {key} has {len(values)} values: give one, or quote a text with commas")
        if key.partition(".")[0] in sweep_keys:
            raise BadInput(f"{flag} {key}: it holds for both sides, so give it before --a and --b")
    if "baseline" in shared and shared["baseline"] != [None]:
        raise BadInput("baseline: ab compares B with A, and with no pin")
    return compose_jobs(shared | side, _AB_DEFAULTS, natural)


def _experiment(name: str, given: Axes) -> Experiment:
    """Loads an experiment, or its smaller `on_cpu` version if every job would run on this machine's CPU."""
    experiment = load_experiment(name)
    asked_profiles = given.get("profile", ["auto"])
    is_for_endpoint = ("engine.url" in given or "engine.urls" in given) and asked_profiles == ["auto"]
    if not experiment.on_cpu or is_for_endpoint:
        return experiment
    launchers = given.get("launcher") or ["direct"]
    profiles = {_profile(str(asked), launchers[0]) for asked in asked_profiles}
    return load_experiment(experiment.on_cpu) if profiles == {"cpu"} else experiment


def _profile(asked: str, launcher: str) -> str:
    """Returns the profile that was asked for, with `auto` resolved to gpu or cpu."""
    if asked != "auto":
        return asked
    if launcher == "slurm":  # a login node has no card, even if the compute nodes have cards
        return "gpu"
    return detect_profile()


def compose_experiments(experiments: list[Experiment], given: Axes, natural: bool = False) -> list[Config]:
    """Returns a config for each combination of values, at each point of each experiment."""
    grids = []
    for experiment in experiments:
        grids += [_layered(experiment.overlay, experiment.grid, point, given) for point in experiment.points]
    _require_few_jobs(grids)
    configs = []
    for grid in grids:
        for values in itertools.product(*grid.values()):
            configs.append(_compose(dict(zip(grid, values, strict=True)), natural))
    settle_link_cards(configs)
    return configs


def _require_few_jobs(grids: list[Axes]) -> None:
    jobs = 0
    swept = []
    for grid in grids:
        jobs += math.prod(len(values) for values in grid.values())
        swept += [key for key, values in grid.items() if len(values) > 1]
    if jobs > MOST_JOBS:
        keys = ", ".join(dict.fromkeys(swept)) or "points"
        raise BadInput(f"the sweep over {keys} is past the limit of {MOST_JOBS:,} jobs")


def _layered(*layers: Axes) -> Axes:
    """Merges the layers. A later `model=` also takes the place of an earlier `model.id=`, and so on."""
    merged: Axes = {}
    for layer in layers:
        for group in _SET_BY_GROUP.keys() & layer.keys():
            merged.pop(_SET_BY_GROUP[group], None)
        merged |= layer
    return with_one_size(merged, layers)


def _compose(choice: dict[str, Any], natural: bool) -> Config:
    """Returns the config of one job, given one value for each overridden key."""
    values = flatten(choice)
    refuse_secrets(values)
    given = set(values)
    groups = _take_groups(values)
    launcher = values.get("launcher.name") or groups.get("launcher", "direct")
    asked_profile = groups.get("profile", "auto")
    groups["profile"] = _profile(asked_profile, launcher)
    config = _typed_config(groups, values)
    refuse_passwords(config)
    settle_spelling(config)
    require_decoded(config)
    hide_private_text(config)
    # The engine adapts the config to itself. If the user named no engine, one that can read the model is
    # then chosen.
    engine_named(config.engine.name).settle(config, given)
    if not given & {"engine", "engine.name"}:
        config.engine.name = engine_reading(config, "precision" not in given).name
    if asked_profile == "auto" and not engine_named(config.engine.name).uses_device:
        make_full_sized(config, given)
    settle_layout(config)
    settle_speculation(config)
    settle_data(config, given, natural)
    settle_size(config, given)
    return config


def _take_groups(values: dict[str, Any]) -> dict[str, str]:
    """Removes from `values` the choices that name a file in conf/, and returns them."""
    groups = {group: str(values.pop(group)) for group in GROUPS if group in values}
    model = groups.get("model")
    if model and model not in presets() and ("/" in model or Path(model).exists()):
        values.setdefault("model.id", groups.pop("model"))
    # Only the usual precisions have a file in conf/. A pin may also hold UNKNOWN_PRECISION.
    precisions_without_file = {*PRECISIONS, UNKNOWN_PRECISION}.difference(options("precision"))
    if groups.get("precision") in precisions_without_file:
        values["precision"] = groups.pop("precision")
    for group, option in groups.items():
        if option not in options(group):
            known = PRECISIONS if group == "precision" else options(group)
            raise BadInput(f"{group}={option}: no such {group}; {suggestion(option, known)}")
    return groups


def _typed_config(groups: dict[str, str], values: dict[str, Any]) -> Config:
    """Returns the groups' defaults, with the values set over them."""
    tree = copy.deepcopy(_defaults(tuple(sorted(groups.items()))))
    if "model.id" in values:  # a preset's checkpoints apply only to the preset's own model id
        set_key(tree, "model.id", values["model.id"])
        tree.model.checkpoints = preset_checkpoints(canonical(str(values["model.id"])))
    for key, value in without_the_other_size(values).items():
        set_key(tree, key, value)
    try:
        return cast(Config, OmegaConf.to_object(tree))
    except OmegaConfBaseException as error:
        raise BadInput(f"{error.full_key}: {first_line(error)}") from None


@remembered
def _defaults(groups: tuple[tuple[str, str], ...]) -> DictConfig:
    """Returns what conf/ gives for these groups. It is cached, as Hydra takes a tenth of a second."""
    ConfigStore.instance().store(name="schema", node=Schema)
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            return compose("config", [f"{group}={option}" for group, option in groups])
    except (HydraException, OmegaConfBaseException) as error:
        raise BadInput(f"{CONF}: {first_line(error)}") from None
