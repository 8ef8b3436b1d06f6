"""`kubectl gpu free`: how many GPUs a pod could get now."""

from typing import Annotated

import typer

from gpuyard.allocator.availability import Availability, availability_by_model
from gpuyard.allocator.errors import CelError, Unsupported
from gpuyard.allocator.requests import classes_by_resource, did_you_mean
from gpuyard.allocator.snapshot import INEXACT_NOTE, Snapshot
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.cli.kubectl.shared.allocator_snapshot import read_snapshot
from gpuyard.cli.kubectl.shared.command import Selector, command, group
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Table
from gpuyard.cli.kubectl.shared.session import Session

app = group()

_COLUMNS: dict[str, Cell] = {
    "CLASS": "class",
    "MODEL": "model",
    "FREE": "free",
    "IN USE": "inUse",
    "OUT OF SERVICE": "outOfService",
    "LARGEST REQUEST": "largest",
    "ON": "node",
}


@command(app)
async def free(
    session: Session,
    class_name: Annotated[
        str | None,
        typer.Option(
            "--class",
            help="Show only this GPUClass, DeviceClass or extended resource. Exit with 3 if none is free.",
            metavar="NAME",
        ),
    ] = None,
    selector: Selector = None,
) -> CommandResult:
    """Count the free GPUs of each class and model, and show the largest request that fits on one node."""
    snapshot = await read_snapshot(await session.client(), selector)
    rows: list[Json] = []
    notes = []
    for name in _matching_classes(snapshot, class_name):
        try:
            rows += [_row(name, availability) for availability in availability_by_model(snapshot, name)]
        except (CelError, Unsupported) as error:
            notes.append(f"The class {name} is left out, because {error}.")
    if not rows:
        notes.append("No device is in that class." if class_name else "No node advertises a GPU.")
    if not snapshot.exact:
        notes.append(INEXACT_NOTE)
    data = {"classes": rows, "exact": snapshot.exact and not snapshot.caveats, "caveats": snapshot.caveats}
    table = Table(rows, _COLUMNS)
    none_free = bool(class_name) and not any(row["free"] for row in rows)
    return CommandResult(data, [table, *notes, *snapshot.caveats], found_problem=none_free)


def _matching_classes(snapshot: Snapshot, wanted: str | None) -> list[str]:
    """Return DeviceClasses and device plugin resources. A GPUClass's name selects all its variants."""
    resources = {device.driver for device in snapshot.all_devices() if device.is_from_device_plugin}
    known = [*sorted(snapshot.classes), *sorted(resources)]
    if not wanted:
        return known
    if wanted in known or wanted in classes_by_resource(snapshot):
        return [wanted]
    variants = [name for name in known if name.startswith(f"{wanted}.") and name.endswith(f".class.{DOMAIN}")]
    if not variants:
        raise GpuyardError(f"there is no class {wanted}{did_you_mean(wanted, known)}")
    return variants


def _row(class_name: str, availability: Availability) -> Json:
    return {
        "class": class_name,
        "model": availability.model,
        "free": availability.free,
        "inUse": availability.in_use,
        "outOfService": availability.out_of_service,
        "largest": availability.largest_request,
        "node": availability.largest_request_node,
    }
