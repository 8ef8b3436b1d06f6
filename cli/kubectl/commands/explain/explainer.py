"""`kubectl gpu explain`. It names nothing of any other namespace."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from http import HTTPStatus

from gpuyard.allocator import requests, snapshot
from gpuyard.allocator.cel import CelError, Unsupported
from gpuyard.allocator.diagnosis import Cause, Finding, diagnose
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.cli.kubectl.shared.output import CommandResult, RedText, Table
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import EVENT, JOB, POD, RESOURCE_CLAIM, RESOURCE_CLAIM_TEMPLATE, Kind, is_terminating
from gpuyard.kube.pods import describe_pod_problem, extended_resources

_WORKLOADS = [
    Kind(f"kueue.x-k8s.io/{version}", "Workload", "workloads") for version in ("v1beta2", "v1beta1")
]
_KUEUE = "kueue.x-k8s.io/"
_NOT_OURS = re.compile(
    "Insufficient (cpu|memory|ephemeral)|Too many pods|[Vv]olume|free ports|pod (anti-)?affinity|spread"
)


class Explainer:
    """It reads the fleet once, and only if it has to."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._stock: snapshot.Snapshot | None = None

    async def explain(self, pod: Json) -> Finding:
        if pod["spec"].get("nodeName"):
            return await self._placed(pod)
        gates = [own["name"] for own in pod["spec"].get("schedulingGates", ())]
        if any(gate.startswith(_KUEUE) for gate in gates):
            return await self.queued(pod)
        if gates:
            return Finding(
                Cause.OTHER, f"It has the scheduling gate {gates[0]}.", "Whatever set that removes it."
            )
        found, said = (
            await self.explain_allocation(pod),
            conditions_by_type(pod).get("PodScheduled", {}).get("message", ""),
        )
        if found.cause is not Cause.NONE:
            return found
        if _NOT_OURS.search(said):
            return replace(found, cause=Cause.OTHER, message=f"{found.message} Something else is short.")
        why = "why the scheduler disagrees" if said else "why the scheduler has not looked at it"
        return replace(found, cause=Cause.UNKNOWN, message=f"{found.message} It cannot be told {why}.")

    async def explain_allocation(self, pod: Json) -> Finding:
        claims, bound = dict[str, Json](), []
        made = {
            own["name"]: own.get("resourceClaimName")
            for own in pod.get("status", {}).get("resourceClaimStatuses", ())
        }
        for own in pod["spec"].get("resourceClaims", ()):
            name = own.get("resourceClaimName") or made.get(own["name"])
            kind, name = (
                (RESOURCE_CLAIM, name)
                if name
                else (RESOURCE_CLAIM_TEMPLATE, own["resourceClaimTemplateName"])
            )
            item = await self._client.get_or_none(kind.path(pod["metadata"]["namespace"], name))
            if not item or is_terminating(item):
                return Finding(Cause.MISSING_CLAIM, f"There is no {kind.name} {name}.", "Create it.", False)
            if allocated := item.get("status", {}).get("allocation"):
                bound += (
                    [allocated["nodeSelector"]["nodeSelectorTerms"]] if "nodeSelector" in allocated else []
                )
            else:
                claims[name if kind is RESOURCE_CLAIM else own["name"]] = item["spec"].get(
                    "spec", item["spec"]
                )
        try:
            self._stock = own = self._stock or await snapshot.read(self._client)
            found = diagnose(
                own, requests.of(own, claims, extended_resources(pod["spec"])), pod["spec"], bound
            )
        except requests.MissingClass as error:
            return Finding(
                Cause.MISSING_CLASS, _sentence(error), "`kubectl gpu free` lists what there is.", False
            )
        except CelError as error:
            return Finding(
                Cause.CEL_ERROR, _sentence(error), "Guard what only some devices have with has().", False
            )
        except Unsupported as error:
            return Finding(Cause.UNKNOWN, f"It cannot be told, as {error}.")
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            return Finding(
                Cause.UNKNOWN,
                "It cannot be told, as you may not list the GPUs.",
                "Ask for the ClusterRole gpuyard-tenant.",
            )
        guess = [] if own.exact or not found.counts else [snapshot.GUESS]
        return replace(found, message=" ".join((found.message, *guess, *own.caveats)))

    async def queued(self, item: Json) -> Finding:
        """For a pod or a Job."""
        metadata, said = item["metadata"], ""
        for kind in _WORKLOADS:
            for workload in (
                await if_allowed(self._client.list_or_none(kind.path(metadata["namespace"]))) or ()
            ):
                if any(
                    own["uid"] == metadata["uid"] for own in workload["metadata"].get("ownerReferences", ())
                ):
                    held = (own for own in conditions_by_type(workload).values() if own["status"] == "False")
                    said = said or next(
                        (own["message"] for own in held if own["type"] == "QuotaReserved"), ""
                    )
        queue = metadata.get("labels", {}).get(f"{_KUEUE}queue-name", "(none)")
        message = f"Kueue has not admitted it to the queue {queue}" + (f": {said}" if said else ".")
        return Finding(
            Cause.KUEUE, message, "It starts when the queue has quota; see `kubectl describe localqueue`."
        )

    async def _placed(self, pod: Json) -> Finding:
        status, node = pod["status"], pod["spec"]["nodeName"]
        if is_terminating(pod):
            message = f"It is ending on {node}, which needs that node's agent if it has a claim."
            return Finding(Cause.UNKNOWN, message, f"If that lasts, see `kubectl gpu node {node}`.")
        if status.get("reason") == "UnexpectedAdmissionError":
            return Finding(
                Cause.PREPARE_FAILED,
                f"{node} has refused it: {status.get('message')}",
                "Delete it, and make it anew.",
            )
        if trouble := describe_pod_problem(pod):
            ours = re.search(r"\bCDI\b", trouble)
            return Finding(
                Cause.PREPARE_FAILED if ours else Cause.OTHER,
                f"On {node}, {trouble}",
                "See `kubectl gpu doctor`." * bool(ours),
            )
        if status.get("phase") != "Pending":
            return Finding(Cause.NONE, f"It is {status.get('phase')} on {node}.")
        query = {"fieldSelector": f"involvedObject.uid={pod['metadata']['uid']}"}
        events = (
            await if_allowed(self._client.list_or_none(EVENT.path(pod["metadata"]["namespace"]), query)) or []
        )
        told = [own for own in events if own["reason"] != "Scheduled" and own["reason"] != "FailedScheduling"]
        last = max(told, key=lambda own: own.get("lastTimestamp") or own.get("eventTime") or "", default={})
        if last.get("reason") == "FailedPrepareDynamicResources":
            message = f"On {node}, {re.sub('^.*?(?=cannot prepare claim)', '', last['message'])}"
            return Finding(Cause.PREPARE_FAILED, message, "The kubelet tries again about once a minute.")
        if last.get("type") == "Warning":
            return Finding(Cause.OTHER, f"On {node}, {last['reason']}: {last['message']}")
        return Finding(
            Cause.UNKNOWN, f"It is starting on {node}. Nothing has failed so far, so no more can be told."
        )


async def of_pod(client: Client, namespace: str, name: str) -> CommandResult:
    if not (pod := await client.get_or_none(POD.path(namespace, name))):
        raise GpuyardError(f"there is no pod {name} in the namespace {namespace}")
    return _one(pod, await Explainer(client).explain(pod))


async def of_job(client: Client, namespace: str, name: str) -> CommandResult:
    """A Job that waits for Kueue has no pod yet."""
    if not (job := await client.get_or_none(JOB.path(namespace, name))):
        raise GpuyardError(f"there is no Job {name} in the namespace {namespace}")
    if job["spec"].get("suspend"):
        queued = f"{_KUEUE}queue-name" in job["metadata"].get("labels", {})
        return _one(
            job, await Explainer(client).queued(job) if queued else Finding(Cause.OTHER, "It is suspended.")
        )
    query = {"labelSelector": f"batch.kubernetes.io/controller-uid={job['metadata']['uid']}"}
    if not (pods := await client.list_or_none(POD.path(namespace), query)):
        return _one(
            job, Finding(Cause.UNKNOWN, "It has no pod, so it cannot be told.", "See `kubectl describe job`.")
        )
    pod = min(pods, key=lambda own: own["status"].get("phase") != "Pending")
    return _one(pod, await Explainer(client).explain(pod))


async def of_pending(client: Client, namespace: str | None, selector: str | None) -> CommandResult:
    query = {"fieldSelector": "status.phase=Pending", "labelSelector": selector or ""}
    pods = await client.list_or_none(POD.path(namespace), query) or ()
    explainer, entries = Explainer(client), []
    for pod in (own for own in pods if own["spec"].get("resourceClaims") or extended_resources(own["spec"])):
        entries.append(_entry(pod, await explainer.explain(pod)))
        await asyncio.sleep(0)  # So that it can be interrupted.
    nothing = ["No pod that asks for a GPU is Pending."] * (not entries)
    return CommandResult({"pods": entries}, [_table(entries, shown=True), *nothing], bool(entries))


def _one(item: Json, found: Finding) -> CommandResult:
    entry = _entry(item, found)
    head = f"{entry['namespace']}/{entry['name']}" + f": {found.cause}" * (found.cause is not Cause.NONE)
    unsure = found.cause in (Cause.UNKNOWN, Cause.OTHER) and entry["scheduler"]
    lines = [head, found.message, found.advice, f"The scheduler says: {entry['scheduler']}" if unsure else ""]
    return CommandResult(
        entry, [_table([entry], shown=False), *filter(None, lines)], found.cause is not Cause.NONE
    )


def _entry(item: Json, found: Finding) -> Json:
    said = conditions_by_type(item).get("PodScheduled", {}).get("message")
    where = {key: item["metadata"][key] for key in ("namespace", "name")}
    return where | asdict(replace(found, counts=dict(found.counts))) | {"scheduler": said}


def _table(entries: Sequence[Json], *, shown: bool) -> Table:
    return Table(
        entries,
        {"NAMESPACE": "namespace", "NAME": "name", "CAUSE": lambda e: RedText(e["cause"]), "WHY": "message"},
        shown,
    )


def _sentence(error: Exception) -> str:
    text = str(error)
    return text[:1].upper() + text[1:] + "." * (not text.endswith("?"))
