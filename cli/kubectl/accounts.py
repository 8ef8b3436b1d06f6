"""The answers of `usage` and `idle`."""

import time
from collections.abc import Sequence
from datetime import datetime

from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Entry, Table, counted, format_duration


def usage(answer: Entry, by: Sequence[str], namespace: str | None) -> CommandResult:
    """The totals stay the fleet's, whichever namespace's rows are shown."""
    rows = [row for row in answer["rows"] if namespace in (None, row.get("namespace"))]
    columns: dict[str, Cell] = {"STATE": "state", **{key.upper(): key for key in by}, "HOURS": "hours"}
    columns |= {"BUSY HOURS": _busy, "UNMEASURED HOURS": "unmeasuredHours"}
    hours = answer["hours"]
    parts = ", ".join(
        f"{own:,.2f} {state.replace('-', ' ')}" for state, own in hours.items() if state != "fleet"
    )
    total = f"{answer['since']} to {answer['until']}: {hours['fleet']:,.2f} GPU-hours; {parts}"
    return CommandResult({**answer, "rows": rows}, [total, Table(rows, columns)])


def idle(answer: Entry, namespace: str | None) -> CommandResult:
    gpus = [own for own in answer["gpus"] if namespace in (None, own["pod"].partition("/")[0])]
    unknown = sum(own["verdict"] == "unknown" for own in gpus)
    columns: dict[str, Cell] = {
        "VERDICT": "verdict",
        "BUSY": lambda own: None if own["busy"] is None else f"{own['busy']:.0%}",
        "HELD": lambda own: format_duration(time.time() - datetime.fromisoformat(own["since"]).timestamp()),
        "+CLUSTER": "cluster",
        "NODE": "node",
        "SLOT": "slot",
        "+SERIAL": "serial",
        "+MODEL": "model",
        "+PORTION": "portion",
        "POD": "pod",
        "WORKLOAD": "workload",
    }
    line = f"Idle since {answer['since']}: {counted(len(gpus) - unknown, 'GPU')} that pods have"
    line += f"; {unknown} more unknown, for want of telemetry" * bool(unknown)
    return CommandResult({**answer, "gpus": gpus}, [line, Table(gpus, columns)])


def _busy(row: Entry) -> object:
    return "unknown" if row.get("busyHours", 0) is None else row.get("busyHours")
