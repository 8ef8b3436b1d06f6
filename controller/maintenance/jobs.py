"""Runs each maintenance Job once. A Job's name follows from its purpose, so a restart finds it again."""

import re
from collections.abc import Callable, Iterable

from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY, PART_LABEL
from gpuyard.api.names import DOMAIN
from gpuyard.controller.maintenance.rollout import MaintenanceFailed
from gpuyard.domain.digest import digest
from gpuyard.kube.client import Client, label_selector
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.kinds import JOB, POD
from gpuyard.kube.objects import Job
from gpuyard.kube.pods import describe_pod_problem

PREFLIGHT_SECONDS = 300

_LABELS = MANAGED_BY | {PART_LABEL: "maintenance"}
_OWNER_LABEL = f"{DOMAIN}/owner"
_PREFLIGHT_LABEL = f"{DOMAIN}/trial"


def job_name(readable: str, *identity: object) -> str:
    """Return a name that starts with `readable`, and differs for each `identity`."""
    return f"{re.sub('[^a-z0-9]+', '-', readable)[:50].strip('-')}-{digest(readable, *identity)}"


class JobRunner:
    def __init__(self, client: Client, namespace: str) -> None:
        self._client = client
        self._namespace = namespace

    async def run(
        self, name: str, owner: str, node: str, pod: Json, deadline_seconds: int, *, preflight: bool = False
    ) -> str | None:
        """Create the Job if it is missing. Return what it is waiting for, or None once it has succeeded.

        Raises MaintenanceFailed if it has failed. A `preflight` Job changes nothing, and may be cut short.
        """
        job = await self._client.get_or_none(JOB.path(self._namespace, name))
        if not job:
            labels = _LABELS | {_OWNER_LABEL: digest(owner), _PREFLIGHT_LABEL: str(preflight).lower()}
            spec = {
                "backoffLimit": 0,
                "activeDeadlineSeconds": deadline_seconds,
                "template": {"spec": pod | {"nodeName": node}},
            }
            manifest = JOB.manifest(name, self._namespace, spec, labels)
            job = await self._client.create(JOB.path(self._namespace), manifest)
        if is_condition_true(job, "Complete"):
            return None
        pods = await self._client.list_or_none(
            POD.path(self._namespace), {"labelSelector": f"job-name={name}"}
        )
        problem = next(filter(None, map(describe_pod_problem, pods or ())), None)
        if not is_condition_true(job, "Failed"):
            return f"the Job {name} waits: {problem}" if problem else f"the Job {name} runs"
        if conditions_by_type(job)["Failed"].get("reason") == "DeadlineExceeded":
            problem = f"it did not end within {deadline_seconds} s; can its images be pulled?"
        raise MaintenanceFailed(f"the Job {name} failed: {problem or 'its pod has gone'}")

    async def unfinished_on(self, node: str) -> str | None:
        """Return a blocker that names a Job on the node which must not be cut short."""
        for job in await self._list():
            if job["spec"]["template"]["spec"]["nodeName"] == node and _must_finish(job):
                return f"waiting for the Job {job['metadata']['name']} to end"
        return None

    async def prune(self, current_owners: Callable[[], Iterable[str]]) -> bool:
        """Delete the Jobs whose owners have gone, and return whether any Job is left.

        The owners are asked for after the listing, so that a Job which is created meanwhile has its owner.
        """
        jobs = await self._list()
        kept_owners = {digest(owner) for owner in current_owners()}
        is_any_left = False
        for job in jobs:
            metadata = job["metadata"]
            if metadata["labels"].get(_OWNER_LABEL) in kept_owners or _must_finish(job):
                is_any_left = True
            else:
                await self._client.delete(
                    JOB.path(self._namespace, metadata["name"]), {"uid": metadata["uid"]}
                )
        return is_any_left

    async def _list(self) -> list[Job]:
        query = {"labelSelector": label_selector(_LABELS)}
        return await self._client.list_or_none(JOB.path(self._namespace), query) or []


def _must_finish(job: Job) -> bool:
    """A flash that is cut short can ruin a card."""
    has_ended = is_condition_true(job, "Complete") or is_condition_true(job, "Failed")
    return not has_ended and job["metadata"]["labels"].get(_PREFLIGHT_LABEL) != "true"
