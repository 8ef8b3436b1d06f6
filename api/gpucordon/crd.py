"""The models of a GPUCordon, and its CustomResourceDefinition."""

from typing import Annotated

from pydantic import ConfigDict, Field

from gpuyard.api.eviction import EvictionRules
from gpuyard.api.fields import Conditions, Model, Name, PciAddress, Text, cel_rule, schema_extensions
from gpuyard.api.gpucordon.names import CORDONED, DRAINED, KIND, PLURAL
from gpuyard.api.json_types import Json
from gpuyard.api.schema import cluster_resource, openapi

MAX_GPUS = 16
MAX_PODS = 64

_Identifier = Annotated[str, Field(max_length=128, pattern=r"^\S(.*\S)?$")]


class CordonSpec(EvictionRules):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "[has(self.serial), has(self.uuid), has(self.node)].exists_one(given, given)",
                "set exactly one of serial, uuid and node",
            ),
            cel_rule("has(self.node) == has(self.slot)", "node and slot go together"),
        )
    )

    serial: _Identifier | None = None
    """Cordon every GPU of the board that has this serial, on whichever node it is."""
    uuid: _Identifier | None = None
    """Cordon the GPU that has this UUID, on whichever node it is."""
    node: Name | None = None
    """Together with `slot`, cordon whichever GPU is in that PCI slot of this node."""
    slot: PciAddress | None = None
    """The PCI address of the slot on `node`, such as `0000:3b:00.0`."""
    reason: str = Field(min_length=1, max_length=256)
    """Why the GPUs are out of service, such as a ticket's number."""
    drain: bool = False
    """Also evict the pods that use these GPUs."""


class CoveredGpu(Model):
    node: Text
    """The node that the GPU is in."""
    slot: Text
    """The GPU's PCI address."""
    serial: Text | None = None
    """The serial of the GPU's board."""
    uuid: Text | None = None
    """The UUID that the driver gives the GPU."""


class RemainingPod(Model):
    name: Annotated[str, Field(max_length=317)]
    """The pod, as `namespace/name`."""
    state: Annotated[str, Field(max_length=1024)]
    """`ending` if the pod is terminating, and otherwise why it could not be evicted."""
    needs: list[Text] = Field([], max_length=8)
    """The fields of the spec that would allow the pod's eviction."""


class CordonStatus(Model):
    observed_generation: int = 0
    """The generation of the spec that this status describes."""
    conditions: Conditions = Field([])
    """The condition `Cordoned`, and also `Drained` if `drain` is set."""
    gpus: list[CoveredGpu] = Field([], max_length=MAX_GPUS)
    """The GPUs that the cordon covers now."""
    pods: list[RemainingPod] = Field([], max_length=MAX_PODS)
    """The pods that the drain still waits for."""


_COLUMNS = (
    ("Node", "string", ".status.gpus[0].node"),
    ("Slot", "string", ".status.gpus[0].slot"),
    *((name, "string", f'.status.conditions[?(@.type=="{name}")].status') for name in (CORDONED, DRAINED)),
    ("Reason", "string", ".spec.reason"),
    ("Age", "date", ".metadata.creationTimestamp"),
)
_WIDE = (("Serial", "string", ".status.gpus[0].serial"), ("UUID", "string", ".status.gpus[0].uuid"))


def definition() -> Json:
    schema = {
        "description": "Takes GPUs out of service for as long as it exists.",
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": openapi(CordonSpec), "status": openapi(CordonStatus)},
    }
    return cluster_resource({"kind": KIND, "plural": PLURAL}, schema, _COLUMNS, _WIDE)
