"""The answer of `fit`, for a terminal."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gratbench.advice.cards import layout_name
from gratbench.formatting import span, time_unit
from gratbench.hardware.catalogue import find_card
from gratbench.metrics import GIB
from gratbench.sizing.fit import Fit
from gratbench.sizing.memory import Range
from gratbench.sizing.predict import Predicted
from gratbench.sizing.scenario import Device, Fits
from gratbench.sizing.serving_fit import ServingFit

UNKNOWN = "?"
VERDICT_STYLES = {"yes": "green", "tight": "yellow", "no": "red", None: "dim"}
VERDICT_WORDS = {"yes": "yes", "tight": "tight: only if the overhead is low", "no": "no", None: UNKNOWN}
_FIGURES = ("Needed GiB", "Most streams", "Ceiling", "Predicted")  # of a row of serving


def show_fits(answers: Mapping[str, Fit]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for index, (model, answer) in enumerate(answers.items()):
        if index > 0:
            console.print()
        console.print(_headline(model, answer), style="bold", soft_wrap=True)
        console.print(_summary_table(answer))
        for warning in answer.warnings:
            console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
        if len(answer.layouts) > 1:
            console.print("", _layouts_table(answer))
            console.print(_about_layouts(answer), soft_wrap=True)
        console.print("", _serving_table(answer), "", _training_table(answer))
        for sentence in _about_batches(answer):
            console.print(sentence, soft_wrap=True)
        for note in _notes(answer):
            console.print(note, style="yellow", soft_wrap=True)


def _headline(model: str, answer: Fit) -> str:
    line = f"{model} ({answer.model_type}): {answer.parameters:,} parameters"
    if answer.vision_parameters:
        line += f", {answer.vision_parameters:,} of them for images or sound"
    if answer.active_parameters != answer.parameters:
        line += f", {answer.active_parameters:,} active"
    return line


def _summary_table(answer: Fit) -> Table:
    device = answer.device
    load = answer.workload
    streams = f"{load.concurrency:,} × {load.seq_len:,} tokens"
    budget = None if device.memory_bytes is None else device.memory_bytes * load.utilization
    needed = f"{_gib_range(answer.needed_bytes, decimals=2)} GiB"
    decode_ceiling = _rate(answer.decode_ceiling_tok_s, decimals=1)
    read = UNKNOWN if answer.decode_bytes is None else f"{answer.decode_bytes / 1e9:,.2f}"
    cache = "16 bits" if answer.kv_precision == "auto" else answer.kv_precision
    rows = {"Card": _cards(device)}
    if device.cards > 1:
        if (gpu := device.gpu()) and gpu.interconnect:
            rows["Link"] = gpu.interconnect.label
        rows["Layout"] = layout_name(answer.layout)
    rows |= {
        "Weights": f"{_gib(answer.weights_bytes)} GiB at {answer.precision}",
        "KV cache": f"{_gib(answer.kv_bytes)} GiB at {cache}, for {streams}",
        "Overhead": f"{_gib_range(answer.overhead_bytes, decimals=2)} GiB",
        "Needed": f"{needed}, of {_gib(budget)} at {load.utilization:.0%} of the card",
        "Room for": f"{_range(answer.kv_capacity_tokens)} tokens, {_range(answer.max_streams)} streams",
        "Decode ceiling": f"{decode_ceiling} tok/s for one stream, reading {read} GB per token",
    }
    if answer.layout.cards > 1:
        rows["Weights"] += f"; {_gib(answer.card_weights_bytes)} on the fullest card"
        rows["KV cache"] += f"; {_gib(answer.card_kv_bytes)} on that card"
        rows["Overhead"] += " on each card"
    ceiling, predicted = _speeds(answer, row=answer)  # a Fit is also the row of the chosen precision
    if ceiling:
        rows["At this load"] = f"at most {ceiling} tok/s per stream, predicted {predicted}"
    if data := answer.dataset:
        rows["Dataset"] = (
            f"{data['rows']:,} rows, {data['tokens']:,} tokens; {data['rows_cut']:,} rows are cut"
        )
    table = Table.grid(padding=(0, 2))
    for label, value in rows.items():
        table.add_row(label, value)
    table.add_row("Fits", Text(VERDICT_WORDS[answer.verdict], VERDICT_STYLES[answer.verdict]))
    return table


def _cards(device: Device) -> str:
    if not device.name:
        return "none"
    figures = f"{_gib(device.memory_bytes)} GiB, {_rate(device.gbps, decimals=0)} GB/s"
    if device.cards == 1:
        return f"{device.name}, {figures}"
    return f"{device.cards} × {device.name}, each {figures}"


def _speeds(answer: Fit, row: ServingFit) -> tuple[str, str]:
    """Returns the row's ceiling and its prediction. Both are empty if the row has no speed."""
    for speed in answer.speeds:
        if (speed.precision, speed.kv_precision, speed.layout) == (
            row.precision,
            row.kv_precision,
            row.layout,
        ):
            figure = speed.predicted_tok_s
            predicted = span(figure.low, figure.high) if figure else UNKNOWN
            return _rate(speed.ceiling_tok_s, decimals=1), predicted
    return "", ""


def _layouts_table(answer: Fit) -> Table:
    table = _table(
        f"Layouts at {answer.precision}, with the memory of the fullest card", ("Layout",), _FIGURES
    )
    for row in answer.layouts:
        table.add_row(layout_name(row.layout), *_serving_cells(answer, row))
    return table


def _about_layouts(answer: Fit) -> str:
    if answer.verdict == "no":
        return f"No layout fits at {answer.precision}."
    room = f"No layout holds more streams than {layout_name(answer.layout)}"
    if answer.layout.replicas == 1:
        room += ", which holds the weights only once"
    return f"{room}. Prompts can change which is the fastest: `gratbench advise` ranks them for a load."


def _serving_table(answer: Fit) -> Table:
    load = answer.workload
    title = f"Serving {load.concurrency:,} × {load.seq_len:,} tokens, with speeds in tok/s per stream"
    shows_layout = answer.device.cards > 1
    table = _table(title, ("Weights", "Cache", "Layout") if shows_layout else ("Weights", "Cache"), _FIGURES)
    for row in answer.serving:
        labels = [row.precision, row.kv_precision]
        if shows_layout:
            labels.append(layout_name(row.layout))
        table.add_row(*labels, *_serving_cells(answer, row))
    return table


def _serving_cells(answer: Fit, row: ServingFit) -> list[str | Text]:
    needed = _gib_range(row.needed_bytes, decimals=1)
    return [needed, _range(row.max_streams), *_speeds(answer, row), _verdict(row.verdict)]


def _training_table(answer: Fit) -> Table:
    load = answer.workload
    title = f"Training on {load.train_batch:,} × {load.train_seq_len:,} tokens, at rank {load.rank:,}"
    if answer.device.cards > 1:
        title += ", on one card"
    shortest_epoch_s = min((row.epoch_s.value for row in answer.training if row.epoch_s), default=0)
    figure_titles = ["Allocated GiB", "Needed GiB", "Largest batch"]
    if shortest_epoch_s:
        figure_titles.append("Predicted epoch")
    table = _table(title, ("Method", "Backend"), figure_titles)
    for row in answer.training:
        figures = [_gib(row.allocated_bytes), _gib_range(row.needed_bytes, decimals=1), _batch(row.max_batch)]
        if shortest_epoch_s:
            figures.append(_duration(row.epoch_s, shortest_epoch_s))
        table.add_row(row.method, row.backend, *figures, _verdict(row.verdict))
    return table


def _batch(largest: Range | None) -> str:
    if largest and largest.low == 0 < largest.high:
        return f"{largest.high:,} at best"
    return _range(largest)


def _about_batches(answer: Fit) -> list[str]:
    batches = [row.max_batch for row in answer.training if row.max_batch]
    sentences = []
    if any(0 < batch.low < batch.high for batch in batches):
        sentences.append(
            "The largest batch runs from what fits with the most overhead to what fits with the least."
        )
    if any(batch.low == 0 < batch.high for batch in batches):
        sentences.append('"At best" is with the least overhead; with the most overhead not one row fits.')
    return sentences


def _duration(seconds: Predicted | None, shortest: float) -> str:
    """Returns the range in the unit that suits the shortest time of its column."""
    if seconds is None:
        return ""
    unit, size = time_unit(shortest)
    return f"{span(seconds.low / size, seconds.high / size)} {unit}"


def _notes(answer: Fit) -> list[str]:
    """Returns the reason for each "?" in the tables, and what the user can do to fill it in."""
    reasons = list(answer.unknown.values())
    reasons += [speed.reason for speed in answer.speeds if speed.reason]
    reasons += [row.reason for row in answer.training if row.reason]
    notes = [f"{UNKNOWN} {reason}" for reason in dict.fromkeys(reasons)]
    if answer.device.memory_bytes is None or answer.device.gbps is None:
        notes.append("Name a card with --gpu, or give --memory-gib and --bandwidth-gbps.")
    if answer.device.cards > 1:
        notes.append("With training.cards, each card holds the whole model and a batch of its own.")
    if answer.dataset and not find_card(answer.device.name or ""):
        notes.append("The time of an epoch needs a card of the catalogue.")
    return notes


def _table(title: str, labels: tuple[str, ...], figures: Sequence[str]) -> Table:
    """Returns an empty table: text columns, then columns of figures, then the verdict."""
    columns = [Column(figure, justify="right", overflow="fold") for figure in figures]
    return Table(
        *labels,
        *columns,
        "Fits",
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        collapse_padding=True,
    )


def _verdict(verdict: Fits | None) -> Text:
    return Text(verdict or UNKNOWN, VERDICT_STYLES[verdict])


def _gib(size: float | None) -> str:
    return UNKNOWN if size is None else f"{size / GIB:,.2f}"


def _gib_range(size: Range | None, decimals: int) -> str:
    return UNKNOWN if size is None else f"{size.low / GIB:,.{decimals}f}-{size.high / GIB:,.{decimals}f}"


def _range(counts: Range | None) -> str:
    if counts is None:
        return UNKNOWN
    return f"{counts.low:,}" if counts.low == counts.high else f"{counts.low:,}-{counts.high:,}"


def _rate(rate: float | None, decimals: int) -> str:
    return UNKNOWN if rate is None else f"{rate:,.{decimals}f}"
