"""What a container needs in order to use a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceNode:
    """A character device. The runtime makes it from these numbers, so the host need not have it."""

    path: str
    major: int
    minor: int


@dataclass(frozen=True)
class Mount:
    host_path: str
    """As the container runtime sees it."""
    container_path: str
    writable: bool = False


@dataclass(frozen=True)
class Edits:
    nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: tuple[str, ...] = ()
