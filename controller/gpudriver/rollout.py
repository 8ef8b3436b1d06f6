"""Turns a GPUDriver's outdated nodes into a rollout, whose action replaces a node's driver pod."""

import re
from functools import partial

from gpuyard.api.fields import resolve_count
from gpuyard.api.gpudriver.crd import PodDeletion, UpgradePolicy
from gpuyard.api.maintenance import DRIVER_LABEL, MaintenanceStep
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.disruption.drainer import DrainOptions
from gpuyard.controller.framework.context import Context
from gpuyard.controller.gpudriver.fleet import DriverFleet, unready_message, upgrade_obstacle
from gpuyard.controller.maintenance.rollout import MaintenanceFailed, NodeTask, Rollout, RolloutStrategy
from gpuyard.domain.driver_upgrade import DriverPool, NodePlan
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.kube.kinds import NODE, POD
from gpuyard.vendors.maintenance_lookup import driver_provider

_MAX_RESTARTS = 10
_OLD_POD_TERMINATING = "the old driver pod is terminating"


def upgrade_rollout(
    context: Context, fleet: DriverFleet, pool: DriverPool, *, retry: str, apply_failure: str | None
) -> Rollout:
    """`retry` is the GPUDriver's retry annotation. No node starts while its DaemonSet cannot be written."""
    members = fleet.members(pool)
    revision = pool.revision
    tasks = {}
    for plan in members:
        active = fleet.snapshot.active(plan.node.name, pool.owner)
        # Once the old pod may have gone, the maintenance has to run to its end.
        if active and active.step.reached(MaintenanceStep.ACTING):
            tasks[plan.node.name] = _task(fleet, plan)
            if pool.bad_reference:
                revision = active.revision
        elif plan.is_outdated and not upgrade_obstacle(plan):
            tasks[plan.node.name] = _task(fleet, plan)
    nodes = [plan.node.name for plan in members if not plan.left_alone]
    return Rollout(
        owner=pool.owner,
        revision=revision,
        vendor=driver_provider().vendor,
        strategy=upgrade_strategy(pool.spec.upgrade_policy, len(nodes), apply_failure),
        tasks=tasks,
        action=partial(_replace_pod, context, fleet),
        nodes=nodes,
        retry=retry,
        verify_gpu=partial(_verify_version, pool.spec.version),
    )


def upgrade_strategy(
    policy: UpgradePolicy, node_count: int, apply_failure: str | None = None
) -> RolloutStrategy:
    drain = policy.drain
    return RolloutStrategy(
        canaries=policy.canaries,
        paused="the upgrade is paused" if policy.paused else apply_failure,
        max_parallel=policy.max_parallel_upgrades or None,
        max_unavailable=resolve_count(policy.max_unavailable, node_count),
        job_selector=policy.wait_for_completion.pod_selector,
        job_timeout=policy.wait_for_completion.timeout_seconds,
        gpu_drain=_drain_options(policy.pod_deletion, "podDeletion"),
        node_drain=_drain_options(drain, "drain", drain.pod_selector) if drain.enable else None,
        action_timeout=policy.timeout_seconds,
        keeps_failed=True,
    )


def _drain_options(rules: PodDeletion, section: str, selector: str = "") -> DrainOptions:
    options = DrainOptions(
        rules.timeout_seconds, selector=selector, skip_label=driver_provider().skip_drain_label
    )
    return options.allowing(rules, f"upgradePolicy.{section}")


def _task(fleet: DriverFleet, plan: NodePlan) -> NodeTask:
    name = plan.node.name
    pod = fleet.pods.get(name)
    # With no module loaded, no pod can be using a GPU, and nothing is drained.
    addresses = fleet.snapshot.host_gpu_addresses(name, driver_provider().vendor) if plan.is_loaded else []
    return NodeTask(addresses, subject=pod.uid if pod else "")


async def _replace_pod(
    context: Context, fleet: DriverFleet, name: str, active: ActiveMaintenance
) -> str | None:
    plan = fleet.plans[name]
    node = plan.node
    group = plan.group or node.labels.get(DRIVER_LABEL)
    restart_annotation = driver_provider().restart_annotation
    if node.labels.get(DRIVER_LABEL) != group or restart_annotation in node.annotations:
        metadata = {"labels": {DRIVER_LABEL: group}, "annotations": {restart_annotation: None}}
        context.cache.record_write(
            NODE, await context.client.patch(NODE.path(name=name), {"metadata": metadata})
        )

    pod = fleet.pods.get(name)
    if not pod:
        return "the new driver pod has not been scheduled yet"
    if pod.terminating:
        return _OLD_POD_TERMINATING
    # The DaemonSet of a node that is left alone is not updated, so a further pod would be no different.
    is_stale = not plan.left_alone and (pod.digest != active.revision or pod.group != group)
    if pod.uid == active.subject or is_stale:
        await context.client.delete(POD.path(context.installation.namespace, pod.name), {"uid": pod.uid})
        return _OLD_POD_TERMINATING
    if pod.ready:
        return None
    if pod.restarts > _MAX_RESTARTS:
        raise MaintenanceFailed(unready_message(pod, plan.pool))
    return unready_message(pod, plan.pool)


def _verify_version(version: str, view: PhysicalGpuView, _: ActiveMaintenance) -> str | None:
    """An old module that could not be unloaded goes on answering, so a healthy GPU proves too little."""
    running = (view.gpu.driver_version if view.gpu else None) or ""
    is_version_number = re.fullmatch("[0-9.]+", version)
    if is_version_number and not f"{running}.".startswith(f"{version}."):
        return f"the GPU runs the driver {running}, and not {version}"
    return None
