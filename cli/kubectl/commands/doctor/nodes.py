"""The checks of the nodes: CDI in the runtime, and the kubelet's root."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Sequence

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared import cluster
from gpuyard.cli.kubectl.shared.output import counted, some
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE, PHYSICAL_GPU
from gpuyard.kube.versions import parse_version

_USUAL_ROOT = "/var/lib/kubelet"
_KINDS_OF_NODE = 10
_SECONDS = 5
# From which version a runtime has CDI, and from which it is on by default.
_RUNTIMES = {"containerd": ((1, 7), (2,)), "cri-o": ((1, 23), (1, 23)), "docker": ((25,), (28, 3))}
_NOTICES = {"runtime": "CDIDisabled", "kubelet-root": "WrongKubeletRoot", "driver-files": "DriverIncomplete"}


async def check(client: Client, selector: str | None, policy: Json | None) -> AsyncIterator[Finding]:
    """Where an agent offers GPUs, it has looked for itself."""
    nodes = {
        own["metadata"]["name"]: own
        for own in await cluster.list_required(client, NODE, {"labelSelector": selector or ""})
    }
    cards = [
        own
        for own in cluster.described(await client.list_table(PHYSICAL_GPU.path()) or ())
        if own.node in nodes
    ]
    watched = {card.node: card for card in cards if policy and card.management != "Excluded"}
    if watched:
        statuses = [(own.node, own.item["status"]) for own in await cluster.whole(client, watched.values())]
        for name, reason in _NOTICES.items():
            for finding in _noticed(name, reason, statuses):
                yield finding
    with_gpus = {card.node for card in cards}
    if others := [own for name, own in nodes.items() if name not in watched and name in (with_gpus or nodes)]:
        for finding in (*_runtimes(others), *await _roots(client, others)):
            yield finding


def _noticed(name: str, reason: str, statuses: Sequence[tuple[str, Json]]) -> Iterator[Finding]:
    found: dict[str, list[str]] = {}
    for node, status in statuses:
        for notice in (own for own in status["nodeInfo"].get("notices", ()) if own["reason"] == reason):
            found.setdefault(notice["message"], []).append(node)
    for message, nodes in found.items():
        what, _, fix = message.partition("; ")
        yield Finding(name, Result.FAILED, f"on {some(nodes)}, {what}", fix)
    if not found:
        yield Finding(
            name, Result.OK, f"the agents on {counted(len(statuses), 'node')} have found nothing wrong"
        )


def _runtimes(nodes: Sequence[Json]) -> Iterator[Finding]:
    by_runtime: dict[str, list[str]] = {}
    for node in nodes:
        by_runtime.setdefault(_info(node).get("containerRuntimeVersion", ""), []).append(
            node["metadata"]["name"]
        )
    for runtime, names in sorted(by_runtime.items()):
        name, _, spelt = runtime.partition("://")
        what = f"{name or 'the runtime'} {spelt}".strip() + f" on {some(names)}"
        setting = f"policy.spec.runtime.configure={{{name.replace('-', '')}}}"
        look = f"Once installed, the agent looks. To have CDI turned on: --set '{setting}'"
        if name not in _RUNTIMES:
            yield Finding(
                "runtime",
                Result.UNKNOWN,
                f"{what} is not known to have CDI",
                "See that it reads /var/run/cdi.",
            )
        elif parse_version(spelt) < _RUNTIMES[name][0]:
            least = ".".join(map(str, _RUNTIMES[name][0]))
            yield Finding("runtime", Result.FAILED, f"{what} has no CDI", f"Upgrade it to {least} or later.")
        elif parse_version(spelt) < _RUNTIMES[name][1]:
            yield Finding("runtime", Result.UNKNOWN, f"{what} has CDI off unless it was turned on", look)
        else:
            yield Finding("runtime", Result.OK, f"{what} has CDI on by default")


async def _roots(client: Client, nodes: Sequence[Json]) -> list[Finding]:
    """From the command line of one kubelet of each kind, which may hold secrets and is not shown."""

    async def root(name: str) -> str | None:
        try:
            async with asyncio.timeout(_SECONDS):
                line = await client.get_text(f"{NODE.path(name=name)}/proxy/debug/pprof/cmdline", 2**16)
        except (GpuyardError, TimeoutError):
            return None
        if given := re.search("\0--root-dir[=\0]([^\0]+)", line):
            return given[1].rstrip("/")
        return _USUAL_ROOT if line.partition("\0")[0].endswith("kubelet") else None  # k3s embeds its own.

    kinds = {
        (_info(own).get("kubeletVersion"), _info(own).get("osImage")): own["metadata"]["name"]
        for own in nodes
    }
    names = list(kinds.values())[:_KINDS_OF_NODE]
    roots, found = await asyncio.gather(*map(root, names)), []
    for path in dict.fromkeys(roots):
        asked = some(name for name, own in zip(names, roots, strict=True) if own == path)
        if path is None:
            fix = f"If its --root-dir is not {_USUAL_ROOT}, install with --set agent.kubeletRoot=DIR"
            found.append(
                Finding("kubelet-root", Result.UNKNOWN, f"the kubelet of {asked} does not tell", fix)
            )
        else:
            usual = path == _USUAL_ROOT
            fix = "" if usual else f"Install with --set agent.kubeletRoot={path}"
            found.append(
                Finding("kubelet-root", Result.OK if usual else Result.WARNING, f"{path} on {asked}", fix)
            )
    return found


def _info(node: Json) -> Json:
    return dict(node.get("status", {}).get("nodeInfo", {}))
