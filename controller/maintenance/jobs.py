"""Runs a Job once. Its name follows from what it is for, so a restart finds it and starts no second."""

import re
from collections.abc import Collection

from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY, PART_LABEL
from gpuyard.api.names import DOMAIN
from gpuyard.controller.maintenance.rollout import MaintenanceFailed
from gpuyard.domain.digest import digest
from gpuyard.kube.client import Client, label_selector
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.kinds import JOB, POD
from gpuyard.kube.pods import describe_pod_problem

PREFLIGHT_SECONDS = 300

_LABELS = MANAGED_BY | {PART_LABEL: "maintenance"}
_OWNER, _TRIAL = f"{DOMAIN}/owner", f"{DOMAIN}/trial"


def job_name(words: str, *identity: object) -> str:
    return f"{re.sub('[^a-z0-9]+', '-', words)[:50].strip('-')}-{digest(words, *identity)}"


class JobRunner:
    def __init__(self, client: Client, namespace: str) -> None:
        self._client = client
        self._namespace = namespace

    async def run(
        self, name: str, owner: str, node: str, pod: Json, seconds: int, *, trial: bool = False
    ) -> str | None:
        """What it is waited for; None once it has succeeded."""
        if not (job := await self._client.get_or_none(JOB.path(self._namespace, name))):
            labels = _LABELS | {_OWNER: digest(owner), _TRIAL: str(trial).lower()}
            spec = {
                "backoffLimit": 0,
                "activeDeadlineSeconds": seconds,
                "template": {"spec": pod | {"nodeName": node}},
            }
            job = await self._client.create(
                JOB.path(self._namespace), JOB.manifest(name, self._namespace, spec, labels)
            )
        if is_condition_true(job, "Complete"):
            return None
        own = await self._client.list_or_none(
            POD.path(self._namespace), {"labelSelector": f"job-name={name}"}
        )
        why = next(filter(None, map(describe_pod_problem, own or ())), None)
        if not is_condition_true(job, "Failed"):
            return f"the Job {name} {f'waits: {why}' if why else 'runs'}"
        if conditions_by_type(job)["Failed"].get("reason") == "DeadlineExceeded":
            why = f"it did not end within {seconds} s; can its images be pulled?"
        raise MaintenanceFailed(f"the Job {name} failed: {why or 'its pod has gone'}")

    async def running_on(self, node: str) -> str | None:
        own = (job for job in await self._list() if job["spec"]["template"]["spec"]["nodeName"] == node)
        return next((job["metadata"]["name"] for job in own if _must_run_on(job)), None)

    async def prune(self, owners: Collection[str]) -> bool:
        """Those of all other owners, once they have ended. Returns whether any Job is left."""
        wanted, left = set(map(digest, owners)), False
        for job in await self._list():
            if job["metadata"]["labels"].get(_OWNER) in wanted or _must_run_on(job):
                left = True
            else:
                await self._client.delete(
                    JOB.path(self._namespace, job["metadata"]["name"]), {"uid": job["metadata"]["uid"]}
                )
        return left

    async def _list(self) -> list[Json]:
        return (
            await self._client.list_or_none(
                JOB.path(self._namespace), {"labelSelector": label_selector(_LABELS)}
            )
            or []
        )


def _must_run_on(job: Json) -> bool:
    """A flash that is cut short can ruin a card."""
    ended = is_condition_true(job, "Complete") or is_condition_true(job, "Failed")
    return not ended and job["metadata"]["labels"].get(_TRIAL) != "true"
