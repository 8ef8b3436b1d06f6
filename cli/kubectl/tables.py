"""The history's answers as tables for a person."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuyard.api.text import printable

Entry = Mapping[str, Any]


def print_places(answer: Entry, wide: bool) -> None:
    gpus = answer["gpus"]
    keys = (
        "serial",
        "uuid",
        "cluster",
        "node",
        "machine",
        "chassis",
        "slot",
        *(("model", "since") if wide else ()),
    )
    _print(gpus, {**{key: _field(key) for key in keys}, "state": _state}, wide)
    for serial in sorted({gpu["serial"] for gpu in gpus if "serial" in gpu}):
        if (count := sum(gpu.get("serial") == serial for gpu in gpus)) > 1:
            print(f"\nThe board {printable(serial)} carries {count} GPUs, which are replaced together.")


def print_timeline(answer: Entry, wide: bool) -> None:
    if not (entries := answer["entries"]):
        print("Nothing is recorded for that time.")
        return
    keys = (
        "start",
        "end",
        "kind",
        "cluster",
        "node",
        "slot",
        "serial",
        *(("uuid", "podUID") if wide else ()),
    )
    _print(
        entries,
        {**{key: _field(key) for key in keys}, "end": lambda e: e["end"] or "now", "what": _what},
        wide,
    )
    if answer["truncated"]:
        print(f"\nThese are the last {len(entries)} entries; there are earlier ones.")


def _state(gpu: Entry) -> str:
    if gpu["present"]:
        return f"present, {gpu['fault']}" if gpu["fault"] else "present"
    return f"last seen {gpu['lastSeen']}"


def _what(entry: Entry) -> str | None:
    match entry["kind"]:
        case "placement":
            where = [f"{key} {entry[key]}" for key in ("machine", "chassis") if key in entry]
            return ", ".join(filter(None, (entry.get("model"), *where)))
        case "hold":
            return f"{entry.get('pod')}" + (f" ({entry['workload']})" if "workload" in entry else "")
        case "fault":
            return f"{entry.get('fault')}: {entry.get('message')}"
        case "replacement":
            return f"replaced: {_card(entry['replaced'])} -> {_card(entry)}"
    return entry.get("reason")


def _card(card: Entry) -> str:
    return str(card.get("serial") or card.get("uuid") or card.get("model") or "a card")


def _field(key: str) -> Callable[[Entry], str | None]:
    return lambda entry: entry.get(key)


def _print(entries: Sequence[Entry], columns: dict[str, Callable[[Entry], str | None]], wide: bool) -> None:
    """Padded by hand, as rich takes seconds over thousands of rows. Nothing is cut or folded."""
    if not wide and len({entry["cluster"] for entry in entries}) == 1:
        del columns["cluster"]
    rows = [[name.upper() for name in columns]]
    rows += [[printable(cell(entry) or "-") for cell in columns.values()] for entry in entries]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
