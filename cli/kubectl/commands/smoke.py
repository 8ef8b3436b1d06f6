"""What `kubectl gpu smoke` does."""

import asyncio
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, replace

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import VALIDATE_ANNOTATION, VALIDATION_ANNOTATION
from gpuyard.cli.kubectl.shared import cluster
from gpuyard.cli.kubectl.shared.output import CommandResult, Table
from gpuyard.domain import node_annotations
from gpuyard.domain.validation_stages import StageResult, ValidationStage, overall_result
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CLUSTER_POLICY, DEVICE_CLASS, GPU_CLASS, NODE, POD, RESOURCE_CLAIM, Kind
from gpuyard.kube.pods import RESTRICTED_SECURITY_CONTEXT, describe_pod_problem, terminated_state

_POLL_SECONDS = 0.5


async def of_nodes(
    client: Client, names: Sequence[str], selector: str | None, seconds: float
) -> CommandResult:
    """The controller does the work, so the result is the node's condition too."""
    with_gpus = {card.node for card in await cluster.cards(client)}
    if selector:
        names = [
            own["name"]
            for own in await client.list_metadata(NODE.path(), {"labelSelector": selector})
            if own["name"] in with_gpus
        ]
    if absent := sorted(set(names) - with_gpus):
        raise GpuyardError(f"{absent[0]} has no GPU that gpuyard knows")
    if not names:
        raise GpuyardError("no node with a GPU is selected")
    request, deadline, found = (
        secrets.token_hex(8),
        time.monotonic() + seconds,
        dict[str, Sequence[ValidationStage]](),
    )
    for name in names:
        await _request(client, name, request)
    for name in names:
        while (last := await _last(client, name)).request != request:
            if time.monotonic() > deadline:
                raise GpuyardError(
                    f"after {seconds:g} s {name} has no result; it needs a policy, "
                    "and a node that is ready and not in maintenance"
                )
            await asyncio.sleep(_POLL_SECONDS)
        found[name] = last.stages
    return _answer(found)


async def validate_class(
    client: Client, name: str, namespace: str, image: str | None, seconds: float
) -> CommandResult:
    """As a tenant would get it: in their namespace, under their quota, and not as root."""
    if pooled := await client.get_or_none(GPU_CLASS.path(name=name)):
        name = _variant(pooled.get("status", {}).get("deviceClassNames", []), name)
    elif not await client.get_or_none(DEVICE_CLASS.path(name=name)):
        raise GpuyardError(f"there is no GPUClass or DeviceClass {name}")
    own, deadline = f"gpuyard-smoke-{secrets.token_hex(4)}", time.monotonic() + seconds
    container = {
        "name": "validate",
        "image": image or await _agent_image(client),
        "args": ["validate", "--report=/dev/termination-log"],
        "securityContext": RESTRICTED_SECURITY_CONTEXT,
        "resources": {"claims": [{"name": "gpu"}]},
    }
    specs: dict[Kind, Json] = {
        RESOURCE_CLAIM: {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": name}}]}},
        POD: {
            "restartPolicy": "Never",
            "containers": [container],
            "resourceClaims": [{"name": "gpu", "resourceClaimName": own}],
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        },
    }
    async with AsyncExitStack() as made:
        for kind, spec in specs.items():
            pod = await client.create(kind.path(namespace), kind.manifest(own, namespace, spec))
            made.push_async_callback(client.delete, kind.path(namespace, own), {})
        while not terminated_state(pod) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            pod = await client.get(POD.path(namespace, own))
    if not (
        stages := node_annotations.parse_termination_message((terminated_state(pod) or {}).get("message", ""))
    ):
        why = describe_pod_problem(pod) or f"it did not end within {seconds:g} s"
        raise GpuyardError(f"a pod with a claim for {name} gave no result: {why}")
    answer = _answer({(node := pod["spec"]["nodeName"]): stages})
    # Only the controller's result is kept, so the failure would otherwise show nowhere but here.
    asked = (
        await cluster.if_allowed(_request(client, node, own))
        if overall_result(stages) is StageResult.FAILED
        else None
    )
    if asked:
        note = f"The controller now validates {node}, and `kubectl gpu status` will show a failure."
        return replace(answer, parts=[*answer.parts, note])
    return answer


async def _last(client: Client, node: str) -> node_annotations.ValidationRecord:
    return node_annotations.parse_validation(
        (await client.get(NODE.path(name=node)))["metadata"].get("annotations", {}).get(VALIDATION_ANNOTATION)
    )


async def _request(client: Client, node: str, request: str) -> Json:
    return await client.patch(
        NODE.path(name=node), {"metadata": {"annotations": {VALIDATE_ANNOTATION: request}}}
    )


def _variant(variants: Sequence[str], name: str) -> str:
    """A class whose GPUs are shared may have no whole one."""
    if not variants:
        raise GpuyardError(f"the GPUClass {name} has no DeviceClass yet")
    return next((own for own in variants if own.startswith(f"{name}.time-slicing.")), variants[0])


async def _agent_image(client: Client) -> str:
    images = [
        image
        for policy in await cluster.list_required(client, CLUSTER_POLICY)
        if (image := policy.get("status", {}).get("image"))
    ]
    if not images:
        raise GpuyardError("no policy is in force, so give --image")
    return str(images[0])


def _answer(found: Mapping[str, Sequence[ValidationStage]]) -> CommandResult:
    rows = [{"node": node, **asdict(own)} for node, stages in found.items() for own in stages]
    nodes = [
        {"node": node, "result": overall_result(stages), "stages": list(map(asdict, stages))}
        for node, stages in found.items()
    ]
    table = Table(
        rows, {"NODE": "node", "VENDOR": "vendor", "STAGE": "name", "RESULT": "result", "MESSAGE": "message"}
    )
    return CommandResult(
        {"nodes": nodes}, [table], any(own["result"] is not StageResult.PASSED for own in nodes)
    )
