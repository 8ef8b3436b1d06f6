"""Gives the cluster's nodes to the controller's driver planner, and says what its plans would disturb."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpudriver.crd import PodDeletion
from gpuyard.api.gpudriver.names import DIGEST_ANNOTATION
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import DRIVER_LABEL
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.controller_client import find_controller_namespace
from gpuyard.cli.kubectl.shared.drain_blockers import budget_refusal
from gpuyard.cli.kubectl.shared.image_registry import has_image
from gpuyard.cli.kubectl.shared.output import CommandResult, Table, counted
from gpuyard.domain.driver_upgrade import DriverConfigs, DriverNode, DriverPool, NodePlan, plan_nodes
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.inventory_completeness import is_complete
from gpuyard.domain.physicalgpu_status import from_status
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.consumers import list_consumers
from gpuyard.kube.kinds import DAEMON_SET, NODE, PHYSICAL_GPU, POD, POD_DISRUPTION_BUDGET, is_terminating
from gpuyard.kube.objects import DaemonSet, GenericObject, Pod
from gpuyard.kube.pods import (
    eviction_blocker,
    extended_resources,
    namespaced_name,
    unfinished_pods_selector,
)
from gpuyard.vendors.maintenance_lookup import driver_provider
from gpuyard.vendors.registry import vendor_profile

_IMAGE_PRESENCE = {True: "found", False: "MISSING", None: "not checked"}
_CSV_COLUMNS = ("node", "running", "changes", "kernel", "image")


async def preview_upgrade(
    client: Client,
    driver: GenericObject,
    others: Sequence[GenericObject],
    version: str | None,
    *,
    offline: bool,
) -> CommandResult:
    """Say what would happen if `driver` had `version`. The `others` may have some of the nodes it selects."""
    pool = _pool_at_version(driver, version)
    namespace = await find_controller_namespace(client)
    pools = [pool, *map(DriverPool.from_object, others)]
    plans = plan_nodes(driver_provider(), await _read_nodes(client, namespace), pools)
    daemon_sets = await client.list_or_none(DAEMON_SET.path(namespace), {"labelSelector": DRIVER_LABEL}) or []
    budgets = await client.list_or_none(POD_DISRUPTION_BUDGET.path()) or []
    claim_consumers = await list_consumers(client, [vendor_profile(driver_provider().vendor).driver])
    claiming_pods = {consumer.name for consumer in claim_consumers}
    nodes = [
        await _preview_node(client, _with_parameters(plans[name], daemon_sets), claiming_pods, budgets)
        for name in sorted(plans)
        if plans[name].pool is pool
    ]
    images = [
        {"image": image, "nodes": count, "found": None if offline else await has_image(image, client.timeout)}
        for image, count in Counter(node["image"] for node in nodes if node["changes"]).items()
    ]
    return CommandResult(
        {"pool": pool.name, "version": pool.spec.version, "nodes": nodes, "images": images},
        [Table(nodes, {key: key for key in _CSV_COLUMNS}, shown=False), *_lines(pool, nodes, images)],
        any(image["found"] is False for image in images),
    )


def _pool_at_version(driver: GenericObject, version: str | None) -> DriverPool:
    pool = DriverPool.from_object(driver)
    ready = conditions_by_type(driver).get("Ready", {})
    problem = pool.unreadable or (ready["message"] if ready.get("reason") == "BadReference" else None)
    if problem:
        raise GpuyardError(f"the GPUDriver {pool.name} cannot be used: {problem}")
    if version:
        pool = DriverPool.from_object({**driver, "spec": driver["spec"] | {"version": version}})
        if pool.unreadable:
            raise GpuyardError(f"{version!r:.80} is neither an image's tag nor a digest")
    return pool


async def _read_nodes(client: Client, namespace: str) -> list[DriverNode]:
    pods = await client.list_or_none(POD.path(namespace), {"labelSelector": DRIVER_LABEL}) or ()
    revisions = {
        pod["spec"].get("nodeName"): pod["metadata"].get("annotations", {}).get(DIGEST_ANNOTATION, "")
        for pod in pods
        if not is_terminating(pod)
    }
    node_infos: dict[str, list[Json]] = {}
    vendor_gpus: dict[str, list[Gpu]] = {}
    for item in await list_required(client, PHYSICAL_GPU):
        gpu = from_status(item.get("status", {}))
        if gpu:
            info = item["status"].get("nodeInfo", {})
            node_infos.setdefault(info.get("nodeName", ""), []).append(info)
            if gpu.vendor == driver_provider().vendor and gpu.on_bus:
                vendor_gpus.setdefault(info.get("nodeName", ""), []).append(gpu)
    nodes = []
    for metadata in await client.list_metadata(NODE.path(), {}):
        name = metadata["name"]
        if name in vendor_gpus:
            nodes.append(
                DriverNode(
                    name=name,
                    labels=metadata.get("labels", {}),
                    annotations=metadata.get("annotations", {}),
                    gpus=vendor_gpus[name],
                    has_complete_inventory=is_complete(node_infos[name]),
                    os=node_infos[name][0].get("os"),
                    kernel=node_infos[name][0].get("kernel"),
                    pod_revision=revisions.get(name),
                )
            )
    return nodes


def _with_parameters(plan: NodePlan, daemon_sets: Sequence[DaemonSet]) -> NodePlan:
    """The user may not be allowed to read ConfigMaps, but the DaemonSet has the module parameters too."""
    for daemon_set in daemon_sets:
        if daemon_set["metadata"]["labels"][DRIVER_LABEL] == plan.group:
            annotations = daemon_set["spec"]["template"]["metadata"].get("annotations", {})
            configs = DriverConfigs(module_parameters=driver_provider().annotated_parameters(annotations))
            return replace(plan, pool=replace(plan.pool, configs=configs))
    return plan


async def _preview_node(
    client: Client, plan: NodePlan, claiming_pods: Collection[str], budgets: Sequence[GenericObject]
) -> Json:
    node = plan.node
    left_alone = plan.left_alone or (plan.upgrade_obstacle if plan.is_outdated else None)
    changes = not left_alone and (plan.is_outdated or node.pod_revision is None)
    pods = []
    if changes and plan.is_outdated and plan.is_loaded:
        query = {"fieldSelector": unfinished_pods_selector(node.name)}
        for pod in await client.list_or_none(POD.path(), query) or ():
            if namespaced_name(pod) in claiming_pods or _uses_device_plugin(pod):
                fate = _eviction_outcome(pod, plan.pool.spec.upgrade_policy.pod_deletion, budgets)
                pods.append({"pod": namespaced_name(pod), "fate": fate})
    return {
        "node": node.name,
        "running": node.gpus[0].driver_version,
        "changes": changes,
        "kernel": node.kernel,
        "image": plan.image,
        "pods": pods,
        "leftAlone": left_alone,
    }


def _uses_device_plugin(pod: Pod) -> bool:
    upstream = vendor_profile(driver_provider().vendor).upstream
    return any(map(upstream.is_gpu_resource, extended_resources(pod["spec"])))


def _eviction_outcome(pod: Pod, rules: PodDeletion, budgets: Sequence[GenericObject]) -> str:
    section = "upgradePolicy.podDeletion"
    refusal = eviction_blocker(
        pod, force=rules.force, delete_empty_dir=rules.delete_empty_dir, section=section
    )
    return refusal or budget_refusal(pod, budgets) or "would be evicted"


def _lines(pool: DriverPool, nodes: Sequence[Json], images: Sequence[Json]) -> list[str]:
    changing = [node for node in nodes if node["changes"]]
    lines = [f"{pool.name}: {len(changing)} of {counted(len(nodes), 'node')} would go to {pool.spec.version}"]
    for image in images:
        lines.append(
            f"  {image['image']}: {_IMAGE_PRESENCE[image['found']]}, for {counted(image['nodes'], 'node')}"
        )
    for node in changing:
        lines.append(f"{node['node']}: runs {node['running'] or 'no driver'} on {node['kernel']}")
        lines += [f"  {pod['pod']}: {pod['fate']}" for pod in node["pods"]]
    lines += [f"{node['node']}: left alone, since {node['leftAlone']}" for node in nodes if node["leftAlone"]]
    if not pool.spec.upgrade_policy.auto_upgrade:
        lines.append("Nothing starts until upgradePolicy.autoUpgrade is on.")
    return lines
