"""Runs the Jobs that reset a GPU and that reboot a node."""

import time
from collections.abc import Callable

from gpuyard.api.health import RESET_FAULTS_ANNOTATION, Action, FaultKind
from gpuyard.api.json_types import Json
from gpuyard.controller.maintenance.job_pod import JobPodBuilder
from gpuyard.controller.maintenance.jobs import JobRunner, job_name
from gpuyard.controller.maintenance.rollout import MaintenanceFailed
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.domain.reported_faults import ReportedFault
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import PHYSICAL_GPU
from gpuyard.vendors.maintenance_lookup import reset_providers

_RESET_SECONDS = 600
_REBOOT_JOB_SECONDS = 300
_SHUTDOWN_SECONDS = 900
# `gpuyard reboot` ends so if it could not ask. A pod that the shutdown kills ends with a signal.
_REFUSED = "reboot exited with 1:"


class JobActions:
    def __init__(self, client: Client, jobs: JobRunner, clock: Callable[[], float] = time.time) -> None:
        self._client = client
        self._jobs = jobs
        self._clock = clock

    async def reset(self, snapshot: FleetSnapshot, node: str, active: ActiveMaintenance) -> str | None:
        pods = snapshot.job_pods
        fields = reset_providers()[active.vendor].group_reset_pod(
            pods, snapshot.spec, active.heals[0], active.slots
        )
        name = job_name(f"reset-{node}", active.owner, active.revision)
        blocker = await self._jobs.run(name, active.owner, node, pods.pod_spec(fields), _RESET_SECONDS)
        if blocker:
            return blocker
        # A reset leaves no trace that the agent could see, so it is told which faults are from before.
        for view in snapshot.gpus_at(node, active.slots):
            if ids := [fault.id for fault in view.reported_faults if _is_ended_by_reset(fault)]:
                patch = {"metadata": {"annotations": {RESET_FAULTS_ANNOTATION: ",".join(ids)}}}
                await self._client.patch(PHYSICAL_GPU.path(name=view.name), patch)
        return None

    async def reboot(self, snapshot: FleetSnapshot, node: str, active: ActiveMaintenance) -> str | None:
        """Only the Node's boot ID shows success, because the reboot may kill the Job's pod."""
        view = snapshot.nodes[node]
        if view.boot_id != active.subject:
            return None if view.ready else "the node has booted, and is not ready yet"
        if not view.ready:
            return "the node is down"
        name = job_name(f"reboot-{node}", active.owner, active.revision)
        pod = reboot_pod(snapshot.job_pods, active.subject)
        try:
            blocker = await self._jobs.run(name, active.owner, node, pod, _REBOOT_JOB_SECONDS)
        except MaintenanceFailed as failure:
            if _REFUSED in str(failure):
                raise
            blocker = str(failure)
        if self._clock() - active.since > _SHUTDOWN_SECONDS:
            raise MaintenanceFailed(
                f"the node is still up after {_SHUTDOWN_SECONDS} s: {blocker or 'it was asked to reboot'}"
            )
        return blocker or "the node has been asked to reboot"


def _is_ended_by_reset(fault: ReportedFault) -> bool:
    """A reset that cures a wedged GPU binds its driver anew, which the agent does see."""
    return fault.action is Action.RESET and fault.kind != FaultKind.WEDGED


def reboot_pod(pods: JobPodBuilder, boot_id: str) -> Json:
    container = pods.gpuyard_container(
        "reboot", ["reboot", "--host-root=/host", f"--boot-id={boot_id}"], privileged=True
    )
    container["volumeMounts"] = [{"name": "host", "mountPath": "/host"}]
    # systemctl ignores a command if its root is not that of process 1, so it has to see the host's.
    return pods.pod_spec(
        {"hostPID": True, "containers": [container], "volumes": [pods.host_volume("host", "")]}
    )
