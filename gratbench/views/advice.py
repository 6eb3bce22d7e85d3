"""The answer of `advise`, for a terminal.

A candidate is one model at one precision of its weights and one of its KV cache, in one layout. The pick is
the candidate that `advise` recommends. Candidates are referred to by their index in `Advice.candidates`.
"""

from collections import Counter, defaultdict

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gratbench.advice.advise import Advice
from gratbench.advice.candidate import MOST_USERS, Proposal, latency_name
from gratbench.advice.cards import layout_name
from gratbench.advice.deployment import Load
from gratbench.advice.layouts import Ranking
from gratbench.formatting import counted, span
from gratbench.sizing.predict import Predicted

_MOST_ROWS = 16  # the table and the answer below it then fit one screen
_FILE_WIDTH = 120  # in a pipe or a file, a row need not fold at 80 columns
_VERDICT_STYLES = {"yes": "green", "maybe": "yellow", "no": "red"}


def show_advice(advice: Advice) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, _FILE_WIDTH)

    def say(text: str = "", style: str = "") -> None:
        console.print(text, style=style, soft_wrap=True)

    say(_question(advice), "bold")
    rows = _best_layouts(advice)
    if rows:
        say(f"Predicted for vLLM, not measured, from {advice.basis}.")
        say("The figures are those of the load once it has settled.")
        shown = _around_the_pick(advice, rows)
        console.print("", _table(advice, shown), "")
        say("Holds: the requests that the cache is sure to hold at once. Any more would wait.", "dim")
        if len(shown) < len(rows):
            say(f"{len(rows) - len(shown)} more are predicted; --json lists them all.", "dim")
        if doubts := _doubts(advice, shown):
            say("\n  - ".join(["The ranges are wide because:", *doubts]), "dim")
    for line in _misfit_lines(advice):
        say(line, "dim")
    if advice.ranking:
        console.print("", _layout_table(advice, advice.ranking), "")
        say(advice.ranking.reason)
        for row in advice.ranking.layouts:
            say(f"  - {layout_name(advice.candidates[row.candidate].layout)}: {row.why}", "dim")
    say()
    say(advice.reason, "bold")
    if advice.pick is not None:
        picked = advice.candidates[advice.pick]
        say(_capacity_sentence(advice))
        if advice.burst_ttft_ms:
            say(
                "The table's TTFT is for users who send at different moments. If they all send together, "
                f"their mean TTFT is {_range(advice.burst_ttft_ms)} ms."
            )
        say(f"\nServe it:\n  {picked.command}\nMeasure it:\n  {picked.verify}\n")
    elif advice.nearest is not None and (nearest := advice.candidates[advice.nearest]).speed_unknown:
        say(f"\nMeasure it:\n  {nearest.verify}\n")
    for note in advice.notes:
        say(note, "yellow")


def _best_layouts(advice: Advice) -> list[int]:
    """Returns one candidate with room for each model and its precisions, in its best layout."""

    def merit(index: int) -> tuple[bool, bool, bool, int]:
        candidate = advice.candidates[index]
        # Among equals, the first is the fastest.
        return index == advice.nearest, candidate.meets, candidate.fits, -index

    layouts = defaultdict(list)
    for index, candidate in enumerate(advice.candidates):
        if candidate.has_room:
            layouts[candidate.variant].append(index)
    return [max(indices, key=merit) for indices in layouts.values()]


def _around_the_pick(advice: Advice, rows: list[int]) -> list[int]:
    """Returns as many candidates as the table has room for, around the pick or else the nearest miss."""
    best = advice.nearest if advice.pick is None else advice.pick
    centre = 0 if best is None else rows.index(best)
    last_start = len(rows) - _MOST_ROWS
    start = max(0, min(centre - _MOST_ROWS // 2, last_start))
    return rows[start : start + _MOST_ROWS]


def _doubts(advice: Advice, shown: list[int]) -> list[str]:
    doubts = [doubt for index in shown for doubt in advice.candidates[index].doubts]
    return list(dict.fromkeys(doubts))


def _capacity_sentence(advice: Advice) -> str:
    """Says how much load the pick would carry: its highest rate, its most users, or both."""
    most = advice.most_users or 0
    within = " within the limits" if advice.limits else ""
    count = f"{most:,} or more" if most == MOST_USERS else f"{most:,}"
    users = f"{count} users" if most > 1 else f"{count} user"
    if not advice.highest_rate:
        return f"It would carry {users} at once{within}."
    together = f", or {users} at once" if most > 1 else ""
    return f"It would carry {_per_second(advice.highest_rate)}{within}{together}."


def _per_second(rate: float) -> str:
    noun = "request" if rate == 1 else "requests"
    return f"{rate:,g} {noun} per second"


def _question(advice: Advice) -> str:
    load = advice.load
    users = load.concurrency
    pace = f"{counted(users, 'user')} at once" if users else _per_second(load.rate or 0)
    cards = f"{advice.cards} × {advice.gpu}" if advice.cards > 1 else advice.gpu
    if advice.link:
        cards += f" over {advice.link}"
    shared = f" ({load.shared_prefix_len:,} of them shared)" if load.shared_prefix_len else ""
    question = f"{cards}: {pace}, {counted(load.input_len, 'token')} in{shared} and {load.output_len:,} out"
    for key, limit in advice.limits.items():
        latency = key.removesuffix("_ms").upper()
        question += f", {latency if load.attainment else f'mean {latency}'} up to {limit:,g} ms"
    if load.attainment:
        question += f" for {100 * load.attainment:g}% of the requests"
    return question


def _table(advice: Advice, shown: list[int]) -> Table:
    labels = ["Model", "Weights", "Cache"]
    if advice.cards > 1:
        labels.append("Layout")
    table = _empty_table(labels, _figure_titles(advice.load))
    for index in shown:
        candidate = advice.candidates[index]
        cells = [candidate.model, candidate.precision, candidate.kv_precision]
        if advice.cards > 1:
            cells.append(layout_name(candidate.layout))
        _add_row(table, advice, index, [*cells, *_figures(candidate, advice.load)])
    return table


def _layout_table(advice: Advice, ranking: Ranking) -> Table:
    best = advice.candidates[ranking.layouts[0].candidate]
    table = _empty_table(["Layout"], [*_figure_titles(advice.load), "Speed"])
    table.title = f"The layouts of {best.variant_label}"
    for row in ranking.layouts:
        candidate = advice.candidates[row.candidate]
        speed = f"{row.speed.low:.2f}-{row.speed.high:.2f}" if row.speed else ""
        if candidate is best:
            speed = "1"
        cells = [layout_name(candidate.layout), *_figures(candidate, advice.load), speed]
        _add_row(table, advice, row.candidate, cells)
    return table


def _empty_table(labels: list[str], figures: list[str]) -> Table:
    return Table(
        *(Column(label, overflow="fold") for label in labels),
        *(Column(title, justify="right", overflow="fold") for title in figures),
        "Meets",
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=0,
    )


def _add_row(table: Table, advice: Advice, index: int, cells: list[str]) -> None:
    if index == advice.pick:
        table.add_row(*cells, Text("pick", "green"), style="bold")
    else:
        table.add_row(*cells, _verdict(advice.candidates[index], advice.load))


def _figure_titles(load: Load) -> list[str]:
    return [f"{latency_name('TTFT', load)} ms", f"{latency_name('TPOT', load)} ms", "Output tok/s", "Holds"]


def _figures(candidate: Proposal, load: Load) -> list[str]:
    """Returns the cells under `_figure_titles`."""
    holds = f"{candidate.requests_held:,}"
    if candidate.speed_unknown:
        return ["?", "?", "?", holds]
    ttft = _range(candidate.tail_ttft_ms or candidate.mean_ttft_ms)
    if candidate.overloaded:
        ttft = "grows" if _overloaded_for_certain(candidate, load) else "may grow"
    tpot = _range(candidate.tail_tpot_ms or candidate.mean_tpot_ms)
    return [ttft, tpot, _range(candidate.output_throughput), holds]


def _range(figure: Predicted | None) -> str:
    return span(figure.low, figure.high) if figure else ""


def _overloaded_for_certain(candidate: Proposal, load: Load) -> bool:
    """Says whether the asked rate exceeds even the high end of the candidate's predicted capacity."""
    return bool(candidate.capacity_rate and (load.rate or 0) > candidate.capacity_rate.high)


def _verdict(candidate: Proposal, load: Load) -> Text:
    if _overloaded_for_certain(candidate, load):
        return Text("overload", "red")
    return Text(candidate.verdict, _VERDICT_STYLES[candidate.verdict])


def _misfit_lines(advice: Advice) -> list[str]:
    """Returns a line for each model and each reason why some of its precisions fit in no layout."""
    in_the_table = {candidate.variant for candidate in advice.candidates if candidate.has_room}
    groups: dict[str, dict[str, list[Proposal]]] = defaultdict(lambda: defaultdict(list))
    for candidate in _variants(advice):
        if candidate.variant not in in_the_table:
            groups[_shortage(candidate, advice.load)][candidate.model].append(candidate)
    lines = []
    for shortage in sorted(groups):
        for model, misfits in groups[shortage].items():
            lines.append(f"{shortage}: {model} {_failing_precisions(misfits, advice)}.")
    return lines


def _variants(advice: Advice) -> list[Proposal]:
    """Returns one layout of each model and its precisions."""
    return list({candidate.variant: candidate for candidate in advice.candidates}.values())


def _failing_precisions(misfits: list[Proposal], advice: Advice) -> str:
    """Names the precisions at which a model does not fit, and the cache type if only some types fail."""
    model = misfits[0].model
    caches_tried = Counter(tried.precision for tried in _variants(advice) if tried.model == model)
    failing_caches: dict[str, list[str]] = defaultdict(list)
    for candidate in misfits:
        failing_caches[candidate.precision].append(candidate.kv_precision)
    precisions: dict[str, list[str]] = defaultdict(list)
    for precision, failing in failing_caches.items():
        if len(failing) == caches_tried[precision]:
            condition = ""
        elif failing[0] == "fp8":
            condition = " with an FP8 cache"
        else:
            condition = " without an FP8 cache"
        precisions[condition].append(precision)
    return "; ".join(f"at {', '.join(names)}{condition}" for condition, names in precisions.items())


def _shortage(candidate: Proposal, load: Load) -> str:
    """Says why a candidate does not fit: its context is too short, or its memory holds no request."""
    if load.tokens > candidate.max_positions:
        return f"Takes at most {candidate.max_positions:,} tokens"
    return "Does not fit"
