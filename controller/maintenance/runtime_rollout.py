"""Restarts container runtimes in a maintenance, to configure them or to restore their settings.

The DaemonSets' pods only check their nodes. A Job makes the change, once the budget has room for its node.
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from gpuyard.api.labels import PART_LABEL
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.api.timestamps import parse_timestamp
from gpuyard.controller.cache.views import RUNTIME_POD_NAME, RuntimePod
from gpuyard.controller.framework.apply import is_ours, managed_objects
from gpuyard.controller.framework.context import Context
from gpuyard.controller.maintenance.jobs import JobRunner, job_name
from gpuyard.controller.maintenance.node_labels import set_node_labels
from gpuyard.controller.maintenance.rollout import NodeAction, NodeTask, Rollout, RolloutStrategy, WaitReasons
from gpuyard.controller.maintenance.runtime_pods import (
    CHECK_ONLY,
    CONFIGURE,
    CONFIGURED_LABEL,
    RESTORE,
    RUNTIME_PART,
    arguments_of,
    restoring_arguments,
    rollout_revision,
    runtime_pod_spec,
)
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.maintenance.source import Priority, RolloutSource
from gpuyard.controller.workloads.scheduling import is_schedulable_on
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.domain.text import join_truncated
from gpuyard.kube.kinds import DAEMON_SET, POD, RUNTIME_CLASS
from gpuyard.kube.objects import DaemonSet, Pod, RuntimeClass
from gpuyard.kube.pods import namespaced_name, unfinished_pods_selector
from gpuyard.kube.runtime_handlers import STANDARD_HANDLERS
from gpuyard.vendors.maintenance_lookup import toolkit_provider

RETRY_SECONDS = 300

# The kubelet reports a pod as started before it has probed its readiness, which it does every 2 s.
_UNREADY_SECONDS = 3
_JOB_TIMEOUT = 600
_ACTION_TIMEOUT = 900
_HANDLER_USERS_MAX_AGE = 10
_MAX_NAMED = 3


class _RuntimeFleet(NamedTuple):
    """A snapshot, with the DaemonSets that check the runtimes and each node's pod of them."""

    snapshot: FleetSnapshot
    daemon_sets: Sequence[DaemonSet]
    pods: dict[str, RuntimePod]

    def daemon_set(self, name: str) -> DaemonSet | None:
        node = self.snapshot.nodes.get(name)
        if not node:
            return None
        return next(
            (item for item in self.daemon_sets if is_schedulable_on(item["spec"]["template"]["spec"], node)),
            None,
        )

    def current_pod(self, name: str) -> RuntimePod | None:
        """A pod of an earlier template says nothing about the settings that are wanted now."""
        pod = self.pods.get(name)
        if not pod or pod.terminating or CHECK_ONLY not in pod.arguments:
            return None
        daemon_set = self.daemon_set(name)
        return pod if daemon_set and list(pod.arguments) == arguments_of(daemon_set) else None

    def needs_restoring(self, name: str) -> bool:
        """Only the policy's selector counts, since a driver upgrade may take the other labels for a while."""
        node = self.snapshot.nodes.get(name)
        if not node or CONFIGURED_LABEL not in node.labels:
            return False
        selectors = [item["spec"]["template"]["spec"].get("nodeSelector", {}) for item in self.daemon_sets]
        settings = self.snapshot.spec.runtime
        if settings.configure and not self.snapshot.policy_terminating:
            selectors.append(settings.node_selector)
        return not any(selector.items() <= node.labels.items() for selector in selectors)

    def is_in_rollout(self, owner: str, name: str) -> bool:
        return self.needs_restoring(name) if owner == RESTORE else bool(self.daemon_set(name))

    def is_mended(self, owner: str, name: str) -> bool:
        """Return whether a failed node has been mended by hand, or has left the rollout."""
        pod = self.current_pod(name) if owner == CONFIGURE else None
        return bool(pod and pod.ready) or not self.is_in_rollout(owner, name)


class _HandlerUsers(NamedTuple):
    listed_at: float
    pods: list[str]


class RuntimeRollouts(RolloutSource):
    priority = Priority.RUNTIME
    runs_without_policy = True

    def __init__(self, context: Context, clock: Callable[[], float] = time.monotonic) -> None:
        self.delay = ""
        """Why the next node has not started, for the policy's status."""
        self.is_observing = False
        """Whether a pod has not been unready for long enough to show that its node needs a change."""
        self._context = context
        self._cache = context.cache
        self._daemon_sets = context.cache.objects(DAEMON_SET)
        self._runtime_classes = context.cache.objects(RUNTIME_CLASS)
        self._jobs = JobRunner(context.client, context.installation.namespace)
        self._clock = clock
        self._delay_handlers: list[Callable[[], None]] = []
        self._unready_since: dict[str, float] = {}
        """By the pod's UID."""
        self._failed_since: dict[str, dict[str, float]] = {CONFIGURE: {}, RESTORE: {}}
        """By owner and node."""
        self._handler_users: dict[str, _HandlerUsers] = {}

    def on_delay_change(self, handler: Callable[[], None]) -> None:
        self._delay_handlers.append(handler)

    def has_work(self) -> bool:
        if self._cache.runtime_pods.size:
            return True
        return any(CONFIGURED_LABEL in node.labels for node in self._cache.nodes.values())

    def is_up_to_date(self) -> bool:
        return (self._daemon_sets.has_synced and self._runtime_classes.has_synced) or not self.has_work()

    async def rollouts(self, snapshot: FleetSnapshot) -> list[Rollout]:
        # A terminating pod counts only until its successor is there.
        terminating_first = sorted(self._cache.runtime_pods.values(), key=lambda pod: not pod.terminating)
        pods = {pod.node: pod for pod in terminating_first if pod.node in snapshot.nodes}
        daemon_sets = [
            item
            for item in managed_objects(self._cache, DAEMON_SET)
            if item["metadata"]["labels"].get(PART_LABEL) == RUNTIME_PART
        ]
        fleet = _RuntimeFleet(snapshot, daemon_sets, pods)
        for name in pods:
            await set_node_labels(self._context, snapshot.nodes[name], {CONFIGURED_LABEL: "true"})
        rollouts = (
            self._rollout(fleet, CONFIGURE, self._nodes_to_configure(fleet), partial(self._configure, fleet)),
            self._rollout(fleet, RESTORE, await self._nodes_to_restore(fleet), partial(self._restore, fleet)),
        )
        return [rollout for rollout in rollouts if rollout]

    def update_delay(self, waiting: WaitReasons) -> None:
        """Set `delay` from the reasons for which maintenance did not start on a node."""
        reasons = {node: reason for (owner, node), reason in waiting.items() if owner in (CONFIGURE, RESTORE)}
        if self.has_work():
            for node, users in self._handler_users.items():
                if users.pods:
                    reasons[node] = (
                        f"these pods use the toolkit's handlers: {join_truncated(users.pods, _MAX_NAMED)}"
                    )
        delay = f"{min(reasons)} waits, as {reasons[min(reasons)]}" if reasons else ""
        if delay != self.delay:
            self.delay = delay
            for handler in self._delay_handlers:
                handler()

    def job_owners(self, snapshot: FleetSnapshot) -> Iterable[str]:
        """Each run owns its Job, so that a fleet's finished Jobs and their retries do not pile up."""
        for name, state in snapshot.states.items():
            if state.current and state.current.owner in (CONFIGURE, RESTORE):
                yield _job_name(name, state.current)

    def _rollout(
        self, fleet: _RuntimeFleet, owner: str, due: Collection[str], action: NodeAction
    ) -> Rollout | None:
        states = fleet.snapshot.states
        revision = rollout_revision(owner, fleet.daemon_sets)
        outcomes = {name: state.outcome(owner, revision) for name, state in states.items()}
        active = {name for name in states if fleet.snapshot.active(name, owner)}
        failed = {name for name, outcome in outcomes.items() if outcome and outcome.failure}
        to_retry = self._nodes_to_retry(fleet, owner, failed - active)
        if failed:
            # Only the failed nodes are tried, which restarts no runtime as long as its file stays the same.
            due = to_retry
        if not (due or active or failed):
            return None
        # A node that was taken out of the rollout has proved nothing about the settings.
        has_worked = any(
            outcome and (owner == RESTORE or fleet.is_in_rollout(owner, name))
            for name, outcome in outcomes.items()
        )
        strategy = RolloutStrategy(
            steps=(MaintenanceStep.ACTING,),
            cordons=False,
            # Settings that break every node must break only one, whatever the budget allows.
            max_parallel=None if has_worked and not failed else 1,
            action_timeout=_ACTION_TIMEOUT,
            stops_at_failure=not failed,
        )
        tasks = {
            name: NodeTask((), needs_ready_node=fleet.is_in_rollout(owner, name)) for name in (*due, *active)
        }
        return Rollout(owner, revision, "", strategy, tasks, action)

    def _nodes_to_retry(self, fleet: _RuntimeFleet, owner: str, failed: Collection[str]) -> list[str]:
        now = self._clock()
        since = {name: self._failed_since[owner].get(name, now) for name in failed}
        self._failed_since[owner] = since
        return [name for name in failed if now - since[name] >= RETRY_SECONDS or fleet.is_mended(owner, name)]

    def _nodes_to_configure(self, fleet: _RuntimeFleet) -> list[str]:
        now = self._clock()
        unready = [
            pod
            for name, pod in fleet.pods.items()
            if pod.checked and not pod.ready and fleet.current_pod(name)
        ]
        self._unready_since = {pod.uid: self._unready_since.get(pod.uid, now) for pod in unready}
        due = [pod.node for pod in unready if now - self._unready_since[pod.uid] >= _UNREADY_SECONDS]
        self.is_observing = len(due) < len(unready)
        return due

    async def _nodes_to_restore(self, fleet: _RuntimeFleet) -> list[str]:
        """Return only as many nodes as could be next, because each costs a list of its pods."""
        snapshot = fleet.snapshot
        now = self._clock()
        earlier = self._handler_users
        self._handler_users = {}
        due: list[str] = []
        for name in sorted(filter(fleet.needs_restoring, snapshot.nodes)):
            if len(due) > snapshot.max_disrupted_nodes:
                break
            if not snapshot.nodes[name].ready or name in fleet.pods:
                continue
            users = earlier.get(name)
            if not users or now - users.listed_at >= _HANDLER_USERS_MAX_AGE:
                users = _HandlerUsers(now, await self._list_handler_users(name))
            self._handler_users[name] = users
            if not users.pods and not snapshot.state(name).current:
                due.append(name)
        return due

    async def _list_handler_users(self, node: str) -> list[str]:
        """Return the pods whose containers could not start again once the toolkit's handlers have gone."""
        classes = {item["metadata"]["name"]: item for item in self._runtime_classes.values()}
        query = {"fieldSelector": unfinished_pods_selector(node)}
        pods = await self._context.client.list_or_none(POD.path(), query) or ()
        return [namespaced_name(pod) for pod in pods if uses_our_toolkit(pod, classes)]

    async def _configure(self, fleet: _RuntimeFleet, name: str, active: ActiveMaintenance) -> str | None:
        if not fleet.daemon_set(name):
            return await self._unfinished_job(fleet, name)
        pod = fleet.current_pod(name)
        if not pod or not pod.checked:
            return f"the node's pod of {RUNTIME_POD_NAME} has not started"
        blocker = await self._run_job(fleet.snapshot, name, active, pod.arguments)
        if blocker or pod.ready:
            return blocker
        return f"the pod {pod.name} is not ready; its log says why"

    async def _restore(self, fleet: _RuntimeFleet, name: str, active: ActiveMaintenance) -> str | None:
        if not fleet.needs_restoring(name):
            return await self._unfinished_job(fleet, name)
        blocker = await self._run_job(fleet.snapshot, name, active, restoring_arguments(fleet.snapshot.spec))
        if blocker:
            return blocker
        await set_node_labels(self._context, fleet.snapshot.nodes[name], {CONFIGURED_LABEL: None})
        return f"the label {CONFIGURED_LABEL} is being removed"

    async def _unfinished_job(self, fleet: _RuntimeFleet, name: str) -> str | None:
        node = fleet.snapshot.nodes.get(name)
        if node and not node.ready:  # Its Job would never be seen to end.
            return None
        return await self._jobs.unfinished_on(name)

    async def _run_job(
        self, snapshot: FleetSnapshot, node: str, active: ActiveMaintenance, arguments: Sequence[str]
    ) -> str | None:
        once = [*(argument for argument in arguments if argument != CHECK_ONLY), "--once"]
        pod = snapshot.job_pods.pod_spec(runtime_pod_spec(snapshot.spec, snapshot.installation, once))
        name = _job_name(node, active)
        return await self._jobs.run(name, name, node, pod, _JOB_TIMEOUT)


def _job_name(node: str, active: ActiveMaintenance) -> str:
    return job_name(f"runtime-{node}", active.started)


def uses_our_toolkit(pod: Pod, classes: Mapping[str, RuntimeClass]) -> bool:
    """A pod keeps the handler that its class had when the pod started."""
    name = pod["spec"].get("runtimeClassName", "")
    if name not in toolkit_provider().handlers:
        return False
    stored = classes.get(name)
    if not stored:
        return True
    # Whoever else made a RuntimeClass of such a name has configured its handler too.
    if not is_ours(stored):
        return False
    pod_created, class_created = (
        parse_timestamp(item["metadata"]["creationTimestamp"]) for item in (pod, stored)
    )
    return stored["handler"] not in STANDARD_HANDLERS or pod_created <= class_created
