"""Requests validations and reads their results, both through annotations of the Node."""

import asyncio
import secrets
import time
from collections.abc import Mapping, Sequence

from gpuyard.api.errors import GpuyardError
from gpuyard.api.maintenance import VALIDATE_ANNOTATION, VALIDATION_ANNOTATION
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.domain.node_annotations import ValidationRecord, parse_validation
from gpuyard.domain.validation_request import request_value
from gpuyard.domain.validation_stages import StageResult, ValidationStage
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE
from gpuyard.kube.objects import Node, ObjectMeta

_POLL_SECONDS = 0.5


async def request_validation(client: Client, node: str, request: str) -> Node:
    return await client.patch(
        NODE.path(name=node), {"metadata": {"annotations": {VALIDATE_ANNOTATION: request}}}
    )


async def validate_and_wait(
    client: Client, gpus_by_node: Mapping[str, Sequence[str]], seconds: float
) -> dict[str, ValidationRecord]:
    """Have each node validated, with the GPUs at those PCI addresses even if they are out of service."""
    request_id = secrets.token_hex(8)
    requests = {node: request_value(request_id, addresses) for node, addresses in gpus_by_node.items()}
    deadline = time.monotonic() + seconds
    for node, request in requests.items():
        if not await if_allowed(request_validation(client, node, request)):
            raise GpuyardError(
                f"you may not patch the Node {node}, and that is how a validation is requested; "
                "`smoke --class` needs rights only in your own namespace"
            )
    records: dict[str, ValidationRecord] = {}
    for node, request in requests.items():
        while node not in records:
            record = last_validation((await client.get(NODE.path(name=node)))["metadata"])
            if record.request == request:
                records[node] = record
            elif time.monotonic() > deadline:
                raise GpuyardError(
                    f"{node} has no result after {seconds:g} s; a validation needs a ClusterPolicy, "
                    "and a node that is ready and not in maintenance"
                )
            else:
                await asyncio.sleep(_POLL_SECONDS)
    return records


def last_validation(node_metadata: ObjectMeta) -> ValidationRecord:
    return parse_validation(node_metadata.get("annotations", {}).get(VALIDATION_ANNOTATION))


def failed_stages(node_metadata: ObjectMeta) -> list[ValidationStage]:
    return [stage for stage in last_validation(node_metadata).stages if stage.result is StageResult.FAILED]


async def list_failed_validations(client: Client, selector: str | None) -> dict[str, list[ValidationStage]]:
    """Return the failed stages of each node whose last validation failed."""
    failures = {}
    for metadata in await client.list_metadata(NODE.path(), {"labelSelector": selector or ""}):
        if stages := failed_stages(metadata):
            failures[metadata["name"]] = stages
    return failures
