"""The history's answers about cards."""

from collections.abc import Iterator, Sequence

from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Entry, Table


def places(answer: Entry) -> CommandResult:
    gpus = answer["gpus"]
    columns = _columns(
        gpus, "serial", "uuid", "cluster", "node", "machine", "chassis", "slot", "+model", "+since"
    )
    return CommandResult(answer, [Table(gpus, columns | {"STATE": _state}), *_boards(gpus)])


def timeline(answer: Entry) -> CommandResult:
    entries = answer["entries"]
    columns = _columns(
        entries, "start", "end", "kind", "cluster", "node", "slot", "serial", "+uuid", "+podUID"
    )
    columns |= {"END": lambda entry: entry["end"] or "now", "+DEVICE": "device", "WHAT": _what}
    notes = [] if entries else ["Nothing is recorded for that time."]
    notes += ["", f"These are the last {len(entries)} entries; there are earlier ones."] * answer["truncated"]
    return CommandResult(answer, [Table(entries, columns), *notes])


def report(answer: Entry) -> CommandResult:
    facts = [
        {"gpu": gpu.get("uuid") or gpu["slot"], "fact": name, "value": value}
        for gpu in answer["gpus"]
        for key, own in gpu.items()
        for name, value in (
            [(f"{key}.{k}", v) for k, v in own.items()] if isinstance(own, dict) else [(key, own)]
        )
    ]
    facts += [
        {
            "gpu": own.get("uuid") or own.get("slot"),
            "fact": own["kind"],
            "value": f"{own['start']} {_what(own) or ''}",
        }
        for own in answer["history"]
    ]
    return CommandResult(answer, [Table(facts, {"GPU": "gpu", "FACT": "fact", "VALUE": "value"})])


def _columns(entries: Sequence[Entry], *keys: str) -> dict[str, Cell]:
    several = len({entry["cluster"] for entry in entries}) > 1
    return {("+" * (key == "cluster" and not several) + key).upper(): key.lstrip("+") for key in keys}


def _boards(gpus: Sequence[Entry]) -> Iterator[str]:
    for serial in sorted({gpu["serial"] for gpu in gpus if "serial" in gpu}):
        if (count := sum(gpu.get("serial") == serial for gpu in gpus)) > 1:
            yield from ("", f"The board {serial} carries {count} GPUs, which are replaced together.")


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
            part = f", {entry['portion']:.0%} of it" if entry.get("portion", 1) < 1 else ""
            return f"{entry.get('pod')}" + (f" ({entry['workload']})" if "workload" in entry else "") + part
        case "fault":
            repeats = f" ({entry['count']:,} times)" if entry.get("count", 1) > 1 else ""
            return f"{entry.get('fault')}: {entry.get('message')}{repeats}"
        case "replacement":
            return f"replaced: {_card(entry['replaced'])} -> {_card(entry)}"
    return entry.get("reason")


def _card(card: Entry) -> str:
    return str(card.get("serial") or card.get("uuid") or card.get("model") or "a card")
