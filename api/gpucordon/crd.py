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
    """Every GPU of the board with this serial, on any node."""
    uuid: _Identifier | None = None
    """This GPU, on any node."""
    node: Name | None = None
    """With `slot`: whichever card is there."""
    slot: PciAddress | None = None
    """A PCI address, such as `0000:3b:00.0`."""
    reason: str = Field(min_length=1, max_length=256)
    """Why, for the next person."""
    drain: bool = False
    """Also evict the pods that have these GPUs."""


class CoveredGpu(Model):
    node: Text
    """Where it is."""
    slot: Text
    """Its PCI address."""
    serial: Text | None = None
    """Its board's."""
    uuid: Text | None = None
    """The driver's."""


class RemainingPod(Model):
    name: Annotated[str, Field(max_length=317)]
    """As `namespace/name`."""
    state: Annotated[str, Field(max_length=1024)]
    """That it is ending, or why it could not be evicted."""
    needs: list[Text] = Field([], max_length=8)
    """The fields of the spec that would allow its eviction."""


class CordonStatus(Model):
    observed_generation: int = 0
    """The generation of the spec that the rest describes."""
    conditions: Conditions = Field([])
    """`Cordoned`, and with `drain` also `Drained`."""
    gpus: list[CoveredGpu] = Field([], max_length=MAX_GPUS)
    """Those that it covers now."""
    pods: list[RemainingPod] = Field([], max_length=MAX_PODS)
    """Those that a drain still waits for."""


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
