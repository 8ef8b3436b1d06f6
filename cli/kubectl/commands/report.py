"""`kubectl gpu report`: a GPU's record, in a form that can be sent to its manufacturer."""

from typing import Annotated

import typer

from gpuyard.api.history import REPORT_PATH
from gpuyard.cli.kubectl.shared.command import GPU_HELP, command, group
from gpuyard.cli.kubectl.shared.history_tables import describe_entry
from gpuyard.cli.kubectl.shared.output import CommandResult, Entry, Output, Table
from gpuyard.cli.kubectl.shared.session import Session

app = group()


@command(app, queries_controller=True, output=Output.JSON)
async def report(
    session: Session,
    gpu: Annotated[str | None, typer.Argument(metavar="[GPU]", help=GPU_HELP)] = None,
    serial: Annotated[
        str | None,
        typer.Option("--serial", help="Name the GPU by its serial, in place of GPU.", metavar="SERIAL"),
    ] = None,
) -> CommandResult:
    """Print a GPU's faults, incidents, error counts and firmware versions for a warranty return (RMA).

    The report names no pod and no namespace, so it can be sent to the manufacturer.
    """
    if bool(gpu) == bool(serial):
        raise typer.BadParameter("give one of GPU and --serial")
    return render_report(await session.query_controller(REPORT_PATH, gpu=gpu or serial))


def render_report(answer: Entry) -> CommandResult:
    """For a table, flatten the report into one row for each fact and each entry of the history."""
    rows: list[Entry] = []
    for gpu in answer["gpus"]:
        name = gpu.get("uuid") or gpu["slot"]
        for key, value in gpu.items():
            if isinstance(value, dict):
                rows += [{"gpu": name, "fact": f"{key}.{part}", "value": value[part]} for part in value]
            else:
                rows.append({"gpu": name, "fact": key, "value": value})
    for record in answer.get("healthRecords", ()):
        rows += _record_rows(record)
    for entry in answer["history"]:
        text = f"{entry['start']} {describe_entry(entry) or ''}"
        rows.append({"gpu": entry.get("uuid") or entry.get("slot"), "fact": entry["kind"], "value": text})
    return CommandResult(answer, [Table(rows, {"GPU": "gpu", "FACT": "fact", "VALUE": "value"})])


def _record_rows(record: Entry) -> list[Entry]:
    facts = (
        [("verdict", f"{record['verdict']['since']} {record['verdict']['message']}")]
        if "verdict" in record
        else []
    )
    facts += [("openFault", f"{fault['since']} {fault['message']}") for fault in record["faults"]]
    for incident in record["incidents"]:
        what = f"{', '.join(incident['errors'])} in {incident['node']}/{incident['slot']}"
        facts.append(("incident", f"{incident['start']} {what}, blamed on the {incident['blame'].lower()}"))
    name = record["card"].get("uuid") or record["location"]["slot"]
    return [{"gpu": name, "fact": fact, "value": value} for fact, value in facts]
