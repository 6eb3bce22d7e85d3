"""What a tuning will search. It is checked before the first start, and kept in search.json for `resume`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import msgspec

from gratbench.config import MOST_SEED, Config
from gratbench.config.tunable import Edit, Tunable
from gratbench.engines.command import refuse_labels_without_effect
from gratbench.errors import BadInput, JobFailed, first_line
from gratbench.project import project_of
from gratbench.record import write_json
from gratbench.runner.plan import Job, Plan, make_plan
from gratbench.runner.tune.edits import edited
from gratbench.runner.tune.guess import guess
from gratbench.runner.tune.request import Request
from gratbench.runner.tune.settings import Flags, gather, why_no_speculation
from gratbench.stages.fidelity import Fidelity
from gratbench.stages.fitting import WILL_NOT_FIT
from gratbench.stages.on_engine import OnEngine
from gratbench.stages.under_load import UnderLoad
from gratbench.tuning.goal import Goal
from gratbench.tuning.procedure import Budget
from gratbench.tuning.proof import draw_of
from gratbench.tuning.space import Candidate, Change, Setting, Space

SEARCH_FILE = "search.json"
_NO_ANSWERS = "random weights give no answers to check, and it must pass the fidelity gate"
_UNCHECKED = "Its effect on the answers was not checked, as the weights are random."


@dataclass(frozen=True)
class SearchPlan:
    goal: Goal
    minutes: float
    settings: list[Setting]
    edits: dict[str, dict[str, Edit]]  # by setting, and then by value
    guess: dict[str, str] = field(default_factory=dict)  # where the predictor points
    left_out: dict[str, str] = field(default_factory=dict)  # why, by setting or value

    @property
    def space(self) -> Space:
        return Space(tuple(self.settings), frozenset(map(Change._make, self.guess.items())))

    def settings_of(self, candidate: Candidate) -> dict[str, str]:
        return dict(self.space.changes_of(candidate))

    def config_of(self, own: Config, candidate: Candidate) -> Config:
        changes = self.space.changes_of(candidate)
        return edited(own, [self.edits[change.setting][change.value] for change in changes])

    def save(self, folder: Path) -> None:
        write_json(folder / SEARCH_FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / SEARCH_FILE
        try:
            document: Any = project_of(folder).located(json.loads(path.read_bytes()))
            return msgspec.convert(document, cls, strict=False)
        except (OSError, ValueError, msgspec.ValidationError) as error:
            raise BadInput(f"{path}: {first_line(error)}") from None


def plan_search(request: Request, flags: Flags, minutes: float, own_plan: Plan) -> SearchPlan:
    """Checks every value on top of the user's settings, and leaves out those that cannot run."""
    own = request.own
    stage = job_of(own_plan).stage
    left_out: dict[str, str] = {}
    tunables = []
    for place, tunable in enumerate(gather(request, flags, stage)):
        is_named = bool(flags) or place < len(request.alternatives)
        tunable = _with_checkable_answers(tunable, own)
        if tunable.why_not:
            left_out[tunable.name] = tunable.why_not
            continue
        values = []
        for value in tunable.values:
            if value == tunable.own:
                continue
            if why := _why_left_out(tunable, value, own, own_plan, is_named):
                left_out[f"{tunable.name}={value}"] = why
            else:
                values.append(value)
        if values:
            tunables.append(replace(tunable, values=values))
    if not tunables:
        raise BadInput(_nothing_to_search(own, left_out))
    if any(tunable.effect != "speed" for tunable in tunables):
        _check_fidelity_stage(own, own_plan.only_shown)
    if request.goal.rate and own.serving.dataset != "synthetic":
        _check_rows_of_draws(own, minutes, own_plan.only_shown)
    tunables, start = guess(tunables, own, request.goal)
    settings = [Setting(one.name, one.own, tuple(one.values), one.effect, one.note) for one in tunables]
    edits = {one.name: {value: one.edit(value) for value in one.values} for one in tunables}
    goal = request.goal
    if isinstance(stage, UnderLoad):
        goal = replace(goal, counts_conversations=stage.workload.counts_conversations)
    return SearchPlan(goal, minutes, settings, edits, start, left_out)


def job_of(plan: Plan) -> Job:
    """Returns the one job of a trial's plan."""
    (job,) = plan.jobs
    return job


def _with_checkable_answers(tunable: Tunable, own: Config) -> Tunable:
    """Adapts a setting to random weights, on which the fidelity gate cannot run."""
    if own.model.weights != "random":
        return tunable
    if tunable.effect == "answers":
        return replace(tunable, why_not=_NO_ANSWERS)
    if tunable.effect == "unknown":
        return replace(tunable, effect="speed", note=_UNCHECKED)
    return tunable


def _why_left_out(tunable: Tunable, value: str, own: Config, own_plan: Plan, is_named: bool) -> str | None:
    """Says why a value cannot run. A value that the user named is refused instead, if it is a mistake."""
    config = None
    try:
        config = edited(own, [tunable.edit(value)])
        plan = make_plan([config], own_plan.only_shown)
        stages = (job_of(own_plan).stage, job_of(plan).stage)
        refuse_labels_without_effect([stage.backend for stage in stages if isinstance(stage, OnEngine)])
        return why_ruled_out(plan, own_plan)
    except BadInput as error:
        kind = type(job_of(own_plan).stage)
        does_not_exist = config is not None and kind.of(config).impossible()
        if is_named and not does_not_exist:
            raise type(error)(f"{tunable.name}: {error}") from None
        return str(error)


def why_ruled_out(plan: Plan, own_plan: Plan) -> str | None:
    """Says why a candidate's plan is not worth a start, beside the plan of the user's own settings."""
    job = job_of(plan)
    if job.early_failure:
        return str(job.early_failure)
    # If the user's own settings run although they are said not to fit, the estimate does not hold here.
    if not _misfits(own_plan) and (misfits := _misfits(plan)):
        return misfits[0]
    stage = job.stage
    own_stage = job_of(own_plan).stage
    if isinstance(stage, UnderLoad) and isinstance(own_stage, OnEngine):
        description = stage.backend.description
        if description.speculation and not own_stage.backend.description.speculation:
            return why_no_speculation(stage)
        sequences, tokens = description.max_sequences, description.max_batched_tokens
        if sequences and tokens and sequences > tokens:
            return f"a step of {tokens:,} tokens has no room for {sequences:,} sequences"
    return None


def _misfits(plan: Plan) -> list[str]:
    job = job_of(plan)
    opening = f"{job.stage.name} {job.variant}: "
    return [warning.removeprefix(opening) for warning in plan.warnings if WILL_NOT_FIT in warning]


def fidelity_config(config: Config) -> Config:
    return replace(config, stages=[Fidelity.name])


def _check_fidelity_stage(own: Config, only_shown: bool) -> None:
    job = job_of(make_plan([fidelity_config(own)], only_shown))
    if job.early_failure:
        raise JobFailed(f"the fidelity gate cannot run: {job.early_failure}")


def with_draw(config: Config, draw: int) -> Config:
    """Returns the config with the seed of this draw of the arrivals."""
    return replace(config, seed=(config.seed + draw) % (MOST_SEED + 1))


def _check_rows_of_draws(own: Config, minutes: float, only_shown: bool) -> None:
    """Each seed also takes its own sample of a large dataset, which may hold a row that is refused."""
    last_draw = draw_of(Budget.of(minutes).most_pairs)
    for draw in range(1, last_draw + 1):
        make_plan([with_draw(own, draw)], only_shown)


def _nothing_to_search(own: Config, left_out: dict[str, str]) -> str:
    reasons: Sequence[str] = [f"{name}: {why}" for name, why in left_out.items()]
    because = f" ({reasons[0]})" if reasons else ""
    example = "training.batch=2,4" if own.stages == ["training"] else "precision=bf16,fp8"
    return (
        f"tune has nothing to try beside your settings{because}. "
        f"Name other values with --flag NAME=V1,V2, or give a key several, as in {example}"
    )
