"""The settings of a vendor's device plugin that can differ from node to node."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuyard.api.modes import MigStrategy

SHARED_SUFFIX = ".shared"
"""Is appended to the name of a time-sliced resource, if its config renames it."""


@dataclass(frozen=True)
class PluginConfig:
    """What one named config asks of a node."""

    name: str
    mig_strategy: MigStrategy | None = None
    """None leaves the choice to the policy."""
    replicas: Mapping[str, int] = field(default_factory=dict)
    """How many pods may share each device, by the resource that the device would have if it were unshared."""
    renames: bool = False
    """Whether the names of the shared resources get SHARED_SUFFIX."""
    one_per_container: bool = False
    """Whether a container that asks for more than one replica is refused."""
    packs: bool = False
    """Whether replicas are taken from the most used device, and not from the least used."""

    def shared_name(self, resource: str) -> str:
        """Return the name under which the replicas of `resource` are advertised."""
        return resource + SHARED_SUFFIX if self.renames else resource


@dataclass(frozen=True)
class ParsedPluginConfig:
    """A config, and what its text says besides. Each mapping has a reason for a setting's path."""

    config: PluginConfig
    unsupported: Mapping[str, str] = field(default_factory=dict)
    """The settings that decide what pods get and that gpuyard lacks. With any, the config is not applied."""
    ignored: Mapping[str, str] = field(default_factory=dict)
    """The valid settings that are in use and have no effect in gpuyard."""
    unknown: Mapping[str, str] = field(default_factory=dict)
    """The keys and names that mean nothing to the vendor's own plugin either, and may be misspelled."""
