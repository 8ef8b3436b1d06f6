"""Finds the kubelet's folder for device plugins, which does not follow its --root-dir."""

from pathlib import Path

from gpuyard.api.kubelet.paths import DEVICE_PLUGIN_DIR
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.kubelet.sockets import is_abandoned, socket_identity

KUBELET_SOCKET = "kubelet.sock"
DEVICE_CHECKPOINT = "kubelet_internal_checkpoint"
"""The kubelet records the device plugins' allocations in this file."""


def device_plugin_dir(settings: Settings) -> Path:
    """Call this each time. The answer can change, since the kubelet may start after the agent."""
    return settings.device_plugin_dir or find(settings.kubelet_root)


def find(kubelet_root: Path, fixed: Path = Path(DEVICE_PLUGIN_DIR)) -> Path:
    """Return the path under which the agent sees the folder that the kubelet knows as `fixed`.

    A link or a mount may make `fixed` the folder under the kubelet's root, as on MicroK8s. If the kubelet
    has a mount namespace of its own, only the path under its root leads there.
    """
    under_root = kubelet_root / "device-plugins"
    # If no kubelet has run on our root, then a socket in `fixed` belongs to some other kubelet.
    if under_root == fixed or not (kubelet_root / "pod-resources").exists():
        return under_root
    socket = under_root / KUBELET_SOCKET
    if identity := socket_identity(socket):
        is_only_socket = socket_identity(fixed / KUBELET_SOCKET) in (None, identity)
        if is_only_socket or not is_abandoned(socket):
            return under_root
    return fixed if fixed.is_dir() else under_root
