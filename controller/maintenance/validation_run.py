"""Names the validation that ends a maintenance.

The validation reconciler runs it for every node in the step Validating, and stores the result on the Node.
The step waits for that result.
"""

from gpuyard.api.maintenance import VALIDATION_ANNOTATION
from gpuyard.controller.cache.views import NodeView
from gpuyard.domain.digest import digest
from gpuyard.domain.node_annotations import ActiveMaintenance, ValidationRecord, parse_validation


def validation_token(active: ActiveMaintenance) -> str:
    return digest(active.owner, active.since)


def validation_pod_name(node: str, token: str) -> str:
    return f"gpuyard-validate-{digest(node, token)}"


def last_validation(node: NodeView) -> ValidationRecord:
    return parse_validation(node.annotations.get(VALIDATION_ANNOTATION))
