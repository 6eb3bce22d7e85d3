"""The words that tell apart things of the same name."""

from collections import defaultdict

from gratbench.record import flatten


def distinctions(names: list[str], configs: list[dict[str, object]]) -> list[str]:
    """For each config, its values of the keys that differ among those of the same name."""
    flat = [flatten(config) for config in configs]
    seen: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name, config in zip(names, flat, strict=True):
        for key, value in config.items():
            seen[name][key].add(str(value))
    return [
        " ".join(
            f"{key.rpartition('.')[2]}={_short(value)}"
            for key, value in config.items()
            if len(seen[name][key]) > 1
        )
        for name, config in zip(names, flat, strict=True)
    ]


def _short(value: object) -> str:
    text = (
        " ".join(value)
        if isinstance(value, list)
        else f"{value:g}"
        if isinstance(value, float)
        else str(value)
    )
    return text if len(text) <= 40 else f"…{text[-39:]}"
