"""The CustomResourceDefinition of a PhysicalGPU."""

from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import KIND, PLURAL
from gpuyard.api.physicalgpu.status import PhysicalGpuStatus
from gpuyard.api.schema import cluster_resource, openapi

_COLUMNS = (
    ("Node", "string", ".status.nodeInfo.nodeName"),
    ("Model", "string", ".status.capabilities.productName"),
    ("Serial", "string", ".status.identity.serial"),
    ("Phase", "string", ".status.phase"),
    ("State", "string", ".status.driverBinding.managementState"),
    ("Cordoned", "string", '.status.conditions[?(@.type=="Cordoned")].status'),
    ("Age", "date", ".metadata.creationTimestamp"),
)
_WIDE = (
    ("Vendor", "string", ".status.capabilities.vendor"),
    ("Slot", "string", ".status.pciInfo.address"),
    ("InUse", "string", '.status.conditions[?(@.type=="InUse")].status'),
    ("UUID", "string", ".status.currentState.gpuUUID"),
    ("Chassis", "string", ".status.identity.chassisSerial"),
    ("Driver", "string", ".status.driverBinding.driver"),
    ("Version", "string", ".status.currentState.driverVersion"),
    ("Warning", "string", ".status.warnings[0].kind"),
    ("Message", "string", ".status.message"),
)
_SELECTABLE = (
    "nodeInfo.nodeName",
    "phase",
    "identity.serial",
    "identity.chassisSerial",
    "currentState.gpuUUID",
)


def definition() -> Json:
    schema = {
        "description": "One PCI slot of one node, and the GPU in it. A PhysicalGPU names no pod or claim.",
        "type": "object",
        "properties": {
            "spec": {"description": "A PhysicalGPU has no settings, so this is empty.", "type": "object"},
            "status": openapi(PhysicalGpuStatus),
        },
    }
    names = {"kind": KIND, "plural": PLURAL, "shortNames": ["pgpu"]}
    selectable = [{"jsonPath": f".status.{path}"} for path in _SELECTABLE]
    return cluster_resource(names, schema, _COLUMNS, _WIDE, selectableFields=selectable)
