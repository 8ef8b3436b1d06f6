"""Finds the workloads that rely on a device plugin, and has the migration planner judge them."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gpuyard.allocator.device_plugins import gpu_resources
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode, labelled_mode
from gpuyard.cli.kubectl.commands.migrate.selection import (
    NodeSelection,
    default_mode,
    select_nodes,
    uses_device_plugin,
)
from gpuyard.cli.kubectl.shared import feature_gates
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, RedText, Table, counted
from gpuyard.cli.kubectl.shared.physicalgpus import fetch_gpus
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.migration import MigrationPlanner
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.kinds import DEVICE_CLASS, POD, Kind
from gpuyard.kube.objects import GenericObject, ObjectMeta, Pod, PodSpec
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR, controller_kinds, extended_resources
from gpuyard.kube.scheduling import required_node_terms
from gpuyard.vendors.node_labels import node_labels
from gpuyard.vendors.registry import vendor_profiles

__all__ = ["select_nodes"]

_WORKLOAD_KINDS = (
    Kind[GenericObject]("apps/v1", "Deployment", "deployments"),
    Kind[GenericObject]("apps/v1", "StatefulSet", "statefulsets"),
    Kind[GenericObject]("apps/v1", "DaemonSet", "daemonsets"),
    Kind[GenericObject]("batch/v1", "Job", "jobs"),
    Kind[GenericObject]("batch/v1", "CronJob", "cronjobs"),
)
# A pod that one of these controls is reported through its workload's manifest.
_REPORTED_CONTROLLERS = {"ReplicaSet", *(kind.name for kind in _WORKLOAD_KINDS)}
_NODE_COLUMNS: dict[str, Cell] = {
    "NODE": "node",
    "MODE": "mode",
    "PLUGIN OFFERS": "offers",
    "ITS PODS": "pods",
}
_DEPENDENCY_COLUMNS: dict[str, Cell] = {
    "NAMESPACE": "namespace",
    "MANIFEST": "manifest",
    "NEEDS": "needs",
    "UNDER DRA": lambda entry: entry["outlook"] if entry["served"] else RedText(entry["outlook"]),
}


async def plan_migration(
    client: Client, selection: NodeSelection, targets: Mapping[str, Mode] | None = None
) -> CommandResult:
    if not await feature_gates.serves_dra(client):
        raise GpuyardError("the cluster does not serve DRA; see `kubectl gpu doctor`")
    planner = await _build_planner(client, selection)
    workloads, pods = await asyncio.gather(
        asyncio.gather(*(list_required(client, kind) for kind in _WORKLOAD_KINDS)),
        list_required(client, POD, {"fieldSelector": UNFINISHED_PODS_SELECTOR}),
    )
    dependencies = []
    for kind, metadata, pod_spec in _manifests(workloads, pods):
        for dependency in planner.dependencies(extended_resources(pod_spec), _selected_labels(pod_spec)):
            dependencies.append(
                {
                    "namespace": metadata["namespace"],
                    "manifest": f"{kind}/{metadata['name']}",
                    "needs": dependency.name,
                    "served": dependency.works_under_dra,
                    "outlook": dependency.explanation,
                }
            )
    nodes = _node_entries(selection, pods, await default_mode(client))

    broken = {(entry["namespace"], entry["manifest"]) for entry in dependencies if not entry["served"]}
    outcome = (
        f"{counted(len(broken), 'workload')} would need an edit" if broken else "no workload needs an edit"
    )
    parts: list[str | Table] = [
        f"To move {counted(len(nodes), 'node')} to DRA, {outcome}. Running pods keep their GPUs.",
        Table(dependencies, _DEPENDENCY_COLUMNS, shown=False),  # CSV takes the first table.
        Table(nodes, _NODE_COLUMNS),
    ]
    if dependencies:
        parts += ["", Table(dependencies, _DEPENDENCY_COLUMNS)]
    return CommandResult({"nodes": nodes, "manifests": dependencies}, parts, found_problem=bool(broken))


async def _build_planner(client: Client, selection: NodeSelection) -> MigrationPlanner:
    # A class that has kept the field proves that the gate is on, and saves a dry run that needs more rights.
    classes = await list_required(client, DEVICE_CLASS)
    gate_is_on = any("extendedResourceName" in device_class["spec"] for device_class in classes)
    gate_is_on = gate_is_on or await feature_gates.is_gate_on(client, feature_gates.EXTENDED_RESOURCE)

    gpus_by_node: dict[str, list[Gpu]] = {name: [] for name in selection.nodes}
    for physical in await fetch_gpus(client, selection.gpus):
        gpus_by_node[physical.node].append(physical.gpu)
    nodes = selection.nodes.values()
    labels = {key for node in nodes for key in node["metadata"].get("labels", ())}
    return MigrationPlanner(
        plugin_resources={resource for node in nodes for resource in gpu_resources(node)},
        class_by_resource={
            profile.upstream.class_resource: profile.driver for profile in vendor_profiles().values()
        },
        dra_serves_resources=gate_is_on,
        generated_labels=set(filter(_is_generated_by_vendor, labels)),
        # Only the keys matter, so any name of a machine will do.
        kept_labels={key for gpus in gpus_by_node.values() for key in node_labels(gpus, "any")},
    )


def _is_generated_by_vendor(label: str) -> bool:
    for profile in vendor_profiles().values():
        if label.startswith(tuple(profile.upstream.node_label_prefixes)):
            return not label.startswith(tuple(profile.upstream.manual_label_prefixes))
    return False


def _manifests(
    workloads: Sequence[Sequence[GenericObject]], pods: Sequence[Pod]
) -> Iterator[tuple[str, ObjectMeta, PodSpec]]:
    """Yield the kind, the metadata and the pod spec of everything that someone would have to edit."""
    for kind, items in zip(_WORKLOAD_KINDS, workloads, strict=True):
        for item in items:
            if kind.name == "Job" and not _is_standalone_running_job(item):
                continue
            spec = item["spec"]["jobTemplate"]["spec"] if kind.name == "CronJob" else item["spec"]
            yield kind.name, item["metadata"], spec["template"]["spec"]
    for pod in pods:
        if _REPORTED_CONTROLLERS.isdisjoint(controller_kinds(pod)):
            yield "Pod", pod["metadata"], pod["spec"]


def _is_standalone_running_job(job: GenericObject) -> bool:
    """A Job that has ended creates no more pods, and a CronJob's Job is reported through the CronJob."""
    has_ended = is_condition_true(job, "Complete") or is_condition_true(job, "Failed")
    owners = job["metadata"].get("ownerReferences", ())
    return not has_ended and not any(
        owner["kind"] == "CronJob" and owner.get("controller") for owner in owners
    )


def _selected_labels(pod_spec: PodSpec) -> set[str]:
    keys = set(pod_spec.get("nodeSelector", ()))
    for term in required_node_terms(pod_spec.get("affinity", {})):
        keys.update(requirement["key"] for requirement in term.get("matchExpressions", ()))
    return keys


def _node_entries(selection: NodeSelection, pods: Sequence[Pod], unlabelled_mode: str) -> list[Json]:
    plugin_pods = Counter(pod["spec"].get("nodeName") for pod in pods if uses_device_plugin(pod))
    return [
        {
            "node": name,
            "mode": labelled_mode(node["metadata"].get("labels", {})) or unlabelled_mode,
            "pods": plugin_pods[name],
            "offers": ", ".join(
                f"{count} {resource}" for resource, count in gpu_resources(node).items() if count
            ),
        }
        for name, node in selection.nodes.items()
    ]
