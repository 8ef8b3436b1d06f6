"""One object of another GPU stack, or one of its configuration files."""

from dataclasses import dataclass
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json


@dataclass(frozen=True)
class DocumentKind:
    """A kind of object. Unlike `kube.kinds.Kind` it has no paths, so a vendor needs no API client for it."""

    api_version: str
    name: str
    plural: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]


CONFIG_MAP = DocumentKind("v1", "ConfigMap", "configmaps")


@dataclass(frozen=True, eq=False)
class Document:
    """A person may have written the body, so any value in it may have any type. Its keys are strings."""

    source: str
    """The path of the file, `standard input` or `the cluster`."""
    body: Json

    @property
    def kind(self) -> str:
        return self.text_at("kind")

    @property
    def name(self) -> str:
        return self.text_at("metadata", "name")

    @property
    def title(self) -> str:
        """What a message calls the document."""
        if not self.kind:
            return self.source
        return f"{self.kind}/{self.name} in {self.source}" if self.name else f"{self.kind} in {self.source}"

    @property
    def spec(self) -> Json:
        spec = self.body.get("spec") or {}
        if not isinstance(spec, dict):
            raise GpuyardError(f"{self.title}: spec must be a mapping")
        return spec

    @property
    def home_namespace(self) -> str:
        """The namespace of the operator that serves this object, or an empty string if it does not say."""
        helm_namespace = self.text_at("metadata", "annotations", "meta.helm.sh/release-namespace")
        return self.text_at("status", "namespace") or helm_namespace

    def is_a(self, kind: DocumentKind) -> bool:
        """Return whether this is an object of that kind, in any version of its API."""
        group = self.text_at("apiVersion").rpartition("/")[0]
        return (group, self.kind) == (kind.group, kind.name)

    def at(self, *keys: str) -> Any:
        """Return the value under these keys, or None if there is none."""
        value: Any = self.body
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def text_at(self, *keys: str) -> str:
        value = self.at(*keys)
        return value if isinstance(value, str) else ""
