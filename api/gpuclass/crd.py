"""The models of a GPUClass, and its CustomResourceDefinition."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from gpuyard.api.fields import (
    SHORT_NAME_RULE,
    Conditions,
    LabelKey,
    Labels,
    LabelValue,
    Model,
    Text,
    cel_rule,
    schema_extensions,
)
from gpuyard.api.gpuclass.names import KIND, PLURAL
from gpuyard.api.json_types import Json
from gpuyard.api.schema import cluster_resource, openapi

MAX_DEVICE_CLASSES = 256

_Names = Annotated[list[Annotated[str, Field(min_length=1, max_length=63)]], Field(max_length=64)]


class Requirement(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "(self.operator in ['In', 'NotIn']) == (size(self.?values.orValue([])) > 0)",
                "In and NotIn need values, and Exists and DoesNotExist take none",
                "values",
            )
        )
    )

    key: LabelKey
    """A label of the PhysicalGPU."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """As in any label selector."""
    values: Annotated[list[LabelValue], Field(max_length=1024)] | None = None
    """For `In` and `NotIn`."""


class Selector(Model):
    match_labels: Labels | None = None
    """Each acts as `In` with one value."""
    match_expressions: Annotated[list[Requirement], Field(max_length=32)] | None = None
    """All of them must hold, and `matchLabels` too."""


class Filter(Model):
    allow: _Names | None = None
    """Only these. Empty or unset is all."""
    deny: _Names | None = None
    """Not these, even if they are allowed."""


class ClassSpec(Model):
    selector: Selector | None = None
    """Picks PhysicalGPUs by their labels. Empty or unset is all but the integrated ones."""
    partition_filter: Filter | None = None
    """The profiles that get a DeviceClass, named as in a PhysicalGPU's `partitionSupport.profiles`."""
    sharing_filter: Filter | None = None
    """The same for the modes in its `gpuyard.dev/sharing.*` labels: `time-slicing` and `mps`."""


class ClassStatus(Model):
    matching_count: int | None = Field(None, alias="matchingPhysicalGPUCount")
    """How many the selector matches, in whatever state."""
    device_class_names: Annotated[list[Text], Field(max_length=MAX_DEVICE_CLASSES)] | None = None
    """All that were generated for it."""
    conditions: Conditions = Field([])
    """`Ready`, with the reason `Reconciled` or `Failed`. It says nothing of any GPU."""


_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = (
    ("Ready", "string", f"{_READY}.status"),
    ("GPUs", "integer", ".status.matchingPhysicalGPUCount"),
    ("DeviceClasses", "string", ".status.deviceClassNames"),
    ("Age", "date", ".metadata.creationTimestamp"),
)


def definition() -> Json:
    schema = {
        "description": "A pool of PhysicalGPUs, for which DeviceClasses are generated.",
        "type": "object",
        **schema_extensions(SHORT_NAME_RULE),
        "properties": {"spec": openapi(ClassSpec), "status": openapi(ClassStatus)},
    }
    names = {"kind": KIND, "plural": PLURAL, "shortNames": ["gpucls"]}
    return cluster_resource(names, schema, _COLUMNS, [("Message", "string", f"{_READY}.message")])
