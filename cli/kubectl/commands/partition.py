"""`kubectl gpu partition plan`: runs the agent's partition planner on a node's PhysicalGPUs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.nvsentinel import DEVICES_ANNOTATION
from gpuyard.api.physicalgpu.names import ConditionType, Phase
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.output import CommandResult, Table
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu, list_gpus
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.options import parse_node_name
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import Partition
from gpuyard.domain.partitions import names, planner
from gpuyard.domain.partitions.layouts import MIG, SRIOV, DesiredLayout
from gpuyard.domain.partitions.planner import LayoutPhase, PartitionPlan, PartsInUse
from gpuyard.domain.pci import pci_order
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.consumers import GpuConsumer, list_consumers
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD
from gpuyard.vendors.registry import vendor_profile, vendor_profiles

app = group("Preview changes to a node's MIG instances and SR-IOV virtual functions.")


@dataclass
class _NodePods:
    """What is known of the pods that use a node's GPUs."""

    consumers: list[GpuConsumer] = field(default_factory=list)
    annotations: dict[str, str] = field(default_factory=dict)
    """The agent's annotation on each pod, which has its devices' UUIDs. Device plugin pods have no claim."""

    def using(self, gpu: Gpu, partitions: Sequence[Partition]) -> list[str]:
        """Return the pods on those partitions or, if none are given, on the GPU or its virtual functions."""
        if partitions:
            devices = [replace(gpu, partition=partition) for partition in partitions]
            uuids = [partition.uuid for partition in partitions]
        else:
            functions = gpu.partitioning.functions if gpu.partitioning else ()
            devices = [replace(gpu, pci=replace(gpu.pci, address=at)) for at in (gpu.address, *functions)]
            uuids = [gpu.uuid]
        device_names = {names.base_name(vendor_profile(gpu.vendor).device_name(device)) for device in devices}
        pods = {pod for pod, text in self.annotations.items() if any(uuid and uuid in text for uuid in uuids)}
        for consumer in self.consumers:
            if any(names.base_name(device) in device_names for _, _, device in consumer.devices):
                pods.add(consumer.name)
        return sorted(pods)


@command(app)
async def plan(
    session: Session,
    node: Annotated[
        str, typer.Argument(metavar="NODE", help="The node whose GPUs are planned.", callback=parse_node_name)
    ],
    gpus: Annotated[
        str | None,
        typer.Option(
            help="Plan only the GPUs at these indexes, such as 0,4-7. Each vendor's GPUs are counted from 0 "
            "in PCI order.",
            metavar="INDEX,...",
        ),
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(
            help="Plan for these MIG instances on each GPU, such as 3g.40gb=1,1g.10gb=4.",
            metavar="PROFILE=COUNT,...",
        ),
    ] = None,
    functions: Annotated[
        int | None,
        typer.Option(
            "--virtual-functions",
            help="Plan for this many virtual functions on each GPU.",
            metavar="COUNT",
            min=1,
        ),
    ] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Plan for whole GPUs with no partitions.")] = False,
) -> CommandResult:
    """Show what a layout would change on a node.

    The plan lists the partitions to keep, create and destroy, and the pods that block the change. This
    changes nothing. To apply a layout, create a GPUPartitionLayout. The exit code is 3 if the layout is
    impossible on some GPU.
    """
    if sum((layout is not None, functions is not None, whole)) != 1:
        raise typer.BadParameter("give one of --layout, --virtual-functions and --whole")
    if layout is not None:
        desired = DesiredLayout("", 0, MIG, _parse_profile_counts(layout), 0)
    else:
        desired = DesiredLayout("", 0, SRIOV if functions else None, {}, functions or 0)
    indexes = None if gpus is None else _parse_indexes(gpus)

    client = await session.client()
    selected = list(_select_gpus(await list_gpus(client, node), indexes, desired))
    if absent := sorted(set(indexes or ()) - {index for index, _ in selected}):
        raise GpuyardError(f"{node} has no GPU at index {absent[0]} that can be partitioned that way")
    if not selected:
        raise GpuyardError(f"{node} has no GPU that can be partitioned that way")
    pods = await _read_node_pods(client, node)
    plans = [{"index": index} | _plan_gpu(physical, desired, pods) for index, physical in selected]

    parts: list[str | Table] = [
        Table(plans, {"index": "index", "slot": "slot", "step": "step", "plan": _steps_cell}, shown=False)
    ]
    for entry in plans:
        heading = f"GPU {entry['index']} ({entry['slot']}): {entry['step']}"
        parts.append(f"{heading}, {entry['message']}" if entry["message"] else heading)
        parts += [f"  {step}" for step in _steps(entry)]
    impossible = any(entry["step"] == LayoutPhase.IMPOSSIBLE for entry in plans)
    return CommandResult({"gpus": plans}, parts, found_problem=impossible)


def _select_gpus(
    gpus: Sequence[PhysicalGpu], indexes: Sequence[int] | None, desired: DesiredLayout
) -> Iterator[tuple[int, PhysicalGpu]]:
    """Yield each GPU to plan with its index, which counts within its vendor as in a GPUPartitionLayout."""
    gpus = sorted(gpus, key=lambda physical: pci_order(physical.gpu.address))
    for vendor, profile in vendor_profiles().items():
        if desired.technology not in (None, profile.upstream.partition_technology):
            continue
        vendor_gpus = [physical for physical in gpus if physical.gpu.vendor == vendor]
        for index, physical in enumerate(vendor_gpus):
            is_selected = bool(physical.gpu.partitioning) if indexes is None else index in indexes
            if is_selected:
                yield index, physical


def _plan_gpu(physical: PhysicalGpu, desired: DesiredLayout, pods: _NodePods) -> Json:
    gpu = physical.gpu
    has_driver = is_condition_true(physical.body, ConditionType.DRIVER_READY)
    if has_driver and physical.status.get("phase") != Phase.LOST:
        placements = physical.partitions_in_use
        whole_in_use = is_condition_true(physical.body, ConditionType.IN_USE) and not placements
        result = planner.plan(gpu, desired, PartsInUse(whole_in_use, placements))
    else:
        result = PartitionPlan(LayoutPhase.IMPOSSIBLE, "the GPU does not respond")
    change = result.change
    mode = None
    if change.enabled is not None:
        mode = "on" if change.enabled else "off"
    return physical.identity() | {
        "step": result.phase.value,
        "message": result.message,
        "mode": mode,
        "needsReset": mode is not None and not (gpu.partitioning and gpu.partitioning.switchable),
        "keep": _partition_entries(result.keep),
        "destroy": _partition_entries([item for item in change.destroy if item not in result.blocked]),
        "create": _partition_entries(change.create),
        "blocked": _partition_entries(result.blocked),
        "blockedBy": pods.using(gpu, result.blocked) if result.phase is LayoutPhase.BLOCKED else [],
    }


def _partition_entries(partitions: Sequence[Partition]) -> list[Json]:
    in_order = sorted(partitions, key=lambda partition: partition.start)
    return [{"profile": partition.name, "start": partition.start} for partition in in_order]


def _steps(entry: Json) -> Iterator[str]:
    if entry["mode"]:
        reset = ", which needs a reset or a reboot" if entry["needsReset"] else ""
        yield f"turn MIG {entry['mode']}{reset}"
    for verb in ("keep", "destroy", "create", "blocked"):
        for partition in entry[verb]:
            yield f"{verb:8}{partition['profile']} at slice {partition['start']}"
    if entry["blockedBy"]:
        yield f"in use by {', '.join(entry['blockedBy'])}"


def _steps_cell(entry: Json) -> str:
    return "; ".join(" ".join(step.split()) for step in _steps(entry)) or str(entry["message"])


async def _read_node_pods(client: Client, node: str) -> _NodePods:
    """Read as much as the user may see. Without the pods' names, the plan is still right."""
    pods = _NodePods()
    with suppress(ApiError):
        for metadata in await client.list_metadata(POD.path(), {"fieldSelector": f"spec.nodeName={node}"}):
            name = f"{metadata['namespace']}/{metadata['name']}"
            pods.annotations[name] = metadata.get("annotations", {}).get(DEVICES_ANNOTATION, "")
        pods.consumers = [consumer for consumer in await list_consumers(client) if consumer.node == node]
    return pods


def _parse_profile_counts(text: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for item in text.lower().replace(",", " ").split():
        match = re.fullmatch("([^=]+)=([0-9]{1,2})", item)
        if not match:
            raise typer.BadParameter(
                f"{item!r:.40} is not a MIG profile with a count, such as 1g.10gb=4", param_hint="--layout"
            )
        counts[match[1]] = counts.get(match[1], 0) + int(match[2])
    return counts


def _parse_indexes(text: str) -> list[int]:
    indexes: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,3})(?:-([0-9]{1,3}))?\s*", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise typer.BadParameter(
                f"{item!r:.40} is neither an index such as 3 nor a range such as 4-7", param_hint="--gpus"
            )
        indexes += span
    return indexes
