"""Finds the step at which a pod is stuck: in Kueue, in the scheduler, or on its node and its GPUs."""

import re
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus

from gpuyard.allocator.diagnosis import Cause, Diagnosis, diagnose
from gpuyard.allocator.errors import CelError, MissingClass, Unsupported
from gpuyard.allocator.requests import pod_requests
from gpuyard.allocator.snapshot import INEXACT_NOTE, Snapshot
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.commands.explain.gpu_problems import (
    ADVISORY_CAUSES,
    diagnose_gpus,
    event_time,
    event_uid,
    is_gpu_event,
    own_gpu_events,
    read_pod_gpus,
)
from gpuyard.cli.kubectl.commands.explain.unserved_resources import NO_NODE_SERVES, with_unserved_resource
from gpuyard.cli.kubectl.shared.allocator_snapshot import read_snapshot
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.cli.kubectl.shared.unserved_resources import policy_in_force
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import (
    CLUSTER_POLICY,
    EVENT,
    RESOURCE_CLAIM,
    RESOURCE_CLAIM_TEMPLATE,
    Kind,
    is_terminating,
)
from gpuyard.kube.objects import Event, GenericObject, Job, Pod, ResourceClaimSpec
from gpuyard.kube.pods import describe_pod_problem, extended_resources

_KUEUE_GROUP = "kueue.x-k8s.io"
KUEUE_QUEUE_LABEL = f"{_KUEUE_GROUP}/queue-name"
_WORKLOAD_KINDS = [
    Kind[GenericObject](f"{_KUEUE_GROUP}/{version}", "Workload", "workloads")
    for version in ("v1beta2", "v1beta1")
]
# The scheduler and the container runtime give these causes only in their messages, and with no code.
_NON_GPU_SHORTAGE = re.compile(
    "Insufficient (cpu|memory|ephemeral)|Too many pods|[Vv]olume|free ports|pod (anti-)?affinity|spread"
)
_CDI_FAILURE = re.compile(r"\bCDI\b")


class _MissingClaim(GpuyardError):
    """The pod refers to a ResourceClaim or a ResourceClaimTemplate that does not exist."""


class Explainer:
    """It reads the fleet's devices at most once, and only if a pod waits for the scheduler."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._snapshot: Snapshot | None = None
        self._policies: list[GenericObject] | None = None

    async def explain(self, pod: Pod) -> Diagnosis:
        if pod["spec"].get("nodeName"):
            return await self._explain_scheduled_pod(pod)
        gates = [gate["name"] for gate in pod["spec"].get("schedulingGates", ())]
        if any(gate.startswith(f"{_KUEUE_GROUP}/") for gate in gates):
            return await self.explain_kueue_wait(pod)
        if gates:
            return Diagnosis(
                Cause.OTHER,
                f"The pod has the scheduling gate {gates[0]}.",
                "It waits until the controller that added the gate removes it.",
            )
        diagnosis = await self.explain_allocation(pod)
        if diagnosis.cause is not Cause.NONE:
            return diagnosis

        verdict = scheduler_message(pod)
        cause = Cause.UNKNOWN
        if not verdict:
            addition = "The scheduler has not tried the pod yet, and the reason is unknown."
        elif _NON_GPU_SHORTAGE.search(verdict):
            cause = Cause.OTHER
            addition = "Something other than GPUs keeps it from being scheduled."
        else:
            addition = "The scheduler disagrees, and the reason is unknown."
        return replace(diagnosis, cause=cause, message=f"{diagnosis.message} {addition}")

    async def explain_allocation(self, pod: Pod) -> Diagnosis:
        """Work out whether the pod's devices could be allocated now, and if not, why."""
        diagnosis = await self._diagnose_allocation(pod)
        resources = extended_resources(pod["spec"])
        if not (resources and self._snapshot and diagnosis.cause in NO_NODE_SERVES):
            return diagnosis
        if self._policies is None:
            self._policies = await if_allowed(self._client.list_or_none(CLUSTER_POLICY.path())) or []
        return with_unserved_resource(diagnosis, self._snapshot, resources, policy_in_force(self._policies))

    async def _diagnose_allocation(self, pod: Pod) -> Diagnosis:
        try:
            pending_claims, allocated_terms = await self._read_claims(pod)
        except _MissingClaim as error:
            return Diagnosis(
                Cause.MISSING_CLAIM, _sentence(error), "Create it, or correct the pod.", fits=False
            )
        try:
            if not self._snapshot:
                self._snapshot = await read_snapshot(self._client)
            requests = pod_requests(self._snapshot, pending_claims, extended_resources(pod["spec"]))
            diagnosis = diagnose(self._snapshot, requests, pod["spec"], allocated_terms)
        except MissingClass as error:
            advice = "`kubectl gpu free` lists the classes and resources that exist."
            return Diagnosis(Cause.MISSING_CLASS, _sentence(error), advice, fits=False)
        except CelError as error:
            advice = "If only some devices have an attribute, test for it with has() first."
            return Diagnosis(Cause.CEL_ERROR, _sentence(error), advice, fits=False)
        except Unsupported as error:
            return Diagnosis(Cause.UNKNOWN, f"The cause is unknown, because {error}.")
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            return Diagnosis(
                Cause.UNKNOWN,
                "The cause is unknown, because you may not list the cluster's GPUs.",
                "Ask for the ClusterRole gpuyard-tenant.",
            )
        sentences = [diagnosis.message]
        if diagnosis.counts and not self._snapshot.exact:
            sentences.append(INEXACT_NOTE)
        return replace(diagnosis, message=" ".join(sentences + self._snapshot.caveats))

    async def explain_kueue_wait(self, item: Pod | Job) -> Diagnosis:
        queue = item["metadata"].get("labels", {}).get(KUEUE_QUEUE_LABEL, "(none)")
        message = f"Kueue has not admitted this workload to the queue {queue}"
        reason = await self._kueue_reason(item)
        return Diagnosis(
            Cause.KUEUE,
            f"{message}: {reason}" if reason else f"{message}.",
            "It will start when the queue has quota; see `kubectl describe localqueue`.",
        )

    async def _kueue_reason(self, item: Pod | Job) -> str | None:
        """Return why the item's Workload has no quota, if the user may read Workloads."""
        metadata = item["metadata"]
        for kind in _WORKLOAD_KINDS:
            workloads = await if_allowed(self._client.list_or_none(kind.path(metadata["namespace"])))
            for workload in workloads or ():
                owners = {owner["uid"] for owner in workload["metadata"].get("ownerReferences", ())}
                reserved = conditions_by_type(workload).get("QuotaReserved", {})
                if metadata["uid"] in owners and reserved.get("status") == "False" and reserved["message"]:
                    return reserved["message"]
        return None

    async def _read_claims(self, pod: Pod) -> tuple[dict[str, ResourceClaimSpec], list[list[Json]]]:
        """Return the unallocated claims' specs by name, and the allocated claims' node selector terms."""
        namespace = pod["metadata"]["namespace"]
        generated_names = {
            status["name"]: status.get("resourceClaimName")
            for status in pod.get("status", {}).get("resourceClaimStatuses", ())
        }
        pending: dict[str, ResourceClaimSpec] = {}
        allocated_terms = []
        for reference in pod["spec"].get("resourceClaims", ()):
            claim_name = reference.get("resourceClaimName") or generated_names.get(reference["name"])
            if not claim_name:  # The claim has not been generated from its template yet.
                template_name = reference["resourceClaimTemplateName"]
                template = await self._client.get_or_none(
                    RESOURCE_CLAIM_TEMPLATE.path(namespace, template_name)
                )
                if not template or is_terminating(template):
                    raise _MissingClaim(f"there is no ResourceClaimTemplate {template_name}")
                pending[reference["name"]] = template["spec"]["spec"]
                continue
            claim = await self._client.get_or_none(RESOURCE_CLAIM.path(namespace, claim_name))
            if not claim or is_terminating(claim):
                raise _MissingClaim(f"there is no ResourceClaim {claim_name}")
            allocation = claim.get("status", {}).get("allocation")
            if not allocation:
                pending[claim_name] = claim["spec"]
            elif "nodeSelector" in allocation:
                allocated_terms.append(allocation["nodeSelector"]["nodeSelectorTerms"])
        return pending, allocated_terms

    async def _explain_scheduled_pod(self, pod: Pod) -> Diagnosis:
        query = {"fieldSelector": f"involvedObject.uid={event_uid(pod)}"}
        listing = self._client.list_or_none(EVENT.path(pod["metadata"]["namespace"]), query)
        events = await if_allowed(listing) or []
        diagnosis = self._explain_pod_status(pod, events)
        if diagnosis.cause is Cause.PREPARE_FAILED or pod["status"].get("phase") == "Succeeded":
            return diagnosis
        finding = diagnose_gpus(await read_pod_gpus(self._client, pod), own_gpu_events(pod, events))
        if not finding:
            return diagnosis
        if diagnosis.cause is Cause.NONE:
            return finding
        # A warning or a cordon does not explain why a pod is stuck or has failed.
        first, second = (diagnosis, finding) if finding.cause in ADVISORY_CAUSES else (finding, diagnosis)
        return replace(first, message=f"{first.message.removesuffix('.')}. {second.message}")

    def _explain_pod_status(self, pod: Pod, events: Sequence[Event]) -> Diagnosis:
        status = pod["status"]
        node = pod["spec"]["nodeName"]
        if is_terminating(pod):
            return Diagnosis(
                Cause.UNKNOWN,
                f"The pod is terminating on {node}. If it has a claim, it needs that node's agent to finish.",
                f"If that takes long, see `kubectl gpu node {node}`.",
            )
        if status.get("reason") == "UnexpectedAdmissionError":
            return Diagnosis(
                Cause.PREPARE_FAILED,
                f"The kubelet of {node} has rejected the pod: {status.get('message')}",
                "Delete the pod and create it again.",
            )
        if problem := describe_pod_problem(pod):
            if _CDI_FAILURE.search(problem):
                return Diagnosis(Cause.PREPARE_FAILED, f"On {node}, {problem}", "See `kubectl gpu doctor`.")
            return Diagnosis(Cause.OTHER, f"On {node}, {problem}")
        if status.get("phase") != "Pending":
            return Diagnosis(Cause.NONE, f"The pod is {status.get('phase')} on {node}.")

        event = _last_kubelet_event(events)
        if event.get("reason") == "FailedPrepareDynamicResources":
            # The kubelet wraps the agent's error in several clauses that tell the user nothing.
            agent_error = re.sub("^.*?(?=cannot prepare claim)", "", event["message"])
            advice = "The kubelet tries again about once a minute."
            return Diagnosis(Cause.PREPARE_FAILED, f"On {node}, {agent_error}", advice)
        if event.get("type") == "Warning":
            return Diagnosis(Cause.OTHER, f"On {node}, {event['reason']}: {event['message']}")
        return Diagnosis(Cause.UNKNOWN, f"The pod is starting on {node}, and nothing has failed so far.")


def _last_kubelet_event(events: Sequence[Event]) -> Event:
    """Return the latest Event that is neither the scheduler's nor ours, or an empty one."""
    return max(
        (
            event
            for event in events
            if event["reason"] not in ("Scheduled", "FailedScheduling") and not is_gpu_event(event)
        ),
        key=event_time,
        default=Event(),
    )


def scheduler_message(item: Pod | Job) -> str | None:
    return conditions_by_type(item).get("PodScheduled", {}).get("message")


def _sentence(error: Exception) -> str:
    text = str(error)
    return text[:1].upper() + text[1:] + ("" if text.endswith("?") else ".")
