"""Warns of two mistakes in a node's setup that keep pods from getting GPUs. It changes nothing.

They are a wrong path for the kubelet's root, and a container runtime that has CDI off.
"""

import asyncio
import re
from contextlib import suppress
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.capability_warnings import CapabilityWarnings
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.containerruntime import config_edit, cri
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.vendors.hardware.host import Host, list_names, read_text, resolve

_WRONG_KUBELET_ROOT = "WrongKubeletRoot"
_CDI_DISABLED = "CDIDisabled"
_CONTAINERD_SOCKETS = (
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/run/containerd/containerd.sock",
)
_CONTAINERD_HAS_CDI_FROM = (1, 7)
_DOCKER_ENABLES_CDI_FROM = (28, 3)
_REST_OF_ADVICE = "and restart it, or add it to the policy's runtime.configure"


class PreflightCheck:
    def __init__(self, settings: Settings, store: StateStore, warnings: CapabilityWarnings) -> None:
        self._settings = settings
        self._store = store
        self._warnings = warnings
        self.loop = ControlLoop("node setup", self._check, settings.recheck_interval * 60)
        store.subscribe(self.loop.trigger, lambda state: (_advertises_gpus(state), state.runtime))

    async def _check(self) -> None:
        state = self._store.state
        if not _advertises_gpus(state):
            self._warnings.set(_WRONG_KUBELET_ROOT, None)
            self._warnings.set(_CDI_DISABLED, None)
            return
        kubelet_flags = await asyncio.to_thread(_read_kubelet_flags, self._settings.host)
        self._warnings.set(_WRONG_KUBELET_ROOT, self._kubelet_root_problem(kubelet_flags))
        with suppress(GpuyardError):  # While the runtime restarts, the last result stands.
            self._warnings.set(_CDI_DISABLED, await self._cdi_problem(state.runtime or "", kubelet_flags))
        if _CDI_DISABLED in self._store.state.capability_warnings:  # Someone may be fixing it now.
            self.loop.requeue_after(self._settings.recheck_interval * 6)

    def _kubelet_root_problem(self, kubelet_flags: dict[str, str]) -> str | None:
        ours = self._settings.kubelet_root
        actual = kubelet_flags.get("root-dir")
        # If ours has the kubelet's pods, the flag only names the same folder by another path.
        if not actual or Path(actual) == ours or (ours / "pods").exists():
            return None
        return f"the kubelet's root is {actual}, and not {ours}; set the chart's agent.kubeletRoot={actual}"

    async def _cdi_problem(self, runtime: str, kubelet_flags: dict[str, str]) -> str | None:
        """`runtime` is the Node's containerRuntimeVersion, such as `containerd://1.7.24`."""
        name, _, version_text = runtime.partition("://")
        version = tuple(map(int, re.findall("[0-9]{1,9}", version_text)[:2]))
        if name == "docker" and not _docker_has_cdi_on(self._settings.host, version):
            return f"CDI is off in Docker; set features.cdi to true in daemon.json {_REST_OF_ADVICE}"
        if name != "containerd":
            return None
        if version < _CONTAINERD_HAS_CDI_FROM:
            return f"containerd {version_text} has no CDI; upgrade it to 1.7 or later"
        socket = self._settings.runtime_socket or self._find_containerd_socket(kubelet_flags)
        if socket and (await cri.running_config(socket)).get("enableCDI") is False:
            return f"CDI is off in containerd; set enable_cdi = true for its CRI plugin {_REST_OF_ADVICE}"
        return None

    def _find_containerd_socket(self, kubelet_flags: dict[str, str]) -> Path | None:
        endpoint = kubelet_flags.get("container-runtime-endpoint", "").removeprefix("unix://")
        for candidate in filter(None, (endpoint, *_CONTAINERD_SOCKETS)):
            if path := resolve(self._settings.host.root, candidate):
                return path
        return None


def _advertises_gpus(state: NodeState) -> bool:
    return state.is_leader and state.mode in (Mode.DRA, Mode.DP) and any(state.gpus.values())


def _read_kubelet_flags(host: Host) -> dict[str, str]:
    """Return those of the running kubelet's flags whose values are paths or sockets."""
    proc = host.path("/proc")
    for pid in filter(str.isdecimal, list_names(proc)):
        # The name is read first, because reading the command line of a process stuck in a driver can block.
        if read_text(proc / pid / "comm") in ("kubelet", "kubelite"):
            command_line = read_text(proc / pid / "cmdline") or ""
            return dict(re.findall("\0--([a-z-]+)[=\0](/[^\0]*|unix:[^\0]*)", command_line))
    return {}


def _docker_has_cdi_on(host: Host, version: tuple[int, ...]) -> bool:
    try:
        return bool(config_edit.read(host.path("/etc/docker/daemon.json"))["features"]["cdi"])
    except (GpuyardError, OSError, KeyError, TypeError):
        return version >= _DOCKER_ENABLES_CDI_FROM
