"""Keeps NVIDIA's driver on the nodes of each GPUDriver, and has the engine replace it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from gpuyard.api.fields import resolve_count
from gpuyard.api.gpudriver.crd import MAX_LISTED_NODES, PodDeletion
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import DRIVER_LABEL, DRIVER_LOADING_LABEL, RETRY_ANNOTATION, MaintenanceStep
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView, complete_gpu_list
from gpuyard.controller.cache.views import DriverPod, NodeView
from gpuyard.controller.framework.apply import apply_and_prune, is_ours
from gpuyard.controller.framework.status import write_status
from gpuyard.controller.gpudriver import daemonsets
from gpuyard.controller.gpudriver.daemonsets import DriverAssignment, DriverPool
from gpuyard.controller.maintenance.rollout import (
    DrainOptions,
    FleetSnapshot,
    MaintenanceFailed,
    NodeTask,
    Rollout,
    RolloutStrategy,
    WaitReasons,
    pci_addresses,
)
from gpuyard.controller.maintenance.unreadable import UnreadableResource, held_rollouts
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.domain.telemetry import Family, Series
from gpuyard.kube.client import Client, label_selector, timestamp
from gpuyard.kube.conditions import is_condition_true, make_condition
from gpuyard.kube.kinds import DAEMON_SET, GPU_DRIVER, NODE, POD
from gpuyard.vendors.nvidia.maintenance import driver
from gpuyard.vendors.nvidia.maintenance.driver_pod import OFED_CONTAINER, awaited_ofed
from gpuyard.vendors.nvidia.profile.readings import VENDOR

_MAX_RESTARTS = 10
_FAILED, _WAITING, _INSTALLING, _ALONE, _DONE = "Failed", "Waiting", "Installing", "LeftAlone", "Done"
_ORDER = (_FAILED, *MaintenanceStep, _INSTALLING, _WAITING, _ALONE, _DONE)
_STATES = {_FAILED: "upgrade-failed", _WAITING: "upgrade-required", _DONE: "upgrade-done"} | {
    step.value: state for step, state in driver.STATES.items()
}
_GAUGES = {
    steps: Family(f"gpu_operator_nodes_upgrades_{name}", "gauge", f"Nodes whose driver upgrade {meaning}.")
    for name, steps, meaning in (
        ("in_progress", tuple(MaintenanceStep), "is under way"),
        ("done", (_DONE,), "is done"),
        ("failed", (_FAILED,), "has failed"),
        ("pending", (_WAITING,), "has not started"),
    )
}


class GpuDriverReconciler:
    def __init__(self, client: Client, observer: ClusterCache) -> None:
        self._client = client
        self._observer = observer
        self._pools: list[DriverPool] = []
        self._placed: dict[str, DriverAssignment] = {}
        self._pods: dict[str, DriverPod] = {}
        self._failures: dict[str, str] = {}
        """By pool, why one of its DaemonSets could not be written."""
        self._steps = Counter[str]()
        self.has_sets = True

    @property
    def unreadable(self) -> list[UnreadableResource]:
        return [
            UnreadableResource(GPU_DRIVER, p.item, p.owner, p.unreadable) for p in self._pools if p.unreadable
        ]

    def series(self) -> Iterator[Series]:
        if self._pools:
            yield from (
                (family, {}, sum(self._steps[step] for step in steps)) for steps, family in _GAUGES.items()
            )

    async def rollouts(self, view: FleetSnapshot) -> list[Rollout]:
        found = map(DriverPool.of, self._observer.drivers.values())
        self._pools = [await pool.with_configs(self._client, view.installation.namespace) for pool in found]
        self._placed = dict(daemonsets.placements(view, self._pools)) if self._pools else {}
        self._pods = daemonsets.pods_by_node(self._observer.driver_pods.values())
        if self._pools or self.has_sets:
            await self._converge(view)
        rollouts = [self._rollout(view, pool) for pool in self._pools if not pool.unreadable]
        return rollouts + held_rollouts(view, self.unreadable)

    async def report(self, view: FleetSnapshot, waiting: WaitReasons) -> None:
        steps: dict[str, list[Json]] = {pool.name: [] for pool in self._pools}
        for name, node in view.nodes.items():
            step = None
            if placement := self._placed.get(name):
                steps[placement.pool.name].append(step := self._step(view, node, placement, waiting))
            await self._label(view, node, placement, step["step"] if step else None)
        self._steps = Counter(own["step"] for some in steps.values() for own in some)
        for pool in self._pools:
            status = _status(pool, steps[pool.name], self._failures.get(pool.name))
            await write_status(self._client, GPU_DRIVER, pool.item, status)

    async def clear(self, namespace: str) -> None:
        """Once no node has a driver of ours."""
        await apply_and_prune(self._client, {DAEMON_SET: await self._sets(namespace)}, [])

    async def _sets(self, namespace: str) -> list[Json]:
        query = {"labelSelector": label_selector(daemonsets.PART)}
        return list(filter(is_ours, await self._client.list_or_none(DAEMON_SET.path(namespace), query) or ()))

    async def _converge(self, view: FleetSnapshot) -> None:
        """A DaemonSet stays, as it is, while any node's label still chooses it."""
        stored, wanted = (
            await self._sets(view.installation.namespace),
            daemonsets.daemon_sets(view, self._placed),
        )
        kept = {
            daemonsets.set_name(group)
            for node in view.nodes.values()
            if (group := node.labels.get(DRIVER_LABEL))
        }
        kept -= {item["metadata"]["name"] for item in wanted}
        outcome = await apply_and_prune(
            self._client, {DAEMON_SET: [i for i in stored if i["metadata"]["name"] not in kept]}, wanted
        )
        self._failures = {
            daemonsets.pool_name(metadata["labels"]): trouble
            for metadata in (item["metadata"] for item in (*stored, *wanted))
            if (trouble := outcome.problem_with(DAEMON_SET, f"{metadata['namespace']}/{metadata['name']}"))
        }
        self.has_sets = bool(stored or wanted)
        await self._remake_failing_pods(view, wanted)

    async def _remake_failing_pods(self, view: FleetSnapshot, daemon_sets: Sequence[Json]) -> None:
        """A new mirror, CA or pull secret restarts no driver, but may be just what a failing pod lacks."""
        templates = {item["metadata"]["name"]: daemonsets.template_digest(item) for item in daemon_sets}
        for name, placement in self._placed.items():
            if placement.left_alone or placement.pool.name in self._failures:
                continue
            pod = self._pods.get(name)
            if (
                not (pod and pod.problem)
                or pod.started
                or pod.terminating
                or daemonsets.is_loaded(view, name)
            ):
                continue
            same_driver = (pod.group, pod.digest) == (placement.group, placement.pool.revision)
            if same_driver and pod.template != templates[daemonsets.set_name(pod.group)]:
                await self._client.delete(POD.path(view.installation.namespace, pod.name), {"uid": pod.uid})

    def _rollout(self, view: FleetSnapshot, pool: DriverPool) -> Rollout:
        policy, tasks = pool.spec.upgrade_policy, {}
        members = {name: placement for name, placement in self._placed.items() if placement.pool is pool}
        nodes, revision = (
            [name for name, placement in members.items() if not placement.left_alone],
            pool.revision,
        )
        for name, placement in members.items():
            current = view.active(name, pool.owner)
            # Once the old pod may have gone, the node has to be seen through.
            touched = current and current.step.reached(MaintenanceStep.ACTING)
            if current and touched and pool.bad_reference:
                revision = current.revision
            if touched or (self._is_outdated(view, name) and not _upgrade_obstacle(view, name, placement)):
                cards = [s for s in view.vendor_gpus(name, VENDOR) if s.gpu and not s.gpu.pci.on_vfio]
                pod = self._pods.get(name)
                tasks[name] = NodeTask(
                    pci_addresses(cards) if daemonsets.is_loaded(view, name) else (), pod.uid if pod else ""
                )
        paused = "it is paused" if policy.paused else self._failures.get(pool.name)
        manner = RolloutStrategy(
            canaries=policy.canaries,
            paused=paused,
            max_parallel=policy.max_parallel_upgrades or None,
            max_unavailable=resolve_count(policy.max_unavailable, len(nodes)),
            job_selector=policy.wait_for_completion.pod_selector,
            job_timeout=policy.wait_for_completion.timeout_seconds,
            gpu_drain=_removal(policy.pod_deletion, "podDeletion"),
            node_drain=_removal(policy.drain, "drain", policy.drain.pod_selector)
            if policy.drain.enable
            else None,
            action_timeout=policy.timeout_seconds,
            keeps_failed=True,
        )
        retry = pool.item["metadata"].get("annotations", {}).get(RETRY_ANNOTATION, "")
        act, flaw = partial(self._replace, view), partial(_wrong_version, pool.spec.version)
        return Rollout(pool.owner, revision, VENDOR, manner, tasks, act, nodes, retry, flaw)

    def _is_outdated(self, view: FleetSnapshot, name: str) -> bool:
        return daemonsets.is_outdated(view, view.nodes[name], self._placed[name], self._pods.get(name))

    async def _replace(self, view: FleetSnapshot, name: str, current: ActiveMaintenance) -> str | None:
        placement, pod, node = self._placed[name], self._pods.get(name), view.nodes[name]
        group = placement.group or node.labels.get(DRIVER_LABEL)
        if node.labels.get(DRIVER_LABEL) != group or driver.REQUESTED_ANNOTATION in node.annotations:
            metadata = {
                "labels": {DRIVER_LABEL: group},
                "annotations": {driver.REQUESTED_ANNOTATION: None},
            }
            await self._client.patch(NODE.path(name=name), {"metadata": metadata})
        if not pod or pod.terminating:
            return "the old driver pod is ending" if pod else "the new driver pod has not been placed yet"
        # The DaemonSet of a node that is left alone is not updated, so a further pod would be no different.
        is_stale = not placement.left_alone and (pod.digest, pod.group) != (current.revision, group)
        if pod.uid == current.subject or is_stale:
            await self._client.delete(POD.path(view.installation.namespace, pod.name), {"uid": pod.uid})
            return "the old driver pod is ending"
        if pod.restarts > _MAX_RESTARTS and not pod.ready:
            raise MaintenanceFailed(_unready(pod, placement.pool))
        return None if pod.ready else _unready(pod, placement.pool)

    def _step(
        self, view: FleetSnapshot, node: NodeView, placement: DriverAssignment, waiting: WaitReasons
    ) -> Json:
        pod, owner = self._pods.get(node.name), placement.pool.owner
        if current := view.active(node.name, owner):
            found = {
                "step": _FAILED if current.failed else current.step.value,
                "since": timestamp(current.since),
                "blocker": current.blocker,
            }
        elif placement.left_alone:
            found = {"step": _ALONE, "blocker": placement.left_alone}
        elif self._is_outdated(view, node.name):
            obstacle = _upgrade_obstacle(view, node.name, placement)
            found = {"step": _WAITING, "blocker": obstacle or waiting.get((owner, node.name), "")}
        elif not (pod and pod.ready):
            found = {
                "step": _INSTALLING,
                "blocker": _unready(pod, placement.pool) if pod else "its pod has not been placed yet",
            }
        else:
            found = {"step": _DONE}
        return {"node": node.name, **{key: value[:1024] for key, value in found.items() if value}}

    async def _label(
        self, view: FleetSnapshot, node: NodeView, placement: DriverAssignment | None, step: str | None
    ) -> None:
        group, pod = node.labels.get(DRIVER_LABEL), self._pods.get(node.name)
        # Neither a driver that starts nor one that ends can unload the module while NVML is open.
        loading = not (pod and pod.started and not pod.terminating)
        if placement and placement.group and not daemonsets.may_have_driver(view, node.name):
            group = placement.group  # Nothing is disturbed.
        elif group and not placement and self._may_lose_driver(view, node):
            cards, loading = view.vendor_gpus(node.name, VENDOR), True
            if not (
                node.ready and any(is_condition_true(slot.item, ConditionType.DRIVER_READY) for slot in cards)
            ):
                group = None
        if not (group or node.labels.keys() & {DRIVER_LABEL, DRIVER_LOADING_LABEL}):
            return
        loading = loading if group else bool(pod)
        state = _STATES.get(step) if step and group else None
        wanted = {
            DRIVER_LABEL: group,
            DRIVER_LOADING_LABEL: VENDOR if loading else None,
            driver.STATE_LABEL: state,
        }
        if changes := {key: value for key, value in wanted.items() if node.labels.get(key) != value}:
            await self._client.patch(NODE.path(name=node.name), {"metadata": {"labels": changes}})

    def _may_lose_driver(self, view: FleetSnapshot, node: NodeView) -> bool:
        """Its pool or its cards have gone. Objects that are missing prove nothing about them."""
        slots = view.gpus_by_node.get(node.name, ())
        pooled = any(pool.name == daemonsets.pool_name(node.labels) for pool in self._pools)
        pooled = pooled and node.labels.get(driver.DEPLOY_LABEL, "true") == "true"
        in_use = any(
            slot.name in view.gpus_in_use for slot in slots if slot.gpu and slot.gpu.vendor == VENDOR
        )
        return not in_use and (not pooled or bool(complete_gpu_list(slots)))


def _removal(rules: PodDeletion, section: str, selector: str = "") -> DrainOptions:
    removal = DrainOptions(rules.timeout_seconds, selector=selector, skip_label=driver.SPARE_LABEL)
    return removal.allowing(rules, f"upgradePolicy.{section}")


def _upgrade_obstacle(view: FleetSnapshot, node: str, placement: DriverAssignment) -> str | None:
    if not placement.pool.spec.upgrade_policy.auto_upgrade:
        return "upgradePolicy.autoUpgrade is off"
    return daemonsets.upgrade_obstacle(view, node)


def _unready(pod: DriverPod, pool: DriverPool) -> str:
    if pod.initializing == OFED_CONTAINER:
        return f"the driver pod {pod.name} waits for {awaited_ofed(pool.spec)}"
    return f"the driver pod {pod.name} is not ready" + (f": {pod.problem}" if pod.problem else "")


def _wrong_version(version: str, slot: PhysicalGpuView, _: ActiveMaintenance) -> str | None:
    """An old module that could not be unloaded goes on answering."""
    running = (slot.gpu and slot.gpu.driver_version) or ""
    if re.fullmatch("[0-9.]+", version) and not f"{running}.".startswith(f"{version}."):
        return f"it runs the driver {running}, and not {version}"
    return None


def _status(pool: DriverPool, steps: Sequence[Json], failure: str | None) -> Json:
    ordered = sorted(steps, key=lambda own: (_ORDER.index(own["step"]), own["node"]))
    counts: Mapping[str, int] = Counter(own["step"] for own in steps)
    desired, done = len(steps) - counts[_ALONE], counts[_DONE]
    if pool.unreadable:
        verdict = "False", "Invalid", pool.unreadable
    elif pool.bad_reference:
        verdict = "False", "BadReference", pool.bad_reference
    elif failure:
        verdict = "False", "ApplyFailed", failure
    elif done == desired:
        alone = f"; left alone: {counts[_ALONE]}" * bool(counts[_ALONE])
        verdict = "True", "Current" if desired else "NoNodes", f"nodes that run it: {done}{alone}"
    else:
        worst = ordered[0]
        reason = "Upgrading" if worst["step"] in tuple(MaintenanceStep) else worst["step"]
        verdict = (
            "False",
            reason,
            f"{done} of {desired} nodes run it; {worst['node']}: {worst.get('blocker', worst['step'])}",
        )
    return {
        "observedGeneration": pool.item["metadata"]["generation"],
        "conditions": [make_condition(pool.item, "Ready", *verdict)],
        "desired": desired,
        "current": done,
        "nodes": ordered[:MAX_LISTED_NODES],
    }
