"""Computes a GPUDriver's status, and the metrics that count its nodes."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from gpuyard.api.gpudriver.crd import MAX_LISTED_NODES, NodeStep
from gpuyard.api.gpudriver.names import DriverStep
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.api.timestamps import timestamp
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.gpudriver.fleet import DriverFleet, unready_message, upgrade_obstacle
from gpuyard.controller.maintenance.rollout import WaitReasons
from gpuyard.domain.driver_upgrade import DriverPool, NodePlan
from gpuyard.domain.metric_families import gauge
from gpuyard.kube.objects import GenericObject
from gpuyard.vendors.maintenance_lookup import driver_provider

_MAX_BLOCKER = 1024
_WORST_FIRST: tuple[str, ...] = (
    DriverStep.FAILED,
    *MaintenanceStep,
    DriverStep.INSTALLING,
    DriverStep.WAITING,
    DriverStep.LEFT_ALONE,
    DriverStep.DONE,
)
_GAUGES: tuple[tuple[str, str, tuple[str, ...]], ...] = (
    ("in_progress", "is under way", tuple(MaintenanceStep)),
    ("done", "is done", (DriverStep.DONE,)),
    ("failed", "has failed", (DriverStep.FAILED,)),
    ("pending", "has not started", (DriverStep.WAITING,)),
)


def node_step(fleet: DriverFleet, plan: NodePlan, waiting: WaitReasons) -> NodeStep:
    name = plan.node.name

    def at(step: str, blocker: str | None = None, since: str | None = None) -> NodeStep:
        return NodeStep(
            node=name, step=str(step), since=since, blocker=blocker[:_MAX_BLOCKER] if blocker else None
        )

    active = fleet.snapshot.active(name, plan.pool.owner)
    if active:
        return at(
            DriverStep.FAILED if active.failed else active.step, active.blocker, timestamp(active.since)
        )
    if plan.left_alone:
        return at(DriverStep.LEFT_ALONE, plan.left_alone)
    if plan.is_outdated:
        return at(DriverStep.WAITING, upgrade_obstacle(plan) or waiting.get((plan.pool.owner, name)))
    pod = fleet.pods.get(name)
    if not pod:
        return at(DriverStep.INSTALLING, "the driver pod has not been scheduled yet")
    return at(DriverStep.DONE) if pod.ready else at(DriverStep.INSTALLING, unready_message(pod, plan.pool))


def driver_status(
    item: GenericObject, pool: DriverPool, steps: Sequence[NodeStep], apply_failure: str | None
) -> Json:
    ordered = sorted(steps, key=lambda entry: (_WORST_FIRST.index(entry.step), entry.node))
    counts = Counter(entry.step for entry in steps)
    left_alone = counts[DriverStep.LEFT_ALONE]
    desired = len(steps) - left_alone
    done = counts[DriverStep.DONE]
    if pool.unreadable:
        ready = ConditionResult("False", "Invalid", pool.unreadable)
    elif pool.bad_reference:
        ready = ConditionResult("False", "BadReference", pool.bad_reference)
    elif apply_failure:
        ready = ConditionResult("False", "ApplyFailed", apply_failure)
    elif done == desired:
        message = f"nodes that run this driver: {done}"
        if left_alone:
            message += f"; left alone: {left_alone}"
        ready = ConditionResult("True", "Current" if desired else "NoNodes", message)
    else:
        worst = ordered[0]
        reason = "Upgrading" if worst.step in tuple(MaintenanceStep) else worst.step
        message = f"{done} of {desired} nodes run this driver; {worst.node}: {worst.blocker or worst.step}"
        ready = ConditionResult("False", reason, message)
    return {
        "observedGeneration": item["metadata"]["generation"],
        "conditions": [ready.to_condition(item, "Ready")],
        "desired": desired,
        "current": done,
        "nodes": [entry.model_dump(exclude_none=True) for entry in ordered[:MAX_LISTED_NODES]],
    }


def upgrade_metrics(nodes_by_step: Counter[str]) -> Iterator[Metric]:
    """The gauges have the names that the vendor's own operator gives them."""
    for suffix, meaning, steps in _GAUGES:
        yield gauge(
            f"{driver_provider().upgrade_metric_prefix}_{suffix}",
            f"Nodes whose driver upgrade {meaning}.",
            [({}, sum(nodes_by_step[step] for step in steps))],
        )
