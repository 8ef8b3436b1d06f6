"""Formats the history's entries for `find`, `history` and `report`."""

from collections.abc import Sequence

from gpuyard.cli.kubectl.shared.output import Entry


def cluster_column_if_uniform(entries: Sequence[Entry]) -> set[str]:
    """Return the heading CLUSTER if all entries are from one cluster, so that the table can hide it."""
    return set() if len({entry["cluster"] for entry in entries}) > 1 else {"CLUSTER"}


def describe_entry(entry: Entry) -> str | None:
    """Say in a few words what an entry of the timeline records."""
    match entry["kind"]:
        case "placement":
            places = [f"{key} {entry[key]}" for key in ("machine", "chassis") if key in entry]
            return ", ".join(filter(None, (entry.get("model"), *places)))
        case "hold":
            text = str(entry.get("pod"))
            if "workload" in entry:
                text += f" ({entry['workload']})"
            if entry.get("portion", 1) < 1:
                text += f", {entry['portion']:.0%} of the GPU"
            return text
        case "fault":
            repeats = f" ({entry['count']:,} times)" if entry.get("count", 1) > 1 else ""
            process = f", in the process {entry['process']}" if "process" in entry else ""
            if process and "pid" in entry:
                process += f" (PID {entry['pid']})"
            evidence = f"; evidence: {entry['evidence']}" if "evidence" in entry else ""
            return f"{entry.get('fault')}: {entry.get('message')}{repeats}{process}{evidence}"
        case "replacement":
            return f"replaced: {_name_gpu(entry['replaced'])} -> {_name_gpu(entry)}"
    return entry.get("reason")


def _name_gpu(gpu: Entry) -> str:
    return str(gpu.get("serial") or gpu.get("uuid") or gpu.get("model") or "an unidentified GPU")
