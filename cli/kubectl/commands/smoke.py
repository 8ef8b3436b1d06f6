"""`kubectl gpu smoke`: validates GPUs on demand: whole nodes, one GPU or one device of a class."""

import asyncio
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, replace
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.cli.kubectl.shared.cluster import if_allowed, list_required
from gpuyard.cli.kubectl.shared.command import Selector, command, group
from gpuyard.cli.kubectl.shared.gpu_target import GpuFlags, resolve_target
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Table
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu, list_gpu_rows
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.validations import request_validation, validate_and_wait
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.node_annotations import parse_termination_message
from gpuyard.domain.reported_faults import reported_faults
from gpuyard.domain.validation_stages import StageResult, ValidationStage, overall_result
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.kinds import (
    CLUSTER_POLICY,
    DEVICE_CLASS,
    GPU_CLASS,
    NODE,
    PHYSICAL_GPU,
    POD,
    RESOURCE_CLAIM,
)
from gpuyard.kube.objects import Pod
from gpuyard.kube.pods import RESTRICTED_SECURITY_CONTEXT, describe_pod_problem, terminated_state
from gpuyard.vendors.registry import vendor_profiles

app = group()

_POLL_SECONDS = 0.5
_RELEASE_SECONDS = 5
_COLUMNS: dict[str, Cell] = {
    "NODE": "node",
    "VENDOR": "vendor",
    "STAGE": "name",
    "RESULT": "result",
    "MESSAGE": "message",
}


@command(app)
async def smoke(
    session: Session,
    nodes: Annotated[
        list[str] | None, typer.Argument(metavar="[NODE]...", help="Test the free GPUs of these nodes.")
    ] = None,
    selector: Selector = None,
    gpu: Annotated[
        str | None,
        typer.Option(
            "--gpu",
            help="Test this GPU even while it is cordoned or has a fault; it stays out of service. "
            "Give its serial, its UUID or NODE/PCI_ADDRESS.",
            metavar="GPU",
        ),
    ] = None,
    class_name: Annotated[
        str | None,
        typer.Option(
            "--class",
            help="Test one device of this GPUClass or DeviceClass, from an ordinary pod in your namespace.",
            metavar="NAME",
        ),
    ] = None,
    image: Annotated[
        str | None,
        typer.Option(
            "--image", help="With --class, run this image in place of the agent's.", metavar="IMAGE"
        ),
    ] = None,
    timeout: Annotated[
        float, typer.Option(help="Wait this long for the results.", metavar="SECONDS", min=1)
    ] = 360,
) -> CommandResult:
    """Test that free GPUs work, by running the validator in a pod. The exit code is 3 unless all pass."""
    if sum(map(bool, (nodes, selector, gpu, class_name))) != 1:
        raise typer.BadParameter("give one of NODE, --selector and --class, or --gpu")
    client = await session.client()
    if gpu:
        resolved = await resolve_target(session, GpuFlags([gpu]))
        if not resolved.gpus:
            raise GpuyardError(f"no node has the GPU {gpu} now, so it cannot be tested")
        return await validate_gpus(client, resolved.gpus, timeout)
    if class_name:
        return await validate_class(client, class_name, session.effective_namespace(), image, timeout)
    return await validate_nodes(client, nodes or [], selector, timeout)


async def validate_nodes(
    client: Client, nodes: Sequence[str], selector: str | None, seconds: float
) -> CommandResult:
    """Ask the controller to validate the nodes, so that the result also becomes each Node's condition."""
    gpu_nodes = {row.node for row in await list_gpu_rows(client)}
    if selector:
        selected = await client.list_metadata(NODE.path(), {"labelSelector": selector})
        nodes = [metadata["name"] for metadata in selected if metadata["name"] in gpu_nodes]
    if unknown := sorted(set(nodes) - gpu_nodes):
        raise GpuyardError(f"{unknown[0]} has no GPU that gpuyard knows")
    if not nodes:
        raise GpuyardError("no node with a GPU is selected")

    records = await validate_and_wait(client, dict.fromkeys(nodes, ()), seconds)
    result = _render({node: record.stages for node, record in records.items()})
    notes = [f"{node}/{gpu}" for node, record in records.items() for gpu in record.gpus]
    return replace(result, parts=[*result.parts, *notes])


async def validate_gpus(client: Client, gpus: Sequence[PhysicalGpu], seconds: float) -> CommandResult:
    """Ask the controller to test the GPUs, which it can do while they are out of service."""
    addresses: dict[str, list[str]] = {}
    for physical in gpus:
        await _require_testable(client, physical, min(seconds, _RELEASE_SECONDS))
        addresses.setdefault(physical.node, []).append(physical.gpu.address)
    records = await validate_and_wait(client, addresses, seconds)
    entries: list[Json] = []
    rows: list[Json] = []
    notes = []
    for physical in gpus:
        record = records[physical.node]
        found = next((gpu for gpu in record.gpus if gpu.address == physical.gpu.address), None)
        if not found:
            raise GpuyardError(f"the controller has not tested {physical}; is it older than this plugin?")
        stages = [asdict(stage) for stage in found.stages]
        rows += [{"node": physical.node, **stage} for stage in stages]
        entries.append(
            physical.identity() | {"result": found.result, "message": found.message, "stages": stages}
        )
        notes.append(f"{physical} {found.result}: {found.message}")
    all_passed = all(entry["result"] is StageResult.PASSED for entry in entries)
    return CommandResult({"gpus": entries}, [Table(rows, _COLUMNS), *notes], found_problem=not all_passed)


async def _require_testable(client: Client, physical: PhysicalGpu, seconds: float) -> None:
    """Wait for up to `seconds`, because the GPU of a test that has just ended looks busy for a moment."""
    for fault in reported_faults(physical.status):
        if fault.kind in (UnavailableReason.LOST, UnavailableReason.HUNG):
            raise GpuyardError(
                f"{physical} cannot be tested, because it is {fault.kind.lower()}: {fault.message}"
            )
    deadline = time.monotonic() + seconds
    body = physical.body
    while is_condition_true(body, ConditionType.IN_USE):
        if time.monotonic() >= deadline:
            raise GpuyardError(f"{physical} is still in use; `kubectl gpu drain` evicts its pods")
        await asyncio.sleep(min(_POLL_SECONDS, seconds))
        body = await client.get(PHYSICAL_GPU.path(name=physical.name))


async def validate_class(
    client: Client, class_name: str, namespace: str, image: str | None, seconds: float
) -> CommandResult:
    """Claim a device as a workload would: in its namespace, under its quota, and not as root."""
    device_class = await _resolve_device_class(client, class_name)
    pod_name = f"gpuyard-smoke-{secrets.token_hex(4)}"
    image = image or await _agent_image(client)
    pod = await _run_validator_pod(client, namespace, pod_name, device_class, image, seconds)
    stages = parse_termination_message((terminated_state(pod) or {}).get("message", ""))
    if not stages:
        cause = describe_pod_problem(pod) or f"it did not end within {seconds:g} s"
        raise GpuyardError(f"a pod with a claim for {device_class} gave no result: {cause}")

    node = pod["spec"]["nodeName"]
    result = _render({node: stages})
    # Only the controller's validations are stored, so this failure would otherwise show nowhere but here.
    if overall_result(stages) is StageResult.FAILED:
        patched_node = await if_allowed(request_validation(client, node, pod_name))
        if patched_node:
            note = f"The controller now validates {node}, and `kubectl gpu status` will show a failure."
            return replace(result, parts=[*result.parts, note])
    return result


async def _run_validator_pod(
    client: Client, namespace: str, name: str, device_class: str, image: str, seconds: float
) -> Pod:
    """Return the pod as it was when it ended or the time ran out. It and its claim are then deleted."""
    deadline = time.monotonic() + seconds
    claim_spec = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": device_class}}]}}
    async with AsyncExitStack() as cleanup:
        await client.create(
            RESOURCE_CLAIM.path(namespace), RESOURCE_CLAIM.manifest(name, namespace, claim_spec)
        )
        cleanup.push_async_callback(client.delete, RESOURCE_CLAIM.path(namespace, name), {})
        pod = await client.create(POD.path(namespace), POD.manifest(name, namespace, _pod_spec(name, image)))
        cleanup.push_async_callback(client.delete, POD.path(namespace, name), {})
        while not terminated_state(pod) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            pod = await client.get(POD.path(namespace, name))
    return pod


def _pod_spec(claim_name: str, image: str) -> Json:
    container = {
        "name": "validate",
        "image": image,
        "args": ["validate", "--report=/dev/termination-log"],
        "securityContext": RESTRICTED_SECURITY_CONTEXT,
        "resources": {"claims": [{"name": "gpu"}]},
    }
    taints = [profile.upstream.node_taint for profile in vendor_profiles().values()]
    return {
        "restartPolicy": "Never",
        "containers": [container],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": claim_name}],
        "tolerations": [{"key": taint, "operator": "Exists"} for taint in taints if taint],
    }


async def _resolve_device_class(client: Client, name: str) -> str:
    gpu_class = await client.get_or_none(GPU_CLASS.path(name=name))
    if not gpu_class:
        if not await client.get_or_none(DEVICE_CLASS.path(name=name)):
            raise GpuyardError(f"there is no GPUClass or DeviceClass {name}")
        return name
    variants: list[str] = gpu_class.get("status", {}).get("deviceClassNames", [])
    if not variants:
        raise GpuyardError(f"the GPUClass {name} has no DeviceClass yet")
    # If the class's GPUs are shared, it may have no whole GPU to claim.
    return next((variant for variant in variants if variant.startswith(f"{name}.time-slicing.")), variants[0])


async def _agent_image(client: Client) -> str:
    for policy in await list_required(client, CLUSTER_POLICY):
        if image := policy.get("status", {}).get("image"):
            return str(image)
    raise GpuyardError("no ClusterPolicy is active, so the agent's image is unknown; give --image")


def _render(results: Mapping[str, Sequence[ValidationStage]]) -> CommandResult:
    rows = [{"node": node, **asdict(stage)} for node, stages in results.items() for stage in stages]
    nodes = [
        {"node": node, "result": overall_result(stages), "stages": [asdict(stage) for stage in stages]}
        for node, stages in results.items()
    ]
    all_passed = all(node["result"] is StageResult.PASSED for node in nodes)
    return CommandResult({"nodes": nodes}, [Table(rows, _COLUMNS)], found_problem=not all_passed)
