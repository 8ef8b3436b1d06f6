"""`kubectl gpu free`."""

from collections.abc import Callable, Iterator

from gpuyard.allocator import requests, snapshot
from gpuyard.allocator.cel import CelError, Unsupported
from gpuyard.allocator.device import Device
from gpuyard.allocator.requests import DeviceRequest, PodRequests
from gpuyard.allocator.search import MAX_DEVICES, Search
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Table
from gpuyard.kube.client import Client
from gpuyard.vendors.registry import vendor_profiles

_COLUMNS: dict[str, Cell] = {
    "CLASS": "class",
    "MODEL": "model",
    "FREE": "free",
    "IN USE": "inUse",
    "OUT OF SERVICE": "outOfService",
    "LARGEST REQUEST": "largest",
    "ON": "node",
}
_PASSING_TAINTS = ("node.kubernetes.io/", f"{DOMAIN}/")


async def free(client: Client, name: str | None, selector: str | None) -> CommandResult:
    found = await snapshot.read(client, selector)
    resources = sorted({d.driver for own in found.devices.values() for d in own if "/" in d.driver})
    known = [*sorted(found.classes), *resources]
    pooled = [own for own in known if own.startswith(f"{name}.") and own.endswith(f".class.{DOMAIN}")]
    if name and not (known := [name] if name in known else pooled):
        raise GpuyardError(
            f"there is no class {name}{requests.suggestion(name, [*found.classes, *resources])}"
        )
    rows, notes = list[Json](), []
    for own in known:
        try:
            rows += _rows(found, own, _selects(found, own))
        except (CelError, Unsupported) as error:
            notes.append(f"{own} is left out, as {error}")
    notes += [] if rows else ["No device is in that class." if name else "No GPU is on offer."]
    notes += [] if found.exact else [snapshot.GUESS]
    notes += found.caveats
    bad = bool(name) and not any(row["free"] for row in rows)
    data = {"classes": rows, "exact": found.exact and not found.caveats, "caveats": found.caveats}
    return CommandResult(data, [Table(rows, _COLUMNS), *notes], bad)


def _selects(found: Snapshot, name: str) -> Callable[[Device], bool]:
    if "/" in name:
        return lambda device: device.driver == name
    drivers, in_class = {own.driver for own in vendor_profiles().values()}, requests.members(found, name)
    return lambda device: device.driver in drivers and in_class(device)


def _rows(found: Snapshot, name: str, selects: Callable[[Device], bool]) -> Iterator[Json]:
    """Devices that overlap count as many as could be had at once."""
    rows, search, any_ = (
        dict[str, Json](),
        Search(found, PodRequests(())),
        DeviceRequest("", name, name, selects),
    )
    for node, body in found.nodes.items():
        taints = body["spec"].get("taints", ())
        shut = body["spec"].get("unschedulable") or any(
            own["key"].startswith(_PASSING_TAINTS) for own in taints
        )
        models: dict[str, list[Device]] = {}
        for pick in search.matching(any_, node):
            models.setdefault(pick.device.model, []).append(pick.device)
        for model, devices in models.items():
            blank = {
                "class": name,
                "model": model,
                "free": 0,
                "inUse": 0,
                "outOfService": 0,
                "largest": 0,
                "node": None,
            }
            row, most = (
                rows.setdefault(model, blank),
                search.max_allocatable(DeviceRequest("", name, name, set(devices).__contains__), node),
            )
            withheld = [device for device in devices if device.withheld([])]
            row["inUse"] += sum(device.claims for device in devices if device not in withheld)
            row["outOfService"] += len(withheld) + (most if shut else 0)
            if not shut:
                row["free"] += most
                if (largest := most if "/" in name else min(most, MAX_DEVICES)) > row["largest"]:
                    row |= {"largest": largest, "node": node}
    yield from (rows[model] for model in sorted(rows))
