"""The checks of the nodes: CDI in the container runtime, the kubelet's root, driver files and plugin configs.

Where an agent advertises GPUs, it has checked these itself. Elsewhere they are judged from the outside.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

from gpuyard.api.errors import GpuyardError
from gpuyard.api.physicalgpu.names import ManagementState
from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.output import counted, join_names
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu, fetch_gpus, list_gpu_rows_or_none
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE
from gpuyard.kube.objects import Node, NodeSystemInfo
from gpuyard.kube.versions import parse_version


class _CdiSupport(NamedTuple):
    available_from: tuple[int, ...]
    on_by_default_from: tuple[int, ...]


class _AgentCheck(NamedTuple):
    name: str
    warning_reason: str
    all_clear: str | None
    """None for a check of an optional feature, which is listed only if it fails."""
    fix: str


_DEFAULT_KUBELET_ROOT = "/var/lib/kubelet"
_MAX_KUBELETS_ASKED = 10
_KUBELET_TIMEOUT_SECONDS = 5
_CDI_SUPPORT = {
    "containerd": _CdiSupport((1, 7), (2,)),
    "cri-o": _CdiSupport((1, 23), (1, 23)),
    "docker": _CdiSupport((25,), (28, 3)),
}
_AGENT_CHECKS = (
    _AgentCheck(
        "runtime",
        "CDIDisabled",
        "no problem with CDI",
        "Turn CDI on as the finding says. Until then, pods on those nodes get no GPU.",
    ),
    _AgentCheck(
        "kubelet-root",
        "WrongKubeletRoot",
        "no problem with the kubelet's root",
        "Upgrade the Helm release with the value of agent.kubeletRoot that the finding names.",
    ),
    _AgentCheck(
        "driver-files",
        "DriverIncomplete",
        "no driver file missing",
        "Install the missing parts of the driver on those nodes.",
    ),
    _AgentCheck(
        "plugin-config",
        "DevicePluginConfigProblem",
        None,
        "Correct the ConfigMap that the policy's nvidia.devicePluginConfigMap names, or those nodes' label.",
    ),
)


async def check_nodes(client: Client, selector: str | None, *, installed: bool) -> AsyncIterator[Finding]:
    listed = await list_required(client, NODE, {"labelSelector": selector or ""})
    nodes = {node["metadata"]["name"]: node for node in listed}
    rows = [row for row in await list_gpu_rows_or_none(client) or () if row.node in nodes]
    # The agent copies its warnings to each of its PhysicalGPUs, so one of each node is enough.
    agent_rows = {
        row.node: row for row in rows if installed and row.management_state != ManagementState.EXCLUDED
    }
    if agent_rows:
        gpus = await fetch_gpus(client, agent_rows.values())
        for check in _AGENT_CHECKS:
            for finding in _report_agent_warnings(check, gpus):
                yield finding

    # Before any agent has run, every node may turn out to have GPUs.
    gpu_nodes = {row.node for row in rows} or nodes.keys()
    unchecked = [node for name, node in nodes.items() if name in gpu_nodes and name not in agent_rows]
    for finding in (*_check_runtime_versions(unchecked), *await _check_kubelet_roots(client, unchecked)):
        yield finding


def _report_agent_warnings(check: _AgentCheck, gpus: Sequence[PhysicalGpu]) -> Iterator[Finding]:
    nodes_by_message: dict[str, list[str]] = {}
    for physical in gpus:
        for notice in physical.status["nodeInfo"].get("notices", ()):
            if notice["reason"] == check.warning_reason:
                nodes_by_message.setdefault(notice["message"], []).append(physical.node)
    for message, nodes in nodes_by_message.items():
        yield Finding(check.name, Result.FAILED, f"on {join_names(nodes)}, {message}", check.fix)
    if check.all_clear and not nodes_by_message:
        message = f"the agents on {counted(len(gpus), 'node')} have found {check.all_clear}"
        yield Finding(check.name, Result.OK, message)


def _check_runtime_versions(nodes: Sequence[Node]) -> Iterator[Finding]:
    nodes_by_runtime: dict[str, list[str]] = {}
    for node in nodes:
        runtime = _node_info(node).get("containerRuntimeVersion", "")
        nodes_by_runtime.setdefault(runtime, []).append(node["metadata"]["name"])
    for runtime, node_names in sorted(nodes_by_runtime.items()):
        name, _, version = runtime.partition("://")
        subject = f"{name or 'the runtime'} {version}".strip() + f" on {join_names(node_names)}"
        support = _CDI_SUPPORT.get(name)
        if not support:
            fix = "Make sure that the runtime reads CDI specs from /var/run/cdi."
            yield Finding("runtime", Result.UNKNOWN, f"{subject} is not known to have CDI", fix)
        elif parse_version(version) < support.available_from:
            fix = f"Upgrade {name} to {'.'.join(map(str, support.available_from))} or later."
            yield Finding("runtime", Result.FAILED, f"{subject} has no CDI", fix)
        elif parse_version(version) < support.on_by_default_from:
            setting = f"policy.spec.runtime.configure={{{name.replace('-', '')}}}"
            fix = (
                f"The agent checks this once it is installed. To have gpuyard turn CDI on: --set '{setting}'"
            )
            yield Finding("runtime", Result.UNKNOWN, f"{subject} has CDI off unless it was turned on", fix)
        else:
            yield Finding("runtime", Result.OK, f"{subject} has CDI on by default")


async def _check_kubelet_roots(client: Client, nodes: Sequence[Node]) -> list[Finding]:
    """Ask one kubelet for each combination of kubelet version and operating system."""
    samples = {
        (_node_info(node).get("kubeletVersion"), _node_info(node).get("osImage")): node["metadata"]["name"]
        for node in nodes
    }
    node_names = list(samples.values())[:_MAX_KUBELETS_ASKED]
    roots = await asyncio.gather(*(_read_kubelet_root(client, name) for name in node_names))
    nodes_by_root: dict[str | None, list[str]] = {}
    for name, root in zip(node_names, roots, strict=True):
        nodes_by_root.setdefault(root, []).append(name)
    return [_judge_kubelet_root(root, join_names(names)) for root, names in nodes_by_root.items()]


def _judge_kubelet_root(root: str | None, nodes: str) -> Finding:
    if root is None:
        fix = f"If it is not {_DEFAULT_KUBELET_ROOT}, install with --set agent.kubeletRoot=DIR"
        return Finding(
            "kubelet-root", Result.UNKNOWN, f"cannot read the kubelet's --root-dir on {nodes}", fix
        )
    if root != _DEFAULT_KUBELET_ROOT:
        fix = f"Install with --set agent.kubeletRoot={root}"
        return Finding("kubelet-root", Result.WARNING, f"{root} on {nodes}", fix)
    return Finding("kubelet-root", Result.OK, f"{root} on {nodes}")


async def _read_kubelet_root(client: Client, node: str) -> str | None:
    """Read --root-dir from the kubelet's command line, which may have secrets and is never shown."""
    try:
        async with asyncio.timeout(_KUBELET_TIMEOUT_SECONDS):
            command_line = await client.get_text(f"{NODE.path(name=node)}/proxy/debug/pprof/cmdline", 2**16)
    except (GpuyardError, TimeoutError):
        return None
    if flag := re.search("\0--root-dir[=\0]([^\0]+)", command_line):
        return flag[1].rstrip("/")
    # k3s embeds the kubelet in its own program, whose command line does not have the kubelet's flags.
    program = command_line.partition("\0")[0]
    return _DEFAULT_KUBELET_ROOT if program.endswith("kubelet") else None


def _node_info(node: Node) -> NodeSystemInfo:
    return node.get("status", {}).get("nodeInfo", {})
