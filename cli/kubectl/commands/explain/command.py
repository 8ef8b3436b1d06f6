"""The flags of `kubectl gpu explain`, the choice of pods to explain, and the output."""

import asyncio
from dataclasses import asdict, replace
from typing import Annotated

import typer

from gpuyard.allocator.diagnosis import Cause, Diagnosis
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.pod_events import PodEventReason
from gpuyard.cli.kubectl.commands.explain.explainer import KUEUE_QUEUE_LABEL, Explainer, scheduler_message
from gpuyard.cli.kubectl.commands.explain.gpu_problems import (
    ADVISORY_CAUSES,
    diagnose_events,
    event_time,
    is_gpu_event,
    own_gpu_events,
)
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, RedText, Table
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import EVENT, JOB, POD
from gpuyard.kube.objects import Event, Job, Pod
from gpuyard.kube.pods import extended_resources, namespaced_name

app = group()

_POD_KINDS = ("", "po", "pod", "pods")
_JOB_KINDS = ("job", "jobs", "job.batch")
_COLUMNS: dict[str, Cell] = {
    "NAMESPACE": "namespace",
    "NAME": "name",
    "CAUSE": lambda entry: RedText(entry["cause"]),
    "WHY": "message",
}


@command(app)
async def explain(
    session: Session,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[POD]",
            help="Give NAME, pod/NAME or job/NAME. The default is every Pending pod that asks for a GPU.",
        ),
    ] = None,
    selector: Annotated[
        str | None,
        typer.Option("--selector", "-l", help="Explain only the pods with these labels.", metavar="SELECTOR"),
    ] = None,
) -> CommandResult:
    """Explain why a pod that asks for GPUs is Pending, stuck or failing, and what would help.

    The exit code is 3 if something keeps a pod from running, or if its GPU has had a fault or an error.
    """
    # Like kubectl, this accepts both `pod NAME` and `pod/NAME`.
    kind, _, name = "/".join(words or ()).strip().lower().rpartition("/")
    if kind not in (*_POD_KINDS, *_JOB_KINDS):
        raise typer.BadParameter("give pod/NAME or job/NAME")
    if name and (selector or session.all_namespaces):
        raise typer.BadParameter("a name cannot be combined with --selector or --all-namespaces")
    client = await session.client()
    if not name:
        namespace = None if session.all_namespaces else session.effective_namespace()
        return await _explain_pending_pods(client, namespace, selector)
    if kind in _JOB_KINDS:
        return await _explain_job(client, session.effective_namespace(), name)
    return await _explain_pod(client, session.effective_namespace(), name)


async def _explain_pod(client: Client, namespace: str, name: str) -> CommandResult:
    pod = await client.get_or_none(POD.path(namespace, name))
    if not pod:
        # The Event of an eviction outlasts its pod.
        evictions = await _pod_events(client, namespace, f"reason={PodEventReason.EVICTED}")
        eviction = diagnose_events([event for event in evictions if event["involvedObject"]["name"] == name])
        epilogue = f". {eviction.message}" if eviction else ""
        raise GpuyardError(f"there is no pod {name} in the namespace {namespace}{epilogue}")
    return _render_one(pod, await Explainer(client).explain(pod))


async def _explain_job(client: Client, namespace: str, name: str) -> CommandResult:
    job = await client.get_or_none(JOB.path(namespace, name))
    if not job:
        raise GpuyardError(f"there is no Job {name} in the namespace {namespace}")
    if job["spec"].get("suspend"):
        # A Job that waits for Kueue is suspended, and has no pod yet.
        if KUEUE_QUEUE_LABEL in job["metadata"].get("labels", {}):
            return _render_one(job, await Explainer(client).explain_kueue_wait(job))
        return _render_one(job, Diagnosis(Cause.OTHER, "The Job is suspended."))
    query = {"labelSelector": f"batch.kubernetes.io/controller-uid={job['metadata']['uid']}"}
    pods = await client.list_or_none(POD.path(namespace), query)
    if not pods:
        diagnosis = Diagnosis(Cause.UNKNOWN, "The Job has no pod to examine.", "See `kubectl describe job`.")
        return _render_one(job, diagnosis)
    pod = next((pod for pod in pods if pod["status"].get("phase") == "Pending"), None)
    if not pod:
        # One bad GPU often fails all the pods of a Job, and only its own pod has an Event that says so.
        events = await _pod_events(client, namespace, "type=Warning")
        gpu_events = list(filter(is_gpu_event, events))
        pod = max(pods, key=lambda pod: max(map(event_time, own_gpu_events(pod, gpu_events)), default=""))
    return _render_one(pod, await Explainer(client).explain(pod))


async def _pod_events(client: Client, namespace: str, selector: str) -> list[Event]:
    query = {"fieldSelector": f"involvedObject.kind=Pod,{selector}"}
    return await if_allowed(client.list_or_none(EVENT.path(namespace), query)) or []


async def _explain_pending_pods(client: Client, namespace: str | None, selector: str | None) -> CommandResult:
    query = {"fieldSelector": "status.phase=Pending", "labelSelector": selector or ""}
    explainer = Explainer(client)
    entries = []
    for pod in await client.list_or_none(POD.path(namespace), query) or ():
        if pod["spec"].get("resourceClaims") or extended_resources(pod["spec"]):
            entries.append(_entry(pod, await explainer.explain(pod)))
            await asyncio.sleep(0)  # A diagnosis may not await anything, and Ctrl-C needs the event loop.
    parts: list[str | Table] = [Table(entries, _COLUMNS)]
    if not entries:
        parts.append("No pod that asks for a GPU is Pending.")
    return CommandResult({"pods": entries}, parts, found_problem=bool(entries))


def _render_one(item: Pod | Job, diagnosis: Diagnosis) -> CommandResult:
    entry = _entry(item, diagnosis)
    has_cause = diagnosis.cause is not Cause.NONE
    heading = f"{namespaced_name(item)}: {diagnosis.cause}" if has_cause else namespaced_name(item)
    parts: list[str | Table] = [Table([entry], _COLUMNS, shown=False), heading, diagnosis.message]
    if diagnosis.advice:
        parts += diagnosis.advice.splitlines()
    if diagnosis.cause in (Cause.UNKNOWN, Cause.OTHER) and entry["scheduler"]:
        parts.append(f"The scheduler says: {entry['scheduler']}")
    return CommandResult(entry, parts, found_problem=has_cause and diagnosis.cause not in ADVISORY_CAUSES)


def _entry(item: Pod | Job, diagnosis: Diagnosis) -> Json:
    return {
        "namespace": item["metadata"]["namespace"],
        "name": item["metadata"]["name"],
        # asdict would rebuild a Counter from its (key, value) pairs, and so count those.
        **asdict(replace(diagnosis, counts=dict(diagnosis.counts))),
        "scheduler": scheduler_message(item),
    }
