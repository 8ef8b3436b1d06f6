"""What `kubectl gpu upgrade` does."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Annotated

import typer

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import DRIVER_LABEL, MAINTENANCE_ANNOTATION, RETRY_ANNOTATION
from gpuyard.api.modes import Mode
from gpuyard.api.nvsentinel import DEVICES_ANNOTATION
from gpuyard.cli.kubectl.shared import cluster, controller_client
from gpuyard.cli.kubectl.shared.command import DryRun, command, group
from gpuyard.cli.kubectl.shared.image_registry import has_image
from gpuyard.cli.kubectl.shared.output import CommandResult, Table, counted, format_duration
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView, group_by_node
from gpuyard.controller.cache.views import DriverPod, NodeView
from gpuyard.controller.config import Installation
from gpuyard.controller.gpudriver.daemonsets import (
    DriverAssignment,
    DriverPool,
    is_loaded,
    is_outdated,
    placements,
    pods_by_node,
    upgrade_obstacle,
)
from gpuyard.controller.maintenance.rollout import FleetSnapshot
from gpuyard.domain import node_annotations
from gpuyard.domain.label_selector import matches_selector
from gpuyard.kube.client import Client, timestamp
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import (
    CLUSTER_POLICY,
    DAEMON_SET,
    GPU_DRIVER,
    NODE,
    PHYSICAL_GPU,
    POD,
    POD_DISRUPTION_BUDGET,
)
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR, eviction_blocker, extended_resources, namespaced_name
from gpuyard.vendors.nvidia.maintenance.driver_mounts import DriverConfigs, annotated_parameters
from gpuyard.vendors.nvidia.profile.readings import VENDOR

_PRESENCE = {True: "found", False: "MISSING", None: "not checked"}


app = group("Plan, watch, pause and resume driver upgrades and other maintenance.")

OptionalPool = Annotated[
    str | None, typer.Option(help="Only this GPUDriver. The default is all maintenance.", metavar="NAME")
]


@command(app)
async def plan(
    session: Session,
    pool: Annotated[str, typer.Option(help="The GPUDriver to plan an upgrade of.", metavar="NAME")],
    to: Annotated[
        str | None,
        typer.Option(
            help="The driver version to plan for. The default is the pool's own.", metavar="VERSION"
        ),
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Do not ask the registry whether the images exist.")
    ] = False,
) -> CommandResult:
    """List the nodes, pods and images that a driver upgrade would touch."""
    return await _plan(await session.client(), pool, to, offline=offline)


@command(app)
async def status(session: Session, pool: OptionalPool = None) -> CommandResult:
    """Show the step that each node is in, and what blocks it."""
    return await _status(await session.client(), pool)


@command(app)
async def pause(session: Session, pool: OptionalPool = None, dry_run: DryRun = False) -> CommandResult:
    """Start maintenance on no further node. The nodes in progress go on."""
    return await _switch(await session.client(), pool, paused=True, dry_run=dry_run)


@command(app)
async def resume(session: Session, pool: OptionalPool = None, dry_run: DryRun = False) -> CommandResult:
    """Resume maintenance, and start over on the nodes whose upgrade has failed."""
    return await _switch(await session.client(), pool, paused=False, dry_run=dry_run)


async def _plan(client: Client, name: str, version: str | None, *, offline: bool) -> CommandResult:
    """It asks the controller's own rules, so that the two cannot disagree."""
    every = await cluster.list_required(client, GPU_DRIVER)
    (item,) = _named(every, name)
    pool, namespace = _planned(item, version), await controller_client.find_controller_namespace(client)
    others = [DriverPool.of(other) for other in every if other is not item]
    view, spec, selector = await _view(client, namespace), pool.spec, {"labelSelector": DRIVER_LABEL}
    listed = await client.list_or_none(POD.path(namespace), selector) or ()
    driver_pods = pods_by_node(filter(None, map(DriverPod.from_object, listed)))
    daemon_sets = await client.list_or_none(DAEMON_SET.path(namespace), selector) or []
    budgets = await client.list_or_none(POD_DISRUPTION_BUDGET.path()) or []
    nodes = [
        await _node_plan(
            client, view, node, _with_parameters(placement, daemon_sets), driver_pods.get(node), budgets
        )
        for node, placement in sorted(dict(placements(view, [pool, *others])).items())
        if placement.pool is pool
    ]
    counts = Counter(own["image"] for own in nodes if own["changes"])
    images = [
        {"image": image, "nodes": count, "found": None if offline else await has_image(image, client.timeout)}
        for image, count in counts.items()
    ]
    lines = [f"{name}: {sum(counts.values())} of {counted(len(nodes), 'node')} would go to {spec.version}"]
    lines += [
        f"  {own['image']}: {_PRESENCE[own['found']]}, for {counted(own['nodes'], 'node')}" for own in images
    ]
    for own in (own for own in nodes if own["changes"]):
        lines.append(f"{own['node']}: runs {own['running'] or 'no driver'} on {own['kernel']}")
        lines += [f"  {pod['pod']}: {pod['fate']}" for pod in own["pods"]]
    lines += [f"{node['node']}: left alone, since {node['leftAlone']}" for node in nodes if node["leftAlone"]]
    if not spec.upgrade_policy.auto_upgrade:
        lines.append("Nothing starts until upgradePolicy.autoUpgrade is on.")
    return CommandResult(
        {"pool": name, "version": spec.version, "nodes": nodes, "images": images},
        [
            Table(
                nodes, {key: key for key in ("node", "running", "changes", "kernel", "image")}, shown=False
            ),
            *lines,
        ],
        any(own["found"] is False for own in images),
    )


async def _status(client: Client, name: str | None) -> CommandResult:
    pools = await _pools(client, name)
    nodes = [
        own | {"work": f"driver/{p['metadata']['name']}"}
        for p in pools
        for own in p.get("status", {}).get("nodes", ())
    ]
    for node in () if name else await client.list_metadata(NODE.path(), {}):
        with suppress(GpuyardError):
            current = node_annotations.parse_maintenance_state(
                node.get("annotations", {}).get(MAINTENANCE_ANNOTATION)
            ).current
            if current and not current.owner.startswith("driver/"):
                found = {"node": node["name"], "step": current.step.value, "since": timestamp(current.since)}
                nodes.append(found | {"blocker": current.blocker, "work": current.owner})
    summaries = [
        {
            "pool": p["metadata"]["name"],
            "version": p["spec"]["version"],
            "paused": p["spec"].get("upgradePolicy", {}).get("paused", False),
        }
        | {key: p.get("status", {}).get(key, 0) for key in ("current", "desired")}
        for p in pools
    ]
    lines = [
        "{pool}: {current} of {desired} nodes run {version}".format(**own) + ", paused" * own["paused"]
        for own in summaries
    ]
    rows = [own for own in nodes if own["step"] != "Done"]
    table = Table(rows, {"NODE": "node", "WORK": "work", "STEP": "step", "FOR": _since, "BLOCKER": "blocker"})
    lines += [] if rows else ["No node is in maintenance."]
    # A node that is blocked has no record yet, so only the policy names it for work other than a driver's.
    policies = [] if name else await cluster.if_allowed(cluster.list_required(client, CLUSTER_POLICY)) or []
    verdicts = [conditions_by_type(policy).get("MaintenanceReady", {}) for policy in policies]
    blocked = [verdict["message"] for verdict in verdicts if verdict.get("reason") == "Blocked"]
    return CommandResult(
        {"pools": summaries, "nodes": nodes, "blocked": blocked},
        [*lines, *blocked, table],
        any(node["step"] == "Failed" for node in nodes),
    )


async def _switch(client: Client, name: str | None, *, paused: bool, dry_run: bool) -> CommandResult:
    """With no pool's name, it is the policy's switch, which holds for all maintenance."""
    retry = {} if paused else {"metadata": {"annotations": {RETRY_ANNOTATION: str(time.time())}}}
    own = {"spec": {"upgradePolicy": {"paused": paused}}} if name else {}
    changes = [(GPU_DRIVER, item, retry | own) for item in await _pools(client, name) if retry or own]
    changes += (
        []
        if name
        else [
            (CLUSTER_POLICY, item, {"spec": {"disruption": {"paused": paused}}})
            for item in await cluster.list_required(client, CLUSTER_POLICY)
        ]
    )
    for kind, item, change in () if dry_run else changes:
        await client.patch(kind.path(name=item["metadata"]["name"]), change)
    verb = ("would pause" if paused else "would resume") if dry_run else "paused" if paused else "resumed"
    still = (
        []
        if paused or name
        else [
            i["metadata"]["name"]
            for k, i, _ in changes
            if k is GPU_DRIVER and i["spec"].get("upgradePolicy", {}).get("paused")
        ]
    )
    lines = [
        f"{verb} {f'the pool {name}' if name else 'all maintenance'}",
        *(f"the pool {own} is paused by its own spec" for own in still),
    ]
    return CommandResult({"pool": name, "paused": paused, "dryRun": dry_run}, lines)


def _planned(item: Json, version: str | None) -> DriverPool:
    pool, ready = DriverPool.of(item), conditions_by_type(item).get("Ready", {})
    if why := pool.unreadable or (ready.get("reason") == "BadReference" and ready["message"]):
        raise GpuyardError(f"the GPUDriver {pool.name} cannot be used: {why}")
    if version and (pool := DriverPool.of(item | {"spec": item["spec"] | {"version": version}})).unreadable:
        raise GpuyardError(f"{version!r:.80} is neither an image's tag nor a digest")
    return pool


def _with_parameters(placement: DriverAssignment, daemon_sets: list[Json]) -> DriverAssignment:
    """The caller may not read ConfigMaps, but a DaemonSet has the module parameters that are in force."""
    for item in daemon_sets:
        if item["metadata"]["labels"][DRIVER_LABEL] == placement.group:
            parameters = annotated_parameters(item["spec"]["template"]["metadata"].get("annotations", {}))
            return replace(
                placement, pool=replace(placement.pool, configs=DriverConfigs(module_parameters=parameters))
            )
    return placement


async def _view(client: Client, namespace: str) -> FleetSnapshot:
    """It has only what a node's placement follows from."""
    nodes = {node.name: node for node in map(NodeView.from_object, await cluster.list_required(client, NODE))}
    slots = group_by_node(map(PhysicalGpuView.from_object, await cluster.list_required(client, PHYSICAL_GPU)))
    spec = PolicySpec.model_validate({"resourceRegistration": Mode.NONE})
    return FleetSnapshot(spec, Installation(namespace, ""), nodes, slots, {})


async def _node_plan(
    client: Client,
    view: FleetSnapshot,
    node: str,
    placement: DriverAssignment,
    pod: DriverPod | None,
    budgets: list[Json],
) -> Json:
    card, outdated = view.vendor_gpus(node, VENDOR)[0], is_outdated(view, view.nodes[node], placement, pod)
    left_alone = placement.left_alone or (upgrade_obstacle(view, node) if outdated else None)
    changes, holders = not left_alone and (outdated or not pod), []
    if changes and outdated and is_loaded(view, node):
        running = await client.list_or_none(
            POD.path(), {"fieldSelector": f"spec.nodeName={node},{UNFINISHED_PODS_SELECTOR}"}
        )
        holders = [_fate(held, placement.pool.spec, budgets) for held in running or () if _has_nvidia(held)]
    return {
        "node": node,
        "running": card.gpu and card.gpu.driver_version,
        "changes": changes,
        "kernel": card.node_info.get("kernel"),
        "image": placement.image,
        "pods": holders,
        "leftAlone": left_alone,
    }


async def _pools(client: Client, name: str | None) -> list[Json]:
    return _named(await cluster.list_required(client, GPU_DRIVER), name)


def _named(pools: list[Json], name: str | None) -> list[Json]:
    if name and name not in (names := [pool["metadata"]["name"] for pool in pools]):
        raise GpuyardError(f"there is no GPUDriver {name}; there are: {', '.join(names) or 'none'}")
    return [pool for pool in pools if name in (None, pool["metadata"]["name"])]


def _since(step: Json) -> str:
    return (
        format_duration(time.time() - datetime.fromisoformat(step["since"]).timestamp())
        if "since" in step
        else "-"
    )


def _has_nvidia(pod: Json) -> bool:
    """Claims show only in the agent's annotation."""
    noted = pod["metadata"].get("annotations", {}).get(DEVICES_ANNOTATION, "")
    return any("nvidia.com" in name for name in (noted, *extended_resources(pod["spec"])))


def _fate(pod: Json, spec: DriverSpec, budgets: list[Json]) -> Json:
    metadata, rules = pod["metadata"], spec.upgrade_policy.pod_deletion
    labels = metadata.get("labels", {})
    blocking = [
        own["metadata"]["name"]
        for own in budgets
        if own["metadata"]["namespace"] == metadata["namespace"]
        and not own.get("status", {}).get("disruptionsAllowed")
        if (selector := own["spec"].get("selector")) is not None and matches_selector(selector, labels)
    ]
    section = "upgradePolicy.podDeletion"
    fate = eviction_blocker(pod, force=rules.force, delete_empty_dir=rules.delete_empty_dir, section=section)
    fate = fate or (
        f"the disruption budget {blocking[0]} allows no eviction now" if blocking else "would be evicted"
    )
    return {"pod": namespaced_name(pod), "fate": fate}
