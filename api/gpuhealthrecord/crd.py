"""The CustomResourceDefinition of a GPUHealthRecord."""

from gpuyard.api.gpuhealthrecord.names import KIND, PLURAL
from gpuyard.api.gpuhealthrecord.status import HealthRecord
from gpuyard.api.json_types import Json
from gpuyard.api.schema import cluster_resource, openapi

_COLUMNS = (
    ("Serial", "string", ".status.card.serial"),
    ("Node", "string", ".status.location.node"),
    ("Slot", "string", ".status.location.slot"),
    ("Fault", "string", ".status.faults[0].kind"),
    ("Verdict", "string", ".status.verdict.kind"),
    ("Age", "date", ".metadata.creationTimestamp"),
)
_WIDE = (("Model", "string", ".status.card.model"), ("Message", "string", ".status.verdict.message"))


def definition() -> Json:
    schema = {
        "description": "The faults of one card, wherever it has been. It names no pod or namespace.",
        "type": "object",
        "properties": {
            "spec": {"description": "A GPUHealthRecord has no settings, so this is empty.", "type": "object"},
            "status": openapi(HealthRecord),
        },
    }
    names = {"kind": KIND, "plural": PLURAL, "shortNames": ["ghr"]}
    # Without a status subresource, one write changes both the status and the label that the agents select
    # by, and a restore from a backup brings the status back.
    return cluster_resource(names, schema, _COLUMNS, _WIDE, subresources={})
