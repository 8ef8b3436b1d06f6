"""Has the engine restart container runtimes, to configure them or to restore their settings.

The DaemonSets' pods only check their nodes. A Job makes the change, once its node has a place in the budget.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.views import RuntimePod
from gpuyard.controller.clusterpolicy.components import runtimes
from gpuyard.controller.clusterpolicy.components.runtimes import CONFIGURE, CONFIGURED_LABEL, RESTORE
from gpuyard.controller.framework.apply import is_ours
from gpuyard.controller.maintenance import job_pod
from gpuyard.controller.maintenance.jobs import JobRunner, job_name
from gpuyard.controller.maintenance.rollout import (
    FleetSnapshot,
    NodeAction,
    NodeTask,
    Rollout,
    RolloutStrategy,
    WaitReasons,
)
from gpuyard.controller.workloads.scheduling import is_schedulable_on
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.domain.text import join_truncated
from gpuyard.kube.client import Client, label_selector
from gpuyard.kube.kinds import DAEMON_SET, NODE, POD, RUNTIME_CLASS
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR, namespaced_name
from gpuyard.vendors.nvidia.maintenance.driver import HANDLERS

RETRY_SECONDS = 300
# The kubelet reports a pod as started before it has probed its readiness, which it does every 2 s.
UNREADY_SECONDS = 3

_JOB_SECONDS, _ACTING_SECONDS = 600, 900
_USERS_SECONDS = 10


class RuntimeRollouts:
    def __init__(
        self,
        client: Client,
        observer: ClusterCache,
        jobs: JobRunner,
        changed: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.leaving = False
        """Whether the policy is being deleted."""
        self.holdup = ""
        """Why the next node has not started, for the policy's status."""
        self.polling = False
        self._client = client
        self._observer = observer
        self._jobs = jobs
        self._changed = changed
        self._clock = clock
        self._daemon_sets: list[Json] = []
        self._pods: dict[str, RuntimePod] = {}
        self._unready_since: dict[str, float] = {}
        self._failed_since: dict[tuple[str, str], float] = {}
        self._users: dict[str, tuple[float, list[str]]] = {}

    def has_work(self) -> bool:
        labelled = any(CONFIGURED_LABEL in node.labels for node in self._observer.nodes.values())
        return labelled or bool(self._observer.runtime_pods.size)

    async def rollouts(self, view: FleetSnapshot) -> list[Rollout]:
        found = sorted(self._observer.runtime_pods.values(), key=lambda pod: not pod.terminating)
        self._pods = {pod.node: pod for pod in found if pod.node in view.nodes}
        self._daemon_sets = await self._list_daemon_sets(view) if self.has_work() else []
        for name in self._pods:
            if CONFIGURED_LABEL not in view.nodes[name].labels:
                await self._label(name, "true")
        to_configure, to_restore = self._to_configure(view), await self._to_restore(view)
        rollouts = (
            self._rollout(view, CONFIGURE, to_configure, partial(self._configure, view)),
            self._rollout(view, RESTORE, to_restore, partial(self._restore, view)),
        )
        return [rollout for rollout in rollouts if rollout]

    async def report(self, view: FleetSnapshot, waiting: WaitReasons) -> None:
        reasons = {node: why for (owner, node), why in waiting.items() if owner in (CONFIGURE, RESTORE)}
        for node, (_, users) in self._users.items():
            if users:
                reasons[node] = f"these pods use its NVIDIA handlers: {join_truncated(users, 3)}"
        holdup = next((f"{node} waits, as {why}" for node, why in sorted(reasons.items())), "")
        if holdup != self.holdup:
            self.holdup = holdup
            self._changed()

    def job_owners(self, view: FleetSnapshot) -> list[str]:
        """Each run owns its Job, so that a fleet's finished Jobs and their retries do not pile up."""
        currents = [(name, record.current) for name, record in view.states.items() if record.current]
        return [_job_name(name, now) for name, now in currents if now.owner in (CONFIGURE, RESTORE)]

    def _rollout(
        self, view: FleetSnapshot, owner: str, due: Collection[str], act: NodeAction
    ) -> Rollout | None:
        """After a failure only the failed nodes are tried, which restarts no runtime on the same file."""
        revision, now = runtimes.revision(owner, self._daemon_sets), self._clock()
        outcomes = {name: record.outcome(owner, revision) for name, record in view.states.items()}
        active = {name for name in view.states if view.active(name, owner)}
        failed = {name for name, outcome in outcomes.items() if outcome and outcome.failure}
        since = {name: self._failed_since.get((owner, name), now) for name in failed - active}
        self._failed_since = {key: time_ for key, time_ in self._failed_since.items() if key[0] != owner}
        self._failed_since |= {(owner, name): time_ for name, time_ in since.items()}
        if failed:
            due = [n for n in since if now - since[n] >= RETRY_SECONDS or self._is_settled(view, owner, n)]
        if not (due or active or failed):
            return None
        # A node that was taken out of the rollout has proved nothing about the settings.
        tried = (name for name, outcome in outcomes.items() if outcome)
        has_worked = any(owner == RESTORE or self._concerns(view, owner, name) for name in tried)
        manner = RolloutStrategy(
            steps=(MaintenanceStep.ACTING,),
            cordons=False,
            # Settings that break every node must break only one, whatever the budget allows.
            max_parallel=None if has_worked and not failed else 1,
            action_timeout=_ACTING_SECONDS,
            stops_at_failure=not failed,
        )
        tasks = {n: NodeTask((), needs_ready_node=self._concerns(view, owner, n)) for n in (*due, *active)}
        return Rollout(owner, revision, "", manner, tasks, act)

    def _concerns(self, view: FleetSnapshot, owner: str, name: str) -> bool:
        return self._is_given_up(view, name) if owner == RESTORE else bool(self._daemon_set(view, name))

    def _is_settled(self, view: FleetSnapshot, owner: str, name: str) -> bool:
        """Returns whether a failed node has been mended by hand, or is no longer concerned."""
        if owner == RESTORE:
            return not self._is_given_up(view, name)
        pod = self._current_pod(view, name)
        return bool(pod and pod.ready) or not self._daemon_set(view, name)

    def _to_configure(self, view: FleetSnapshot) -> list[str]:
        now = self._clock()
        unready = [
            pod
            for name, pod in self._pods.items()
            if pod.checked and not pod.ready and self._current_pod(view, name)
        ]
        self._unready_since = {pod.uid: self._unready_since.get(pod.uid, now) for pod in unready}
        due = [pod.node for pod in unready if now - self._unready_since[pod.uid] >= UNREADY_SECONDS]
        self.polling = len(due) < len(unready)
        return due

    async def _to_restore(self, view: FleetSnapshot) -> list[str]:
        """A node's pods are listed only when it could be next."""
        most, now = view.spec.disruption.max_unavailable_nodes(len(view.gpus_by_node)) + 1, self._clock()
        due, known, self._users = list[str](), self._users, {}
        for name, node in sorted(view.nodes.items()):
            if len(due) < most and node.ready and self._is_given_up(view, name) and name not in self._pods:
                if name not in known or now - known[name][0] >= _USERS_SECONDS:
                    known[name] = now, await self._handler_users(name)
                self._users[name] = known[name]
                if not known[name][1] and not view.state(name).current:
                    due.append(name)
        return due

    async def _handler_users(self, node: str) -> list[str]:
        """Their containers could not start again without the handler. Another's class has its own."""
        query = {"fieldSelector": f"spec.nodeName={node},{UNFINISHED_PODS_SELECTOR}"}
        listed = await self._client.list_or_none(POD.path(), query) or ()
        if not (users := [pod for pod in listed if pod["spec"].get("runtimeClassName") in HANDLERS]):
            return []
        classes = await self._client.list_or_none(RUNTIME_CLASS.path()) or ()
        foreign = {item["metadata"]["name"] for item in classes if not is_ours(item)}
        return [namespaced_name(pod) for pod in users if pod["spec"]["runtimeClassName"] not in foreign]

    def _is_given_up(self, view: FleetSnapshot, name: str) -> bool:
        """Only the policy's selector counts, since a driver upgrade may take the other labels for a while."""
        if not (node := view.nodes.get(name)) or CONFIGURED_LABEL not in node.labels:
            return False
        selectors = [_pod_spec(item).get("nodeSelector", {}) for item in self._daemon_sets]
        if view.spec.runtime.configure and not self.leaving:
            selectors.append(view.spec.runtime.node_selector)
        return not any(selector.items() <= node.labels.items() for selector in selectors)

    def _daemon_set(self, view: FleetSnapshot, name: str) -> Json | None:
        node = view.nodes.get(name)
        return next(
            (item for item in self._daemon_sets if node and is_schedulable_on(_pod_spec(item), node)), None
        )

    def _current_pod(self, view: FleetSnapshot, name: str) -> RuntimePod | None:
        """A pod of an earlier template says nothing about the settings that are wanted now."""
        pod, daemon_set = self._pods.get(name), self._daemon_set(view, name)
        if not (pod and daemon_set) or pod.terminating or runtimes.CHECK_ONLY not in pod.arguments:
            return None
        return pod if list(pod.arguments) == runtimes.arguments_of(daemon_set) else None

    async def _configure(self, view: FleetSnapshot, name: str, current: ActiveMaintenance) -> str | None:
        if not self._daemon_set(view, name):
            return await self._running_job(view, name)
        if not ((pod := self._current_pod(view, name)) and pod.checked):
            return f"its pod of {runtimes.NAME} has not started"
        if blocker := await self._run(view, name, current, pod.arguments):
            return blocker
        return None if pod.ready else f"the pod {pod.name} is not ready; its log says why"

    async def _restore(self, view: FleetSnapshot, name: str, current: ActiveMaintenance) -> str | None:
        if not self._is_given_up(view, name):
            return await self._running_job(view, name)
        if blocker := await self._run(view, name, current, runtimes.restoring_arguments(view.spec)):
            return blocker
        await self._label(name, None)
        return "the label's removal has not been seen yet"

    async def _running_job(self, view: FleetSnapshot, name: str) -> str | None:
        if (node := view.nodes.get(name)) and not node.ready:  # Its Job would never be seen to end.
            return None
        return f"waiting for the Job {job} to end" if (job := await self._jobs.running_on(name)) else None

    async def _run(
        self, view: FleetSnapshot, name: str, current: ActiveMaintenance, arguments: Sequence[str]
    ) -> str | None:
        once = [*(word for word in arguments if word != runtimes.CHECK_ONLY), "--once"]
        pod, job = (
            job_pod.base(view) | runtimes.pod(view.spec, view.installation, once),
            _job_name(name, current),
        )
        return await self._jobs.run(job, job, name, pod, _JOB_SECONDS)

    async def _list_daemon_sets(self, view: FleetSnapshot) -> list[Json]:
        path, query = DAEMON_SET.path(view.installation.namespace), label_selector(runtimes.PART)
        return list(filter(is_ours, await self._client.list_or_none(path, {"labelSelector": query}) or ()))

    async def _label(self, name: str, value: str | None) -> None:
        await self._client.patch(NODE.path(name=name), {"metadata": {"labels": {CONFIGURED_LABEL: value}}})


def _pod_spec(daemon_set: Mapping[str, Json]) -> Json:
    spec: Json = daemon_set["spec"]["template"]["spec"]
    return spec


def _job_name(node: str, current: ActiveMaintenance) -> str:
    return job_name(f"runtime-{node}", current.started)
