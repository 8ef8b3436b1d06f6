"""What the resources' models are made of. Every string and list has a bound, which CEL's cost limit needs."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

_NO_PORT = "0+|[0-9]{6,}|[7-9][0-9]{4}|6[6-9][0-9]{3}|65[6-9][0-9]{2}|655[4-9][0-9]|6553[6-9]"


class Model(BaseModel):
    """Fields that only a later release knows are kept, so that status can name them."""

    model_config = ConfigDict(
        alias_generator=to_camel, extra="allow", frozen=True, use_attribute_docstrings=True
    )

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


def cel_unchanged(name: str) -> str:
    """Of a field of the spec. The API server takes a comparison of optionals to cost without bound."""
    new, old = f"self.spec.{name}", f"oldSelf.spec.{name}"
    return f"(has({new}) ? has({old}) && {new} == {old} : !has({old}))"


def cel_rule(condition: str, message: str, field: str | None = None) -> dict[str, str]:
    """The API server refuses a value for which the CEL `condition` is false."""
    return {"rule": condition, "message": message} | ({"fieldPath": f".{field}"} if field else {})


def schema_extensions(*rules: dict[str, str], keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """Schema extensions. With `keys`, no two items of a list may agree in all of those."""
    unique = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": list(keys)} if keys else {}
    return {**unique, **({"x-kubernetes-validations": list(rules)} if rules else {})}


def endpoint_rules(credentials: str) -> tuple[dict[str, str], ...]:
    """For an object with an `endpoint`. A rule on the string itself would echo a URL's password."""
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
    """An image reference. `variable` may stand for any letter, and `pinned` requires a tag or digest."""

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
"""For a resource whose name goes into labels and other names."""
Opaque = Annotated[dict[str, Any], Field(json_schema_extra={"x-kubernetes-preserve-unknown-fields": True})]


def resolve_count(share: int | str, total: int) -> int:
    """Rounded up."""
    return share if isinstance(share, int) else -(-int(share.removesuffix("%")) * total // 100)


class Reference(Model):
    name: Name
    """In the controller's namespace."""


class KeyReference(Reference):
    key: DataKey
    """The key in its data."""


class Condition(Model):
    type: Annotated[str, _text(316, f"({_SUBDOMAIN}/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]")]
    status: Literal["True", "False", "Unknown"]
    reason: Annotated[str, _text(1024, "[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?")]
    message: str = Field(max_length=32768)
    observed_generation: int | None = Field(None, ge=0)
    last_transition_time: str = Field(max_length=64, json_schema_extra={"format": "date-time"})


Conditions = Annotated[
    list[Condition], Field(max_length=64, json_schema_extra=schema_extensions(keys=("type",)))
]
