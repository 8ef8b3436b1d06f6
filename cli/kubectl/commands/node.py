"""`kubectl gpu node`: every GPU of one node, with its pods, its partitions and what to do about it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MAINTENANCE_CONDITION, VALIDATED_CONDITION
from gpuyard.api.physicalgpu.names import ConditionType, Phase
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Entry, RedText, Table, counted
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu, list_gpus
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.validations import failed_stages
from gpuyard.cli.options import parse_node_name
from gpuyard.domain.pci import pci_order
from gpuyard.domain.repair_advice import advised_action
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.kinds import NODE
from gpuyard.kube.objects import Node

app = group()

# A memory slice is drawn as wide as `[1g#]`.
_SLICE_WIDTH = 5
_LEGEND = "In these pictures, # marks a partition in use, and . marks room for another."


@command(app, queries_controller=True)
async def node(
    session: Session,
    name: Annotated[str, typer.Argument(metavar="NODE", help="The name of the node to show.")],
) -> CommandResult:
    """Show every GPU of a node, with its faults, its pods, its partitions and the advised action.

    The exit code is 3 if a GPU has a fault or the node is not ready.
    """
    name = parse_node_name(name.removeprefix("node/"))
    client = await session.client()
    gpus = sorted(await list_gpus(client, name), key=lambda physical: pci_order(physical.gpu.address))
    node_object = await client.get_or_none(NODE.path(name=name))
    if not node_object:
        raise GpuyardError(f"there is no node {name}")
    if not gpus:
        raise GpuyardError(f"{name} has no GPU that gpuyard knows; does its agent run there?")
    allocations, allocation_notes = await _query_allocations(session, name)
    notes = [*_node_notes(node_object, gpus[0]), *allocation_notes]
    slots = [_describe_slot(physical, allocations) for physical in gpus]

    models = Counter(slot["model"] or "unknown" for slot in slots)
    breakdown = ", ".join(f"{count} x {model}" for model, count in models.items())
    parts: list[str | Table] = [f"{name}: {counted(len(slots), 'GPU')}; {breakdown}", *notes, _table(slots)]
    if details := _detail_lines(slots):
        parts += ["", *details]
    found_problem = any(slot["faults"] for slot in slots) or not is_condition_true(node_object, "Ready")
    return CommandResult({"node": name, "notes": notes, "slots": slots}, parts, found_problem)


async def _query_allocations(session: Session, node_name: str) -> tuple[list[Json], list[str]]:
    """Ask the controller which pods have the node's GPUs. If it cannot say, the rest is still shown."""
    try:
        answer = await session.query_controller(history.HOLDS_PATH, node=node_name)
    except GpuyardError as error:
        return [], [f"The pods that use these GPUs cannot be named: {error}"]
    notes = [f"The list of pods may be out of date. {gap['message']}" for gap in answer.get("incomplete", ())]
    return answer["holds"], notes


def _table(slots: Sequence[Json]) -> Table:
    columns: dict[str, Cell] = {
        "SLOT": "slot",
        "MODEL": "model",
        "SERIAL": "serial",
        "UUID": "uuid",
        "DRIVER": "driver",
        "STATE": _state_cell,
        "FIRST FAULT": lambda slot: min((fault["since"] for fault in slot["faults"]), default=None),
        "HOLDER": _pods_cell,
        "PARTITIONS": "picture",
        "ACTION": "action",
    }
    wide_only = ("MODEL", "UUID", "DRIVER", "PARTITIONS")
    return Table(slots, columns, wide_only=wide_only)


def _state_cell(slot: Entry) -> str:
    state = f"{slot['phase']},cordoned" if slot["cordon"] else str(slot["phase"])
    return RedText(state) if slot["faults"] else state


def _pods_cell(slot: Entry) -> str:
    if slot["holders"]:
        return ", ".join(slot["holders"])
    return "in use" if slot["inUse"] else ""


def _detail_lines(slots: Sequence[Json]) -> list[str]:
    lines = [f"{slot['slot']}  {fault['message']}" for slot in slots for fault in slot["faults"]]
    lines += [f"{slot['slot']}  {slot['cordon']}" for slot in slots if slot["cordon"]]
    if pictures := [f"{slot['slot']}  {slot['picture']}" for slot in slots if slot["picture"]]:
        lines += [*pictures, _LEGEND]
    return lines


def _node_notes(node_object: Node, any_gpu: PhysicalGpu) -> Iterator[str]:
    conditions = conditions_by_type(node_object)
    if not is_condition_true(node_object, "Ready"):
        yield "The node is not ready, so all of this may be out of date."
    if maintenance := conditions.get(MAINTENANCE_CONDITION):
        yield f"In maintenance, {maintenance['reason']}: {maintenance['message']}"
    elif node_object["spec"].get("unschedulable"):
        yield "The node is cordoned."
    if conditions.get(VALIDATED_CONDITION, {}).get("status") == "False":
        yield from map(str, failed_stages(node_object["metadata"]))
    # The agent copies its warnings about the node to each of its PhysicalGPUs.
    for notice in any_gpu.status["nodeInfo"].get("notices", ()):
        yield notice["message"]


def _describe_slot(physical: PhysicalGpu, node_allocations: Sequence[Json]) -> Json:
    gpu = physical.gpu
    allocations = [allocation for allocation in node_allocations if allocation["slot"] == gpu.address]
    faults = _faults(physical)
    in_use = is_condition_true(physical.body, ConditionType.IN_USE)
    cordoned = is_condition_true(physical.body, ConditionType.CORDONED)
    return {
        "slot": gpu.address,
        "model": gpu.product_name,
        "serial": gpu.serial,
        "uuid": gpu.uuid,
        "driver": gpu.driver_version,
        "phase": physical.status.get("phase", Phase.PENDING),
        "faults": faults,
        "cordon": conditions_by_type(physical.body)[ConditionType.CORDONED]["message"] if cordoned else None,
        "inUse": in_use,
        "holders": sorted({allocation["pod"] for allocation in allocations}),
        "picture": _draw_partitions(physical, [allocation.get("device", "") for allocation in allocations]),
        "action": advised_action({fault["kind"] for fault in faults}, in_use=in_use, cordoned=cordoned),
    }


def _faults(physical: PhysicalGpu) -> list[Json]:
    """Return the GPU's faults. If it is not in service, its first failed condition counts as one too."""
    faults = [
        {"kind": fault["kind"], "message": fault["message"], "since": fault["since"]}
        for fault in physical.status.get("faults", ())
    ]
    if physical.status.get("phase") not in (Phase.FAILED, Phase.LOST, Phase.PENDING, Phase.INITIALIZING):
        return faults
    conditions = conditions_by_type(physical.body)
    for condition_type in (ConditionType.PRESENT, ConditionType.HEALTHY, ConditionType.DRIVER_READY):
        condition = conditions.get(condition_type, {})
        if condition.get("status") != "False":
            continue
        if all(fault["kind"] != condition["reason"] for fault in faults):
            since = condition["lastTransitionTime"]
            faults.append({"kind": condition["reason"], "message": condition["message"], "since": since})
        break
    return faults


def _draw_partitions(physical: PhysicalGpu, devices_in_use: Sequence[str]) -> str | None:
    """Draw the GPU's virtual functions or MIG instances as a row of boxes."""
    partitioning = physical.gpu.partitioning
    if not (partitioning and partitioning.enabled):
        return None
    if partitioning.functions:
        return "".join(_draw_function(address, devices_in_use) for address in partitioning.functions)

    ends = (start + profile.size for profile in partitioning.profiles for start in profile.starts)
    slices = [".".center(_SLICE_WIDTH)] * max(ends, default=0)
    in_use = physical.partitions_in_use
    for partition in partitioning.partitions:
        size = partition.profile.size
        inner_width = size * _SLICE_WIDTH - 2
        label = partition.profile.name
        if len(label) >= inner_width:
            label = label.partition(".")[0]
        box = f"[{label.ljust(inner_width, '#' if partition.key in in_use else ' ')}]"
        # The box stands in its first slice, and is as wide as all of them.
        slices[partition.start : partition.start + size] = [box] + [""] * (size - 1)
    return "".join(slices).rstrip()


def _draw_function(address: str, devices_in_use: Sequence[str]) -> str:
    address_in_name = re.sub("[:.]", "-", address)
    return "[vf#]" if any(address_in_name in device for device in devices_in_use) else "[vf ]"
