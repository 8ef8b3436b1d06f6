"""The interface of a vendor's importer, and what it produces."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.vendors.importing.document import Document, DocumentKind


@dataclass(frozen=True)
class Omission:
    """A setting that is in use, and that the result does not have."""

    origin: str
    """The title of the document that has the setting."""
    path: str
    reason: str
    """What gpuyard does instead. It never quotes the setting's value, which may be a secret."""


@dataclass
class Conversion:
    """gpuyard's equivalent of one vendor's stack. The first three fields are given to the importer."""

    vendors: Collection[str] = ()
    """All vendors whose stacks are imported together, and so will share the one ClusterPolicy."""
    given_config_maps: Mapping[str, Document] = field(default_factory=dict)
    """The ConfigMaps among the inputs, by name."""
    node_labels: Sequence[Mapping[str, str]] = ()
    """The labels of each of the cluster's nodes. There are none if the inputs are files."""

    mode: Mode | None = None
    """The mode that the vendor's stack works in, if its settings say."""
    spec: Json = field(default_factory=dict)
    """Fields of the ClusterPolicy's spec, other than `resourceRegistration` and `vendors`."""
    resources: list[Json] = field(default_factory=list)
    """Whole objects of gpuyard's other kinds."""
    config_maps: dict[str, Json] = field(default_factory=dict)
    """The `data` and `binaryData` of each ConfigMap to create in gpuyard's namespace, by its name."""
    chart_values: Json = field(default_factory=dict)
    """Values of gpuyard's chart, for the settings that no resource holds."""
    secrets: set[str] = field(default_factory=set)
    """The names of the Secrets that the result refers to, which the user has to copy."""
    wanted_config_maps: dict[str, Document] = field(default_factory=dict)
    """The name of every ConfigMap that was looked for, with the document that refers to it."""
    optional_config_maps: set[str] = field(default_factory=set)
    """Those of them that the result does not refer to, so that their absence is no problem."""
    omissions: list[Omission] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Whole sentences about anything else that the user has to know."""

    def omit(self, document: Document, path: str, reason: str) -> None:
        self.omissions.append(Omission(document.title, path, reason))

    def find_config_map(self, name: str, referrer: Document) -> Document | None:
        """Return a ConfigMap that a setting names. The command says which ones were not found.

        With a cluster, the command fetches those and converts again, so an importer needs no client.
        """
        self.wanted_config_maps.setdefault(name, referrer)
        return self.given_config_maps.get(name)

    def copy_config_map(self, name: str, referrer: Document) -> None:
        """Put a ConfigMap that a setting names into the result, unless it holds a credential."""
        if found := self.find_config_map(name, referrer):
            self.config_maps[name] = {key: found.body[key] for key in ("data", "binaryData") if found.at(key)}


class Importer(Protocol):
    """What a vendor's optional module `profile/importer` has as `IMPORTER`."""

    @property
    def kinds(self) -> Sequence[DocumentKind]:
        """The cluster-scoped kinds in which the vendor's operator keeps its settings."""

    def recognizes(self, document: Document) -> bool:
        """Return whether the document is one of this vendor's, judging by its content."""

    def convert(self, documents: Sequence[Document], conversion: Conversion) -> None:
        """Fill in `conversion` from the recognized documents, of which there is at least one.

        Raise GpuyardError if they contradict each other or are malformed.
        """
