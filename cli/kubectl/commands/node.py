"""`kubectl gpu node`: every GPU of one node, with its pods, its partitions and what to do about it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MAINTENANCE_CONDITION, VALIDATED_CONDITION
from gpuyard.api.physicalgpu.names import ConditionType, Phase
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.gpu_health import fault_entries, next_step, warning_entries
from gpuyard.cli.kubectl.shared.gpu_pods import query_allocations
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Entry, RedText, Table, counted
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu, list_gpus
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.validations import failed_stages
from gpuyard.cli.options import parse_node_name
from gpuyard.domain.pci import pci_order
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
    """Show every GPU of a node, with its faults, warnings, pods and partitions, and the advised action.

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
    allocations, allocation_notes = await query_allocations(session, [name])
    notes = [*_node_notes(node_object, gpus[0]), *allocation_notes]
    slots = [_describe_slot(physical, allocations.get(name, [])) for physical in gpus]

    models = Counter(slot["model"] or "unknown" for slot in slots)
    breakdown = ", ".join(f"{count} x {model}" for model, count in models.items())
    parts: list[str | Table] = [f"{name}: {counted(len(slots), 'GPU')}; {breakdown}", *notes, _table(slots)]
    if details := _detail_lines(slots):
        parts += ["", *details]
    found_problem = any(slot["faults"] for slot in slots) or not is_condition_true(node_object, "Ready")
    return CommandResult({"node": name, "notes": notes, "slots": slots}, parts, found_problem)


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
    if slot["warnings"]:
        state += ",warning"
    return RedText(state) if slot["faults"] else state


def _pods_cell(slot: Entry) -> str:
    if slot["holders"]:
        return ", ".join(slot["holders"])
    return "in use" if slot["inUse"] else ""


def _detail_lines(slots: Sequence[Json]) -> list[str]:
    lines = [f"{slot['slot']}  {line}" for slot in slots for line in _finding_lines(slot)]
    lines += [f"{slot['slot']}  {slot['cordon']}" for slot in slots if slot["cordon"]]
    if pictures := [f"{slot['slot']}  {slot['picture']}" for slot in slots if slot["picture"]]:
        lines += [*pictures, _LEGEND]
    return lines


def _finding_lines(slot: Json) -> Iterator[str]:
    for prefix, findings in (("", slot["faults"]), ("warning: ", slot["warnings"])):
        for finding in findings:
            origin = f" (it began in {finding['origin']})" if "origin" in finding else ""
            yield f"{prefix}{finding['message']}{origin}"
            if "evidence" in finding:
                yield f"  evidence: {finding['evidence']}"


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
    faults = fault_entries(physical)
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
        "warnings": warning_entries(physical),
        "cordon": conditions_by_type(physical.body)[ConditionType.CORDONED]["message"] if cordoned else None,
        "inUse": in_use,
        "holders": sorted({allocation["pod"] for allocation in allocations}),
        "picture": _draw_partitions(physical, [allocation.get("device", "") for allocation in allocations]),
        "action": next_step(physical),
    }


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
