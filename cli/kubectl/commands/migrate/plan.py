"""What on a cluster depends on a device plugin's names, and whether DRA can serve it."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence

from gpuyard.allocator import device_plugins
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import labelled_mode
from gpuyard.cli.kubectl.commands.doctor.cluster import is_on
from gpuyard.cli.kubectl.shared import cluster
from gpuyard.cli.kubectl.shared.cluster import Card
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, RedText, Table, counted
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CLUSTER_POLICY, DEVICE_CLASS, NODE, POD, RESOURCE_SLICE, Kind
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR, controller_kinds, extended_resources
from gpuyard.kube.scheduling import required_node_terms
from gpuyard.vendors.node_labels import node_labels
from gpuyard.vendors.registry import vendor_profiles

_OWNERS = (
    *(Kind("apps/v1", name, f"{name.lower()}s") for name in ("Deployment", "StatefulSet", "DaemonSet")),
    *(Kind("batch/v1", name, f"{name.lower()}s") for name in ("Job", "CronJob")),
)
# Their pods are told of through the owner's manifest.
_KNOWN = {"ReplicaSet", *(kind.name for kind in _OWNERS)}
_VENDORS_LABELS = ("nvidia.com/", "gpu.intel.com/", "intel.feature.node.kubernetes.io/")
_SET_BY_HAND = ("nvidia.com/gpu.deploy.", "nvidia.com/mig.config")
_COLUMNS: dict[str, Cell] = {
    "NAMESPACE": "namespace",
    "MANIFEST": "manifest",
    "NEEDS": "needs",
    "UNDER DRA": lambda own: own["outlook"] if own["served"] else RedText(own["outlook"]),
}


async def chosen(
    client: Client, names: Sequence[str], selector: str | None
) -> tuple[dict[str, Json], list[Card]]:
    """The Nodes with GPUs among them, and those GPUs. With neither names nor a selector, all."""
    cards = await cluster.cards(client)
    with_gpus = {card.node for card in cards}
    if absent := sorted(set(names) - with_gpus):
        raise GpuyardError(
            f"{absent[0]} has no GPU that gpuyard knows; its agent must run there, if only as an observer"
        )
    listed = {
        own["metadata"]["name"]: own
        for own in await cluster.list_required(client, NODE, {"labelSelector": selector or ""})
    }
    if not (found := {name: own for name, own in sorted(listed.items()) if name in (names or with_gpus)}):
        raise GpuyardError("no node with a GPU is selected")
    return found, [card for card in cards if card.node in found]


async def default_mode(client: Client) -> str:
    policies = [
        own
        for own in await cluster.list_required(client, CLUSTER_POLICY)
        if own.get("status", {}).get("agents")
    ]
    return str(policies[0]["spec"]["resourceRegistration"]) if policies else "unknown"


async def plan(client: Client, nodes: Mapping[str, Json], cards: Sequence[Card]) -> CommandResult:
    if not await client.get_or_none(RESOURCE_SLICE.path(), {"limit": 1}):
        raise GpuyardError("the cluster does not serve DRA; see `kubectl gpu doctor`")
    mapped = any(
        "extendedResourceName" in own["spec"] for own in await cluster.list_required(client, DEVICE_CLASS)
    )
    gate, usual = mapped or await is_on(client, "DRAExtendedResource"), await default_mode(client)
    owners, pods = await asyncio.gather(
        asyncio.gather(*(cluster.list_required(client, kind) for kind in _OWNERS)),
        cluster.list_required(client, POD, {"fieldSelector": UNFINISHED_PODS_SELECTOR}),
    )
    gpus = await cluster.whole(client, cards)
    kept = {key for name in nodes for key in node_labels((c.gpu for c in gpus if c.node == name), "any")}
    shown = {key for node in nodes.values() for key in node["metadata"].get("labels", ())}
    offered = {name for node in nodes.values() for name in device_plugins.offered(node)}
    manifests = [(kind.name, own) for kind, items in zip(_OWNERS, owners, strict=True) for own in items]
    manifests += [("Pod", pod) for pod in pods if _KNOWN.isdisjoint(controller_kinds(pod))]
    found = [
        {"namespace": item["metadata"]["namespace"], "manifest": f"{kind}/{item['metadata']['name']}", **own}
        for kind, item in manifests
        if _is_live(kind, item)
        for own in _dependencies(_pod_spec(item), offered, shown, kept, gate=gate)
    ]
    holding = [pod["spec"].get("nodeName") for pod in pods if holds_from_plugin(pod)]
    moves = [
        {
            "node": name,
            "mode": labelled_mode(node["metadata"].get("labels", {})) or usual,
            "pods": holding.count(name),
        }
        | {
            "offers": ", ".join(
                f"{count} {own}" for own, count in device_plugins.offered(node).items() if count
            )
        }
        for name, node in nodes.items()
    ]
    unserved = sum(not own["served"] for own in found)
    verdict = (
        f"{counted(unserved, 'need')} would not be met there"
        if unserved
        else "every manifest can stay as it is"
    )
    return CommandResult(
        {"nodes": moves, "manifests": found},
        [
            f"{counted(len(nodes), 'node')}; under DRA, {verdict}. Running pods keep their GPUs.",
            Table(found, _COLUMNS, shown=False),
            Table(moves, {"NODE": "node", "MODE": "mode", "PLUGIN OFFERS": "offers", "ITS PODS": "pods"}),
            *[""] * bool(found),
            Table(found, _COLUMNS),
        ],
        bool(unserved),
    )


def holds_from_plugin(pod: Json) -> bool:
    through_dra = pod.get("status", {}).get("extendedResourceClaimStatus")
    return not through_dra and any(map(device_plugins.vendor_of, extended_resources(pod["spec"])))


def _is_live(kind: str, item: Json) -> bool:
    """A Job that has ended makes no more pods, and one of a CronJob is told of through that."""
    ended = any(
        c["type"] in ("Complete", "Failed") and c["status"] == "True"
        for c in item.get("status", {}).get("conditions", ())
    )
    return kind != "Job" or not (ended or "CronJob" in controller_kinds(item))


def _pod_spec(item: Json) -> Json:
    spec = item["spec"].get("jobTemplate", item)["spec"]
    return dict(spec["template"]["spec"] if "template" in spec else spec)


def _dependencies(
    pod: Json, offered: set[str], shown: set[str], kept: set[str], *, gate: bool
) -> Iterator[Json]:
    classes = {own.upstream.class_resource: own.driver for own in vendor_profiles().values()}
    for resource in sorted(extended_resources(pod).keys() & offered):
        if resource not in classes:
            outlook = "no class has that name; use a claim, or a GPUClass's resource"
        else:
            outlook = (
                f"served by the class {classes[resource]}"
                if gate
                else "needs the feature gate DRAExtendedResource"
            )
        yield {"needs": resource, "served": gate and resource in classes, "outlook": outlook}
    terms = required_node_terms(pod.get("affinity", {}))
    keys = {
        *pod.get("nodeSelector", ()),
        *(own["key"] for term in terms for own in term.get("matchExpressions", ())),
    }
    for key in sorted(
        own for own in keys & shown if own.startswith(_VENDORS_LABELS) and not own.startswith(_SET_BY_HAND)
    ):
        outlook = "the label stays" if key in kept else "gpuyard does not write that label in dra mode"
        yield {"needs": key, "served": key in kept, "outlook": outlook}
