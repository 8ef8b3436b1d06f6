"""Reads the result of each node's last validation, which the controller keeps in a Node annotation."""

from gpuyard.api.maintenance import VALIDATION_ANNOTATION
from gpuyard.domain.node_annotations import ValidationRecord, parse_validation
from gpuyard.domain.validation_stages import StageResult, ValidationStage
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE
from gpuyard.kube.objects import ObjectMeta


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
