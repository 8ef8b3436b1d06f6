"""Field types and CEL rules that the custom resources' models share.

Every string and list has a maximum size, because the API server needs one to bound the cost of a CEL rule.
"""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

# Matches the numbers that are no port: 0, and those above 65535.
_NO_PORT = "0+|[0-9]{6,}|[7-9][0-9]{4}|6[6-9][0-9]{3}|65[6-9][0-9]{2}|655[4-9][0-9]|6553[6-9]"


class Model(BaseModel):
    """The base of every resource model.

    It keeps fields that only a later release knows, so that a status can report them as ignored.
    """

    model_config = ConfigDict(
        alias_generator=to_camel, extra="allow", frozen=True, use_attribute_docstrings=True
    )

    def stored(self) -> dict[str, Any]:
        """Return the fields that were set, in the JSON form that the API server stores."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


def cel_unchanged(name: str) -> str:
    """Return a CEL expression that is true if an update leaves the spec's field `name` unchanged.

    It avoids comparing optionals, because the API server estimates the cost of that as unbounded.
    """
    new = f"self.spec.{name}"
    old = f"oldSelf.spec.{name}"
    return f"(has({new}) ? has({old}) && {new} == {old} : !has({old}))"


def cel_rule(condition: str, message: str, field: str | None = None) -> dict[str, str]:
    """Return a validation rule. The API server rejects a value for which the CEL `condition` is false."""
    return {"rule": condition, "message": message} | ({"fieldPath": f".{field}"} if field else {})


def schema_extensions(*rules: dict[str, str], keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the `x-kubernetes-*` keys for these validation rules.

    With `keys`, the schema is that of a list in which no two items may agree in all of those fields.
    """
    extensions: dict[str, Any] = {}
    if keys:
        extensions["x-kubernetes-list-type"] = "map"
        extensions["x-kubernetes-list-map-keys"] = list(keys)
    if rules:
        extensions["x-kubernetes-validations"] = list(rules)
    return extensions


def endpoint_rules(credentials: str) -> tuple[dict[str, str], ...]:
    """Return the rules for an object that has an `endpoint` URL.

    The rules are on the object, because the error of a rule on the string would echo a URL's password.
    """
    return (
        cel_rule(
            "!has(self.endpoint) || self.endpoint.matches('^(?i)https?://[^/?#:]') && isURL(self.endpoint)",
            "must be an http:// or https:// URL with a host",
            "endpoint",
        ),
        cel_rule(
            f"!has(self.endpoint) || !self.endpoint.matches('^[^/]*//[^/?#]*:({_NO_PORT})([/?#]|$)')",
            "must have a port from 1 to 65535, or none",
            "endpoint",
        ),
        cel_rule(
            "!has(self.endpoint) || !self.endpoint.matches('^[^/]*//[^/?#]*@')",
            f"must not hold a user name or password; put credentials in {credentials}",
            "endpoint",
        ),
    )


def _text(max_length: int, pattern: str) -> Any:
    return Field(max_length=max_length, pattern=f"^({pattern})$")


def image_pattern(variable: str = "", *, pinned: bool = False) -> str:
    """Return a regular expression for an image reference.

    The pattern `variable` may stand in for any character. With `pinned`, a tag or a digest is required.
    """

    def one_of(characters: str) -> str:
        return f"([{characters}]|{variable})" if variable else f"[{characters}]"

    word = f"{one_of('a-z0-9')}+(([._]|__|-+){one_of('a-z0-9')}+)*"
    host = f"{one_of('A-Za-z0-9')}+([.-]+{one_of('A-Za-z0-9')}+)*"
    tag = f":{one_of('A-Za-z0-9_')}{one_of('A-Za-z0-9_.-')}{{0,127}}"
    digest = "@[a-z0-9]+:[0-9a-f]{32,128}"
    version = f"({tag}({digest})?|{digest})"
    return rf"(({host}|\[[0-9a-f:]+\])(:[0-9]+)?/)?{word}(/{word})*{version}{'' if pinned else '?'}"


_DNS_LABEL = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_SUBDOMAIN = f"{_DNS_LABEL}([.]{_DNS_LABEL})*"
_LABEL_NAME = "[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = f"({_SUBDOMAIN}/)?{_LABEL_NAME}"

Text = Annotated[str, Field(max_length=253)]
Name = Annotated[str, _text(253, _SUBDOMAIN)]
NameOrEmpty = Annotated[str, _text(253, f"{_SUBDOMAIN}|")]
NamespaceName = Annotated[str, _text(63, _DNS_LABEL)]
DataKey = Annotated[str, _text(253, "[.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*")]
LabelKey = Annotated[str, _text(317, _LABEL_KEY)]
LabelValue = Annotated[str, _text(63, f"{_LABEL_NAME}|")]
DeviceId = Annotated[str, _text(16, "0x[0-9a-f]{4}")]
PciAddress = Annotated[str, _text(16, "([0-9a-fA-F]{1,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}[.][0-7]")]
Image = Annotated[str, _text(512, f"{image_pattern()}|")]
Labels = Annotated[
    dict[str, LabelValue],
    Field(
        max_length=32,
        json_schema_extra=schema_extensions(
            cel_rule(f"self.all(key, key.matches('^{_LABEL_KEY}$'))", "every key must be a valid label key")
        ),
    ),
]
_PERCENT = "^(100|[1-9]?[0-9])%$"
CountOrPercent = Annotated[
    Annotated[int, Field(ge=0)] | Annotated[str, Field(pattern=_PERCENT)],
    WithJsonSchema({"x-kubernetes-int-or-string": True, "minimum": 0, "maxLength": 4, "pattern": _PERCENT}),
]
Seconds = Annotated[int, Field(ge=0, le=30 * 86400)]
HostPath = Annotated[str, _text(1024, "(/[A-Za-z0-9_][A-Za-z0-9_.-]*)+")]
PullPolicy = Literal["Always", "IfNotPresent", "Never"]
SHORT_NAME_RULE = cel_rule(
    "self.metadata.name.matches('^[a-z0-9-]{1,32}$')", "the name may have 32 characters at most, and no dot"
)
"""The rule for a resource whose name becomes part of label values and of other objects' names."""
Opaque = Annotated[dict[str, Any], Field(json_schema_extra={"x-kubernetes-preserve-unknown-fields": True})]


def resolve_count(amount: int | str, total: int) -> int:
    """Return the number that a count or a percentage of `total` stands for, rounded up."""
    if isinstance(amount, int):
        return amount
    return math.ceil(int(amount.removesuffix("%")) * total / 100)


class Reference(Model):
    name: Name
    """The name of the object, which must be in the controller's namespace."""


class KeyReference(Reference):
    key: DataKey
    """The key in the object's data that holds the value."""


class Condition(Model):
    """A meta/v1 Condition."""

    type: Annotated[str, _text(316, f"({_SUBDOMAIN}/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]")]
    """The aspect of the resource that this condition reports on."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds: `True`, `False` or `Unknown`."""
    reason: Annotated[str, _text(1024, "[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?")]
    """The cause of the status, as one CamelCase word that programs can rely on."""
    message: str = Field(max_length=32768)
    """The cause of the status, for a person to read."""
    observed_generation: int | None = Field(None, ge=0)
    """The `metadata.generation` for which the condition was computed."""
    last_transition_time: str = Field(max_length=64, json_schema_extra={"format": "date-time"})
    """When the status last changed."""


Conditions = Annotated[
    list[Condition], Field(max_length=64, json_schema_extra=schema_extensions(keys=("type",)))
]
