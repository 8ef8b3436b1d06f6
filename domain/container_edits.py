"""What a container needs in order to use a GPU. The agent writes these into CDI specs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceNode:
    """A character device. The runtime creates it from these numbers, so the host need not have the node."""

    path: str
    major: int
    minor: int


@dataclass(frozen=True)
class Mount:
    """A bind mount from the host."""

    host_path: str
    """The source, as the container runtime sees it."""
    container_path: str
    writable: bool = False


@dataclass(frozen=True)
class Hook:
    """A program that the runtime runs on the host while it creates the container."""

    host_path: str
    arguments: tuple[str, ...]
    timeout_seconds: int


@dataclass(frozen=True)
class ContainerEdits:
    """Everything that is added to a container for one device, or for all devices of a vendor."""

    nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: tuple[str, ...] = ()
    hooks: tuple[Hook, ...] = ()
    missing: tuple[str, ...] = ()
    """One sentence for each thing that containers should get, and that this host cannot give them."""
