"""Finds the two settings of a node for want of which pods get no GPU. It changes nothing."""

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

_SOCKETS = (
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/run/containerd/containerd.sock",
)
_OR_ASK = "and restart it, or add it to the policy's runtime.configure"
# From these versions on, CDI is there and on.
_CONTAINERD, _DOCKER = (1, 7), (28, 3)


class PreflightCheck:
    def __init__(self, settings: Settings, node: StateStore, notices: CapabilityWarnings) -> None:
        self._settings = settings
        self._node = node
        self._notices = notices
        self.loop = ControlLoop("node setup", self._check, settings.recheck_interval * 60)
        node.subscribe(self.loop.trigger, lambda state: (_matters(state), state.runtime))

    async def _check(self) -> None:
        state, root = self._node.state, self._settings.kubelet_root
        flags = await asyncio.to_thread(_kubelet_flags, self._settings.host) if _matters(state) else {}
        # The flag may name the same folder by another path.
        wrong = (real := flags.get("root-dir")) and not (root / "pods").exists() and Path(real) != root
        advice = f"the kubelet's root is {real}, and not {root}; set the chart's agent.kubeletRoot={real}"
        self._notices.set("WrongKubeletRoot", advice if wrong else None)
        with suppress(GpuyardError):  # A runtime that is restarting says nothing about CDI.
            problem = await self._cdi(state.runtime or "", flags) if _matters(state) else None
            self._notices.set("CDIDisabled", problem)
        if "CDIDisabled" in self._node.state.capability_warnings:
            self.loop.requeue_after(self._settings.recheck_interval * 6)

    async def _cdi(self, runtime: str, flags: dict[str, str]) -> str | None:
        host, (name, _, spelt) = self._settings.host, runtime.partition("://")
        version = tuple(map(int, re.findall("[0-9]{1,9}", spelt)[:2]))
        if name == "docker":
            on = _docker_cdi(host)
            off = on is False or (on is None and version < _DOCKER)
            return f"CDI is off in Docker; set features.cdi to true in daemon.json {_OR_ASK}" if off else None
        if name != "containerd":
            return None
        if version < _CONTAINERD:
            return f"containerd {spelt} has no CDI; upgrade it to 1.7 or later"
        names = [flags.get("container-runtime-endpoint", "").removeprefix("unix://"), *_SOCKETS]
        socket = self._settings.runtime_socket or next(
            filter(None, (n and resolve(host.root, n) for n in names)), None
        )
        if socket and (await cri.running_config(socket)).get("enableCDI") is False:
            return f"CDI is off in containerd; set enable_cdi = true for its CRI plugin {_OR_ASK}"
        return None


def _matters(state: NodeState) -> bool:
    return state.is_leader and state.mode in (Mode.DRA, Mode.DP) and any(state.gpus.values())


def _kubelet_flags(host: Host) -> dict[str, str]:
    for pid in filter(str.isdecimal, list_names(proc := host.path("/proc"))):
        # Not every process's command line: reading that of one that is stuck in a driver can block.
        if read_text(proc / pid / "comm") in ("kubelet", "kubelite"):
            return dict(
                re.findall("\0--([a-z-]+)[=\0](/[^\0]*|unix:[^\0]*)", read_text(proc / pid / "cmdline") or "")
            )
    return {}


def _docker_cdi(host: Host) -> bool | None:
    with suppress(GpuyardError, OSError, KeyError, TypeError):
        return bool(config_edit.read(host.path("/etc/docker/daemon.json"))["features"]["cdi"])
    return None
