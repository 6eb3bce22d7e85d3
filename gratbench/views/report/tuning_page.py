"""The report of a tuning: its answer, what each setting was worth, and every trial."""

import matplotlib.style

from gratbench.formatting import minute_of, number, timestamp
from gratbench.results import Results
from gratbench.tuning.answer import TrialEntry, Tuning, Worth, label_of
from gratbench.views import tuning as words
from gratbench.views.card import command_line, machine
from gratbench.views.report.figure import BLUE, GREEN, GREY, INK, MOST_ROWS, RED, STYLE, Canvas, Plot
from gratbench.views.report.tables import ReportRow, Table
from gratbench.views.report.templates import template

_WORTH_NOTE = (
    "Each value is set against your own, with the other settings at their best. These are estimates from "
    "noisy trials, and none of them is proved."
)
_ROW_LOOKS = {"rejected": "invalid", "ok": ""}


def make_tuning_report(sweep: Results, tuning: Tuning) -> tuple[str, list[Plot]]:
    """Returns the page, and each of its plots."""
    with matplotlib.style.context(["default", STYLE]):
        worth_plots = _worth_plots(tuning)
        trial_plots = _trial_plots(tuning)
    page = template("tuning.html", (command_line, label_of, machine, minute_of, timestamp))
    html = page.render(
        sweep=sweep,
        tuning=tuning,
        words=words,
        figures_table=_figures_table(tuning),
        worth_table=_worth_table(tuning),
        trials_table=_trials_table(tuning),
        worth_plots=worth_plots,
        trial_plots=trial_plots,
    )
    return html.encode(errors="replace").decode(), [*worth_plots, *trial_plots]


def _figures_table(tuning: Tuning) -> Table:
    sides = words.SIDES if tuning.after else words.SIDES[:1]
    rows = [ReportRow(row.title, row.cells) for row in words.figure_rows(tuning)]
    return Table(
        ["Figure", *sides], rows, ["These are the means of the fresh pairs."] if tuning.after else []
    )


def _name(worth: Worth) -> str:
    return f"{worth.setting}={worth.value}"


def _worth_table(tuning: Tuning) -> Table:
    rows = []
    for worth in tuning.worth:
        if worth.change is None:
            rows.append(ReportRow(_name(worth), [worth.reason or ""]))
        else:
            interval = "unknown" if worth.low is None else f"{worth.low:+.1%} to {worth.high:+.1%}"
            cells = [worth.own, f"{worth.change:+.1%}", interval, "yes" if worth.chosen else "no"]
            rows.append(ReportRow(_name(worth), cells, "improved" if worth.chosen else ""))
    titles = ["Value", "Yours", "Estimated change", "90% interval", "Chosen"]
    return Table(titles, rows, [_WORTH_NOTE, *_why_no_intervals(tuning)])


def _why_no_intervals(tuning: Tuning) -> list[str]:
    """Returns a sentence for each reason that an estimate has no interval."""
    reasons = [worth.reason for worth in tuning.worth if worth.change is not None and worth.low is None]
    return [
        f"The intervals are unknown, as {reason}. Any of these changes may be noise."
        for reason in dict.fromkeys(reasons)
    ]


def _trials_table(tuning: Tuning) -> Table:
    rows = []
    for entry in tuning.trials:
        name = f"{entry.number}. {words.step_of(entry)}: {entry.label}"
        cells = [words.result_of(entry, tuning), f"{entry.seconds:,.0f}"]
        rows.append(ReportRow(name, cells, _ROW_LOOKS.get(entry.status, entry.status)))
    return Table(["Trial", "Result", "Time (s)"], rows)


def _worth_plots(tuning: Tuning) -> list[Plot]:
    known = [worth for worth in tuning.worth if worth.change is not None][:MOST_ROWS]
    if not known:
        return []
    canvas = Canvas("Estimated change from your value (%)", rows=[_name(worth) for worth in known])
    canvas.axes.use_sticky_edges = False
    for row, worth in enumerate(known):
        look = {"color": GREEN, "marker": "^"} if worth.chosen else {"color": INK, "marker": "o"}
        canvas.axes.plot([0, 0], [row - canvas.bar / 2, row + canvas.bar / 2], color=GREY, linewidth=1)
        if worth.low is not None and worth.high is not None:
            canvas.axes.plot([100 * worth.low, 100 * worth.high], [row, row], "|-", c=look["color"])
        canvas.axes.plot(100 * (worth.change or 0), row, **look)
        canvas.explain("chosen" if worth.chosen else "not chosen", **look)
    caption = " ".join(_why_no_intervals(tuning)) or "A line that crosses the grey mark at 0 shows no effect."
    return [
        canvas.finish("worth", "Estimates from the trials", caption, [words.title_of(tuning.metric, tuning)])
    ]


def _trial_plots(tuning: Tuning) -> list[Plot]:
    measuring = [entry for entry in tuning.trials if entry.phase != "fidelity"]
    if not any(entry.value for entry in measuring):
        return []
    canvas = Canvas("Trial", words.title_of(tuning.metric, tuning))
    for entry in measuring:
        label, look = _kind_of(entry)
        canvas.axes.plot(entry.number, entry.value or 0, linestyle="", clip_on=False, **look)
        canvas.explain(label, linestyle="", **look)
    canvas.axes.locator_params("x", integer=True)
    canvas.axes.set_ylim(0, 1.08 * max(entry.value or 0 for entry in measuring))
    caption = "Each start launches the engine or the trainer afresh."
    if any(entry.pair for entry in measuring):
        caption = "The proof's pairs are fresh starts, so the luck of the search does not count in them."
    minutes = f"{number(tuning.trials[-1].spent_s / 60)} of {tuning.minutes:g} minutes"
    return [canvas.finish("trials", "Each start in turn", caption, [minutes])]


def _kind_of(entry: TrialEntry) -> tuple[str, dict[str, str]]:
    """Returns the trial's entry in the legend, and its look."""
    if entry.value is None:
        return "no figure", {"color": RED, "marker": "X"}
    if not entry.settings:
        return "your settings", {"color": GREY, "marker": "s"}
    if entry.phase == "proof":
        return "the best candidate, in the proof", {"color": GREEN, "marker": "^"}
    return "a candidate, in the search", {"color": BLUE, "marker": "o"}
