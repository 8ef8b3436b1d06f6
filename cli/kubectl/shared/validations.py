"""The nodes' last validations, which `kubectl gpu smoke` and the controller leave in an annotation."""

from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import VALIDATION_ANNOTATION
from gpuyard.domain import node_annotations
from gpuyard.domain.validation_stages import StageResult, ValidationStage
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE


def failed_stages(metadata: Json) -> list[ValidationStage]:
    last = node_annotations.parse_validation(metadata.get("annotations", {}).get(VALIDATION_ANNOTATION))
    return [stage for stage in last.stages if stage.result is StageResult.FAILED]


async def failures(client: Client, selector: str | None) -> dict[str, list[ValidationStage]]:
    """By node, for those whose last validation failed."""
    nodes = await client.list_metadata(NODE.path(), {"labelSelector": selector or ""})
    return {node["name"]: stages for node in nodes if (stages := failed_stages(node))}
