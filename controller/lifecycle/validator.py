"""Runs a node's validation pod, and keeps the result on the Node."""

import time
from collections.abc import Sequence
from datetime import datetime

from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.lifecycle import record
from gpuyard.api.lifecycle.names import VALIDATE_ANNOTATION, VALIDATION_ANNOTATION, digest
from gpuyard.api.lifecycle.record import Validation
from gpuyard.api.lifecycle.stages import INJECTION, MAX_MESSAGE, Result, Stage, verdict
from gpuyard.controller.lifecycle import trials
from gpuyard.controller.lifecycle.work import View
from gpuyard.controller.plan import PART_LABEL
from gpuyard.controller.summaries import Node
from gpuyard.kube.client import Client, label_selector
from gpuyard.kube.conditions import conditions
from gpuyard.kube.kinds import CLAIM, NODE, POD, Kind, is_deleted
from gpuyard.kube.pods import ending, pod_trouble

_LABELS = MANAGED_BY | {PART_LABEL: "validation"}
# After that, somebody else has got a GPU that was free.
_CONTESTED_SECONDS = 30


class Validator:
    def __init__(self, client: Client, namespace: str) -> None:
        self.running: set[str] = set()
        """The pods that have been needed since `prune`."""
        self._client = client
        self._namespace = namespace
        self._written: dict[str, Validation] = {}
        self._taken: dict[str, set[str]] = {}
        """The slots that each node's last pod had."""

    def last(self, node: Node) -> Validation:
        seen = record.validation(node.notes.get(VALIDATION_ANNOTATION))
        if (written := self._written.get(node.name)) and written != seen and time.time() - written.time < 60:
            return written  # The watch lags.
        self._written.pop(node.name, None)
        return seen

    async def run(self, view: View, node: str, token: str, *, insisting: bool = False) -> str | None:
        """What it waits for; None once `last` has the result. Unless `insisting`, busy GPUs are a skip."""
        if self.last(view.nodes[node]).token == token:
            return None
        name, drivers = f"gpuyard-validate-{digest(node, token)}", list(trials.driver_stages(view, node))
        self.running.add(name)
        if not (pod := await self._client.find(POD.path(self._namespace, name))):
            if self._still_holds(view, node):
                return "the last validation still has its GPUs"
            gpus = trials.free(view, node, drivers)
            self._taken[node] = {slot.name for slot in view.slots.get(node, ()) if slot.gpu in gpus}
            if not gpus:
                return await self._store(view, node, token, trials.completed(drivers, (), "no GPU is free"))
            await self._remove(CLAIM, name)
            if claim := trials.claim(view, node, gpus):
                await self._client.create(
                    CLAIM.path(self._namespace), CLAIM.new(name, self._namespace, claim, _LABELS)
                )
            body = POD.new(name, self._namespace, trials.pod(view, node, name, gpus), _LABELS)
            pod = await self._client.create(POD.path(self._namespace), body)
        status, why = pod.get("status", {}), pod_trouble(pod)
        ended = ending(pod)
        age = time.time() - datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp()
        unplaced = (
            conditions(pod).get("PodScheduled", {}).get("status") == "False" and age > _CONTESTED_SECONDS
        )
        if is_deleted(pod):
            return f"the pod {name} is ending"
        if ended and (found := record.reported(ended.get("message", ""))):
            return await self._store(view, node, token, trials.completed(drivers, found, "no GPU is free"))
        if unplaced or (status.get("phase") == "Failed" and not (ended and ended.get("startedAt"))):
            if not insisting:
                return await self._store(
                    view, node, token, trials.completed(drivers, (), f"its pod got no GPU: {why}")
                )
            await self._remove(POD, name)
        elif ended or age > view.spec.validation.timeout_seconds:
            why = why or f"it is still {status.get('phase')} after {view.spec.validation.timeout_seconds} s"
            asked = [
                own.vendor for own in drivers if f"--expect={own.vendor}=" in str(pod["spec"]["containers"])
            ]
            failed = [
                Stage(vendor, INJECTION, Result.FAILED, f"its pod gave no result: {why}"[:MAX_MESSAGE])
                for vendor in asked
            ]
            return await self._store(
                view, node, token, trials.completed(drivers, failed, "its pod gave no result")
            )
        return f"the pod {name} {f'waits: {why}' if why else 'runs'}"

    async def prune(self) -> bool:
        """Those that are no longer needed. Returns whether there was any."""
        needed, self.running, found = self.running, set(), False
        for kind in (POD, CLAIM):
            listed = await self._client.items(
                kind.path(self._namespace), {"labelSelector": label_selector(_LABELS)}
            )
            for item in listed or ():
                found = True
                if item["metadata"]["name"] not in needed and not is_deleted(item):
                    await self._remove(kind, item["metadata"]["name"])
        return found

    def _still_holds(self, view: View, node: str) -> bool:
        recent = time.time() - self.last(view.nodes[node]).time < _CONTESTED_SECONDS
        return recent and not self._taken.get(node, set()).isdisjoint(view.busy)

    async def _remove(self, kind: Kind, name: str) -> None:
        await self._client.delete(kind.path(self._namespace, name), {})

    async def _store(self, view: View, node: str, token: str, stages: Sequence[Stage]) -> str | None:
        hardware, before = trials.hardware(view, node), self.last(view.nodes[node])
        passed = {Result.PASSED: hardware, Result.SKIPPED: before.passed, Result.FAILED: ""}[verdict(stages)]
        request = view.nodes[node].notes.get(VALIDATE_ANNOTATION, "")
        result = Validation(
            token=token,
            request=request,
            hardware=hardware,
            time=time.time(),
            stages=list(stages),
            passed=passed,
        )
        await self._client.patch(
            NODE.path(name=node), {"metadata": {"annotations": {VALIDATION_ANNOTATION: record.text(result)}}}
        )
        self._written[node] = result
        return None
