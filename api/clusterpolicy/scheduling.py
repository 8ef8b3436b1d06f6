"""Models of the core/v1 types that say where a pod may run."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from gpuyard.api.fields import LabelKey, LabelValue, Model, Opaque, Text, cel_rule, schema_extensions


class Toleration(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "self.?key.orValue('') != '' || self.?operator.orValue('') == 'Exists'",
                "must be Exists when there is no key",
                "operator",
            ),
            cel_rule(
                "self.?operator.orValue('') != 'Exists' || self.?value.orValue('') == ''",
                "must be empty when the operator is Exists",
                "value",
            ),
            cel_rule(
                "!has(self.tolerationSeconds) || self.?effect.orValue('') == 'NoExecute'",
                "needs the effect NoExecute",
                "tolerationSeconds",
            ),
        )
    )

    key: Annotated[str, Field(max_length=317)] | None = None
    """The key of the taint to tolerate. An empty key, with the operator `Exists`, matches every taint."""
    operator: Literal["", "Equal", "Exists", "Lt", "Gt"] | None = None
    """How the taint's value is compared with `value`. The default is `Equal`."""
    value: LabelValue | None = None
    """The value of the taint to tolerate. It must be empty with the operator `Exists`."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The effect of the taint to tolerate. An empty effect matches every effect."""
    toleration_seconds: int | None = None
    """How long a `NoExecute` taint is tolerated."""


class Requirement(Model):
    key: LabelKey
    """The node label or field to compare."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    """How the label or field is compared with `values`."""
    values: list[Text] = Field([], max_length=1024)
    """The values to compare the label or field with."""


class Term(Model):
    match_expressions: list[Requirement] = Field([], max_length=32)
    """Requirements that a node's labels must all meet."""
    match_fields: list[Requirement] = Field([], max_length=32)
    """Requirements that a node's fields must all meet."""


class Terms(Model):
    node_selector_terms: list[Term] = Field(min_length=1, max_length=32)
    """Node selector terms, of which a node must match at least one."""


class Preference(Model):
    weight: int = Field(ge=1, le=100)
    """How much a matching node is preferred, from 1 to 100."""
    preference: Term
    """The node selector term that a preferred node matches."""


class NodeAffinity(Model):
    required_during_scheduling_ignored_during_execution: Terms | None = None
    """The nodes on which the pods may run."""
    preferred_during_scheduling_ignored_during_execution: list[Preference] = Field([], max_length=32)
    """The nodes that the scheduler prefers for the pods."""


class Affinity(Model):
    node_affinity: NodeAffinity | None = None
    """A core/v1 NodeAffinity for the pods."""
    pod_affinity: Opaque | None = None
    """A core/v1 PodAffinity, which is passed to the pods unchanged."""
    pod_anti_affinity: Opaque | None = None
    """A core/v1 PodAntiAffinity, which is passed to the pods unchanged."""
