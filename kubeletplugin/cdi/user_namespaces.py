"""Lets a pod with `hostUsers: false` open its GPUs.

In a user namespace runc makes no device node. It binds the host's node of the same path, so the container
fails if the host has none, and cannot open one that belongs to the host's `render` group. The agent therefore
gives the host each missing node, for root alone, and a hook covers it with one that only the container has.
"""

import logging
import os
import stat
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.container_edits import ContainerEdits, DeviceNode, Hook
from gpuyard.vendors.hardware.hook_install import install_hook
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.hardware.pci import BY_PATH

log = logging.getLogger(__name__)

_HOOK = "device-nodes"
_HOOK_SECONDS = 10


def make_host_nodes(host: Host, nodes: Iterable[DeviceNode]) -> None:
    """Create the nodes that the host lacks. This never raises, because other pods do not need them."""
    for node in nodes:
        try:
            _make_on_host(host, node)
        except OSError as error:
            _warn_once(f"the host has no {node.path}, and it cannot be made: {error.strerror}")


def with_hook(host: Host, shared: ContainerEdits) -> ContainerEdits:
    """Add the hook to the edits that a spec's devices share, and create the host's nodes for those edits."""
    make_host_nodes(host, shared.nodes)
    try:
        hook = Hook(install_hook(host, _HOOK), (), _HOOK_SECONDS)
    except GpuyardError as error:
        _warn_once(str(error))
        return shared
    return replace(shared, hooks=(*shared.hooks, hook))


def _make_on_host(host: Host, node: DeviceNode) -> None:
    # The entries of by-path are udev's links, and a container gets one only where the host has it.
    path = host.path(node.path)
    if node.path.startswith(BY_PATH) or os.path.lexists(path):
        return
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o755)  # runc looks the node up as the container's root user.
    os.mknod(path, stat.S_IFCHR | 0o600, os.makedev(node.major, node.minor))


@lru_cache(maxsize=256)
def _warn_once(reason: str) -> None:
    log.warning("pods with hostUsers: false may not get their GPUs, since %s", reason)
