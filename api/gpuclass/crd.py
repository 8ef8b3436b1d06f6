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
    """The key of a PhysicalGPU label."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How the label is compared with `values`, as in any Kubernetes label selector."""
    values: Annotated[list[LabelValue], Field(max_length=1024)] | None = None
    """The label values to compare with. `In` and `NotIn` need them, and the other operators take none."""


class Selector(Model):
    match_labels: Labels | None = None
    """Labels that a PhysicalGPU must have, each with exactly this value."""
    match_expressions: Annotated[list[Requirement], Field(max_length=32)] | None = None
    """Requirements that a PhysicalGPU's labels must all meet, in addition to `matchLabels`."""


class Filter(Model):
    allow: _Names | None = None
    """The only names that get a DeviceClass. An empty or unset list allows every name."""
    deny: _Names | None = None
    """The names that get no DeviceClass, even if `allow` lists them."""


class ClassSpec(Model):
    """Which GPUs are in the class, and which of their partitions and sharing modes get a DeviceClass."""

    selector: Selector | None = None
    """Selects PhysicalGPUs by their labels. An empty or unset selector selects every GPU except the
    integrated ones.
    """
    partition_filter: Filter | None = None
    """Limits which partition profiles get a DeviceClass. Profiles are named as in a PhysicalGPU's
    `partitionSupport.profiles`.
    """
    sharing_filter: Filter | None = None
    """Limits which sharing modes get a DeviceClass. The modes are `time-slicing` and `mps`, as in a
    PhysicalGPU's `gpuyard.dev/sharing.*` labels.
    """


class ClassStatus(Model):
    """How many GPUs are in the class, and which DeviceClasses were generated for it."""

    matching_count: int | None = Field(None, alias="matchingPhysicalGPUCount")
    """The number of PhysicalGPUs that the selector matches, whatever their state."""
    device_class_names: Annotated[list[Text], Field(max_length=MAX_DEVICE_CLASSES)] | None = None
    """The names of the DeviceClasses that were generated for this GPUClass."""
    conditions: Conditions = Field([])
    """The condition `Ready` says whether the DeviceClasses are up to date, with the reason `Reconciled` or
    `Failed`. It says nothing about the health of any GPU.
    """


_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = (
    ("Ready", "string", f"{_READY}.status"),
    ("GPUs", "integer", ".status.matchingPhysicalGPUCount"),
    ("DeviceClasses", "string", ".status.deviceClassNames"),
    ("Age", "date", ".metadata.creationTimestamp"),
)


def definition() -> Json:
    schema = {
        "description": "A pool of PhysicalGPUs, selected by label, for which DeviceClasses are generated.",
        "type": "object",
        **schema_extensions(SHORT_NAME_RULE),
        "properties": {"spec": openapi(ClassSpec), "status": openapi(ClassStatus)},
    }
    names = {"kind": KIND, "plural": PLURAL, "shortNames": ["gpucls"]}
    return cluster_resource(names, schema, _COLUMNS, [("Message", "string", f"{_READY}.message")])
