"""Finds out whether a pod that has started is troubled by its GPUs, or has caused an error on them.

The pod's Events say what has happened, and the PhysicalGPUs say what is true now. The user may be allowed
to read only one of the two.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuyard.allocator.diagnosis import Cause, Diagnosis
from gpuyard.api.nvsentinel import DEVICES_ANNOTATION
from gpuyard.api.physicalgpu.names import ConditionType, Phase
from gpuyard.api.pod_events import ADVICE, PodEventReason
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.cli.kubectl.shared.gpu_health import affecting, fault_entries, next_step, warning_entries
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu, list_gpus_or_none
from gpuyard.kube.claims import claim_names
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.consumers import ClaimAllocation
from gpuyard.kube.kinds import RESOURCE_CLAIM
from gpuyard.kube.objects import Event, Pod
from gpuyard.vendors.registry import vendor_profiles

ADVISORY_CAUSES = (Cause.GPU_WARNING, Cause.GPU_CORDONED)
"""These keep no pod from working."""
# An eviction's message names its cause, and a GPU's own trouble explains the errors of programs.
_CAUSES_BY_PRECEDENCE = {
    PodEventReason.EVICTED: Cause.GPU_EVICTED,
    PodEventReason.FAULT: Cause.GPU_FAULT,
    PodEventReason.TRANSIENT_ERROR: Cause.GPU_TRANSIENT_ERROR,
    PodEventReason.APPLICATION_ERROR: Cause.GPU_APPLICATION_ERROR,
    PodEventReason.UNATTRIBUTED_ERROR: Cause.GPU_UNATTRIBUTED_ERROR,
}


class PodGpu(NamedTuple):
    physical: PhysicalGpu
    device: str
    """The pod's part of the GPU, as a DRA name or a device plugin's ID."""

    def __str__(self) -> str:
        return f"GPU {self.physical.gpu.address} of {self.physical.node}"


def is_gpu_event(event: Event) -> bool:
    return event.get("reason") in _CAUSES_BY_PRECEDENCE


def event_time(event: Event) -> str:
    return event.get("lastTimestamp") or event.get("eventTime") or ""


def own_gpu_events(pod: Pod, events: Sequence[Event]) -> list[Event]:
    """Return gpuyard's Events about the pod. Any node can record one, so only the pod's own is believed."""
    return [
        event
        for event in events
        if is_gpu_event(event)
        and event["involvedObject"].get("uid") == event_uid(pod)
        and (
            event["reason"] == PodEventReason.EVICTED
            or event.get("source", {}).get("host") == pod["spec"].get("nodeName")
        )
    ]


def event_uid(pod: Pod) -> str:
    """Return the UID that the pod's Events have. For a static pod, that is the kubelet's."""
    metadata = pod["metadata"]
    return metadata.get("annotations", {}).get("kubernetes.io/config.mirror") or metadata["uid"]


async def read_pod_gpus(client: Client, pod: Pod) -> list[PodGpu]:
    """Return the pod's GPUs, as far as the user may see them. A pod that has ended has none."""
    if pod["status"].get("phase") in ("Succeeded", "Failed"):
        return []
    devices = set(_annotated_devices(pod))
    for name in claim_names(pod):
        claim = await if_allowed(client.get_or_none(RESOURCE_CLAIM.path(pod["metadata"]["namespace"], name)))
        if claim:
            claimed = ClaimAllocation.from_object(claim).devices
            devices.update((driver, device) for driver, _, device in claimed)
    if not devices:
        return []
    physical_gpus = await if_allowed(list_gpus_or_none(client, pod["spec"]["nodeName"])) or ()
    found = []
    for profile in vendor_profiles().values():
        by_address = {each.gpu.address: each for each in physical_gpus if each.gpu.vendor == profile.vendor}
        gpus = [each.gpu for each in by_address.values()]
        for resource, device in sorted(devices):
            matches = profile.gpus_allocated_as(resource, device, gpus)
            if len(matches) == 1:
                found.append(PodGpu(by_address[matches[0].address], device))
    return found


def diagnose_gpus(gpus: Sequence[PodGpu], events: Sequence[Event]) -> Diagnosis | None:
    """Return the most serious finding. `events` are the pod's own, by `own_gpu_events`."""
    recorded = diagnose_events(events)
    if recorded and recorded.cause is Cause.GPU_EVICTED:
        return recorded
    if fault := _present_fault(gpus):
        return fault
    if recorded and recorded.cause is Cause.GPU_FAULT and _are_known_to_be_healed(gpus, events):
        return Diagnosis(
            Cause.GPU_TRANSIENT_ERROR,
            f"{recorded.message} That fault has ended since.",
            ADVICE[PodEventReason.TRANSIENT_ERROR],
        )
    notices = list(_notices(gpus))
    if not (recorded or notices):
        return None
    first = recorded or notices[0]
    messages = dict.fromkeys(diagnosis.message for diagnosis in (first, *notices))
    return Diagnosis(first.cause, " ".join(messages), first.advice)


def diagnose_events(events: Sequence[Event]) -> Diagnosis | None:
    for reason, cause in _CAUSES_BY_PRECEDENCE.items():
        latest = max((event for event in events if event["reason"] == reason), key=event_time, default=None)
        if latest:
            message = latest.get("message", "").removesuffix(ADVICE[reason]).strip()
            return Diagnosis(cause, f"At {event_time(latest)}: {message}", ADVICE[reason])
    return None


def _annotated_devices(pod: Pod) -> Iterator[tuple[str, str]]:
    """Yield each resource and device ID that a device plugin has given the pod.

    The API has those only in the agent's annotation. Its entries for claims are UUIDs, which are not needed.
    """
    drivers = {profile.driver for profile in vendor_profiles().values()}
    text = pod["metadata"].get("annotations", {}).get(DEVICES_ANNOTATION, "")
    # Whoever creates a pod can give the annotation any value.
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        for resource, ids in json.loads(text)["devices"].items():
            if resource not in drivers:
                yield from ((resource, id_) for id_ in ids if isinstance(id_, str))


def _present_fault(gpus: Sequence[PodGpu]) -> Diagnosis | None:
    sentences: dict[str, None] = {}
    steps: dict[str, None] = {}
    for gpu in gpus:
        if gpu.physical.status.get("phase") not in (Phase.FAILED, Phase.LOST):
            continue
        faults = affecting(gpu.physical, fault_entries(gpu.physical), gpu.device)
        if faults:
            sentences[f"{gpu} has a fault: {faults[0]['message']}."] = None
            if step := next_step(gpu.physical):
                steps[f"{gpu.physical.gpu.address}: {step}"] = None
    if not sentences:
        return None
    advice = ADVICE[PodEventReason.FAULT]
    if steps:
        advice += f" For an administrator, GPU {'; GPU '.join(steps)}."
    message = f"{' '.join(sentences)} The GPU is at fault, and not the pod's program."
    return Diagnosis(Cause.GPU_FAULT, message, advice)


def _are_known_to_be_healed(gpus: Sequence[PodGpu], events: Sequence[Event]) -> bool:
    """Return whether each Event about a fault is about one of `gpus`, which have no fault for the pod now."""
    healthy = [gpu for gpu in gpus if gpu.physical.status.get("phase") == Phase.READY]
    return all(
        any(event.get("message", "").startswith(f"{gpu} ") for gpu in healthy)
        for event in events
        if event["reason"] == PodEventReason.FAULT
    )


def _notices(gpus: Sequence[PodGpu]) -> Iterator[Diagnosis]:
    for gpu in gpus:
        if is_condition_true(gpu.physical.body, ConditionType.CORDONED):
            yield Diagnosis(
                Cause.GPU_CORDONED,
                f"{gpu} is cordoned, so it takes no new pods.",
                "Save the pod's work, because an administrator may drain the GPU.",
            )
    for gpu in gpus:
        for warning in affecting(gpu.physical, warning_entries(gpu.physical), gpu.device):
            advice = "The GPU stays in service. If the pod is slow or fails, replace it to get another GPU."
            if step := next_step(gpu.physical):
                advice += f" For an administrator: {step}."
            yield Diagnosis(Cause.GPU_WARNING, f"{gpu} has a warning: {warning['message']}.", advice)
