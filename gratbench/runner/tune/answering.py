"""Puts the answer together: the gain, the command to paste, and the experiment file that repeats it."""

import shlex
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from statistics import fmean

import yaml

from gratbench.config import Config, SweepKeys
from gratbench.engines.launched import LaunchedEngine
from gratbench.fidelity.checks import LOSS_TITLES
from gratbench.files import write_atomically
from gratbench.metrics import Unknown
from gratbench.project import each_text
from gratbench.record import Record, strict
from gratbench.redact import redact
from gratbench.results import Results
from gratbench.runner.compose import compose_jobs
from gratbench.runner.plan import make_plan
from gratbench.runner.tune import notes
from gratbench.runner.tune.edits import CHECKPOINTS, differences, keys_of, overrides_between
from gratbench.runner.tune.search_plan import SearchPlan, job_of
from gratbench.runner.tune.trials import SweepBench
from gratbench.stages.on_engine import OnEngine
from gratbench.training.tunables import trainer_arguments
from gratbench.tuning import findings
from gratbench.tuning.answer import Lossless, TrialEntry, Tuning
from gratbench.tuning.procedure import Outcome
from gratbench.tuning.proof import Proof
from gratbench.tuning.space import OWN, Candidate
from gratbench.verdicts.regression import FEWEST_REPEATS

EXPERIMENT_FILE = "tuned.yaml"
# These figures are given before and after, beside the maximised one, where the Records have them.
_BESIDE = (
    *("slo_attainment", "mean_ttft_ms", "p99_ttft_ms", "mean_tpot_ms", "p99_tpot_ms"),
    *("step_s", "epoch_s", "peak_device_gib"),
)
# The defaults of these keys depend on other keys, so an experiment file always has them.
_ALWAYS_WRITTEN = ("profile", "stages", "repeats")
_WRITTEN_FOR_SERVING = (
    *("model.id", "precision", "engine.name"),
    *("serving.dataset", "serving.ignore_eos", "serving.output_len"),
)


def answer(
    tuning: Tuning, outcome: Outcome, bench: SweepBench, search: SearchPlan, own: Config, sweep: Results
) -> Tuning:
    winner = outcome.winner
    config = search.config_of(own, winner)
    experiment = sweep.folder / EXPERIMENT_FILE
    write_atomically(experiment, _experiment_text(config, sweep.id).encode())
    proof = outcome.result if isinstance(outcome.result, Proof) else None
    pairs = _entries_of_pairs(bench.entries, search, proof)
    own_entries = [entry for entry in pairs if not entry.settings] or _own_starts(bench.entries)
    own_records = [bench.record_of(entry) for entry in own_entries]
    kept = replace(
        tuning,
        verdict="kept",
        summary=findings.summary(outcome, search.goal, search.minutes),
        command=_command(config, sweep.folder),
        experiment=str(experiment),
        before=_means(own_records, search.goal.metric),
        notes=[
            *notes.about_the_search(outcome, bench.entries),
            *notes.about_untried_values(outcome.search, bench.left_out),
            *notes.about_the_load(config, search.goal, own_records[0]),
            *notes.about_replicas(config),
        ],
        warnings=_warnings(search.settings_of(winner), bench),
        worth=list(findings.worth_of_values(outcome)),
    )
    after = _means([bench.record_of(entry) for entry in pairs if entry.settings], search.goal.metric)
    if proof is None or not proof.is_won:
        first_notes = list(notes.about_missed_limits("Your settings", kept.before, search.goal))
        if proof and proof.is_promising:
            keys = shlex.join(overrides_between(own, search.config_of(own, proof.candidate)))
            first_notes += notes.about_an_unproved_candidate(keys, after)
        next_command = _sustainable_rate_command(sweep) if _holds_its_rate(outcome, search) else None
        kept = replace(kept, notes=[*first_notes, *kept.notes], next_command=next_command)
        missed = findings.most_missed(outcome, search.goal)
        if isinstance(missed, Unknown):
            return replace(kept, most_missed_reason=missed.reason)
        return replace(kept, most_missed=missed)
    return replace(
        kept,
        verdict="improved",
        gain=findings.gain_of(proof),
        settings=search.settings_of(winner),
        overrides=overrides_between(own, config),
        after=after,
        notes=[*notes.about_missed_limits("The tuned settings still", after, search.goal), *kept.notes],
        fidelity=_loss(winner, bench, search),
        lossless=_best_lossless(outcome, search, own),
    )


def _entries_of_pairs(entries: list[TrialEntry], search: SearchPlan, proof: Proof | None) -> list[TrialEntry]:
    """Returns the starts of the whole pairs of the last proof."""
    if proof is None:
        return []
    latest = {}
    for entry in entries:
        is_a_side = entry.settings in ({}, search.settings_of(proof.candidate))
        if entry.pair and entry.pair <= len(proof.pairs) and is_a_side and entry.status == "ok":
            latest[entry.pair, entry.label] = entry
    return list(latest.values())


def _warnings(settings: dict[str, str], bench: SweepBench) -> list[str]:
    with_settings = [entry for entry in _with_figures(bench.entries) if entry.settings == settings]
    return list(bench.record_of(with_settings[-1]).warnings)


def _own_starts(entries: list[TrialEntry]) -> list[TrialEntry]:
    return [entry for entry in _with_figures(entries) if not entry.settings]


def _with_figures(entries: list[TrialEntry]) -> list[TrialEntry]:
    return [entry for entry in entries if entry.status == "ok" and entry.phase != "fidelity"]


def _means(records: Sequence[Record], metric: str) -> dict[str, float | None]:
    """Returns each figure's mean over the starts. It is unknown if any start lacks it."""
    means: dict[str, float | None] = {}
    for name in (metric, *_BESIDE):
        values = [record.value(name) for record in records]
        known = [value for value in values if value is not None]
        if any(name in record.metrics for record in records):
            means[name] = fmean(known) if len(known) == len(values) else None
    return means


def _loss(winner: Candidate, bench: SweepBench, search: SearchPlan) -> dict[str, float | None] | None:
    """Returns the fidelity figures of the check that let the winner's risky changes pass."""
    space = search.space
    risky = search.settings_of(space.risky_part(winner))
    for entry in reversed(bench.entries):
        checked = {name: value for name, value in entry.settings.items() if space.is_risky(name)}
        if risky and entry.phase == "fidelity" and checked == risky:
            return {name: bench.record_of(entry).value(name) for name in LOSS_TITLES}
    return None


def _best_lossless(outcome: Outcome, search: SearchPlan, own: Config) -> Lossless | None:
    space = search.space
    if not space.part_with(outcome.winner, "answers"):
        return None
    best = outcome.search.leader(among=lambda candidate: not space.part_with(candidate, "answers"))
    overrides = overrides_between(own, search.config_of(own, best))
    is_usable = not outcome.search.missed_limits(best)
    value = outcome.search.figure_of(best) if is_usable else None
    return Lossless(search.settings_of(best), overrides, value or None)


def _holds_its_rate(outcome: Outcome, search: SearchPlan) -> bool:
    return outcome.result == "at_ceiling" and search.goal.rate is not None and outcome.winner == OWN


def _sustainable_rate_command(sweep: Results) -> str:
    """Returns the user's command without its load, so that it tunes for the sustainable rate."""
    dropped = ("serving.rate=", "serving.concurrency=", "output_dir=", "--json")
    words = [word for word in sweep.arguments if not word.lstrip("+").startswith(dropped)]
    if any(word.lstrip("+").startswith("experiment=") for word in words):  # which may set the load too
        words += ["serving.rate=inf", "serving.concurrency=null"]
    return shlex.join(["python", "-m", "gratbench", *words])


def _command(config: Config, folder: Path) -> str | None:
    """Returns the command that starts the server as its trials did, or else the trainer's arguments."""
    stage = job_of(make_plan([config])).stage
    if not isinstance(stage, OnEngine):
        return trainer_arguments(config.training)
    engine = stage.backend.replica(0)  # with its own part of the memory and the threads
    if not isinstance(engine, LaunchedEngine):
        return None
    return redact(engine.command_to_paste(folder / "engines" / "weights.log"))


def _experiment_text(config: Config, sweep_id: str) -> str:
    (defaults,) = compose_jobs({"profile": [config.profile]})
    is_training = config.stages == ["training"]
    always = _ALWAYS_WRITTEN if is_training else _ALWAYS_WRITTEN + _WRITTEN_FOR_SERVING
    keys = {key: keys_of(config)[key] for key in always} | differences(defaults, config)
    keys |= {f"{CHECKPOINTS}.{name}": source for name, source in keys.pop(CHECKPOINTS, {}).items()}
    if not is_training:
        keys["serving.duration_s"] = config.serving.duration_s
        keys.pop("serving.requests", None)
    if config.stages == ["serving"]:  # a pin of this experiment needs that many for a verdict
        keys["repeats"] = max(config.repeats, FEWEST_REPEATS)
    of_sweep = [key.name for key in fields(SweepKeys)]
    of_job = {key: value for key, value in keys.items() if key.partition(".")[0] not in of_sweep}
    heading = f"# The settings that the tuning {sweep_id} ended on, under its load.\n"
    # A shell's ${NAME} in a command must not be interpolated when the file is read.
    escaped = each_text(strict(of_job), lambda text: text.replace("${", r"\${"))
    return heading + yaml.safe_dump(escaped, sort_keys=False, default_flow_style=None, allow_unicode=True)
