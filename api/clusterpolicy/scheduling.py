"""Kubernetes' own types for where a pod may run."""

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
    operator: Literal["", "Equal", "Exists", "Lt", "Gt"] | None = None
    value: LabelValue | None = None
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = None


class Requirement(Model):
    key: LabelKey
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: list[Text] = Field([], max_length=1024)


class Term(Model):
    match_expressions: list[Requirement] = Field([], max_length=32)
    match_fields: list[Requirement] = Field([], max_length=32)


class Terms(Model):
    node_selector_terms: list[Term] = Field(min_length=1, max_length=32)


class Preference(Model):
    weight: int = Field(ge=1, le=100)
    preference: Term


class NodeAffinity(Model):
    required_during_scheduling_ignored_during_execution: Terms | None = None
    preferred_during_scheduling_ignored_during_execution: list[Preference] = Field([], max_length=32)


class Affinity(Model):
    node_affinity: NodeAffinity | None = None
    pod_affinity: Opaque | None = None
    pod_anti_affinity: Opaque | None = None
