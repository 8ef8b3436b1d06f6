"""Gathers the records, the PhysicalGPUs and the history, and prints the ranking."""

import time
from collections.abc import Mapping
from typing import Annotated

import typer

from gpuyard.api.clusterpolicy.repeat_offenders import RepeatOffenders
from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpuhealthrecord.status import HealthRecord
from gpuyard.api.history import APPLICATION_ERRORS_PATH
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import Phase
from gpuyard.cli.kubectl.commands.suspects.application_errors import WorkloadError, weigh
from gpuyard.cli.kubectl.commands.suspects.ranking import Evidence, rank
from gpuyard.cli.kubectl.commands.suspects.workload_names import workload_names
from gpuyard.cli.kubectl.shared.cluster import if_allowed, list_required
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.health_records import parse_records
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Entry, Table
from gpuyard.cli.kubectl.shared.physicalgpus import fetch_gpus, list_gpu_rows
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.times import parse_duration
from gpuyard.domain.healthrecord.blame import blamed_incidents, workload_digest
from gpuyard.kube.kinds import CLUSTER_POLICY, GPU_HEALTH_RECORD

app = group()

_CARD_COLUMNS: dict[str, Cell] = {
    "RANK": "rank",
    "SERIAL": "serial",
    "UUID": "uuid",
    "MODEL": "model",
    "NODE": "node",
    "SLOT": "slot",
    "STATE": "state",
    "INCIDENTS": "incidents",
    "WHY": lambda card: "; ".join(card["reasons"]),
}
_WORKLOAD_COLUMNS: dict[str, Cell] = {
    "NAMESPACE": "namespace",
    "WORKLOAD": lambda entry: entry.get("workload") or f"(digest {entry['digest']})",
    "ERROR": "error",
    "CARDS": "cards",
}


@command(app, queries_controller=True)
async def suspects(
    session: Session,
    duration: Annotated[
        str,
        typer.Option("--for", help="Look back this far for the errors of programs.", metavar="DURATION"),
    ] = "7d",
) -> CommandResult:
    """Rank the cards by what is held against them, and say why.

    It also lists the workloads that are blamed for having the same error on many cards.
    """
    since = time.time() - parse_duration(duration, "--for")
    client = await session.client()
    records = parse_records(session, await list_required(client, GPU_HEALTH_RECORD))
    rows = await list_gpu_rows(client)
    troubled = [row for row in rows if row.has_warning or row.phase in (Phase.FAILED, Phase.LOST)]
    statuses = {physical.name: physical.status for physical in await fetch_gpus(client, troubled)}
    history = await _application_errors(session, since)
    errors = history.get("errors", [])
    weighed = weigh(errors, await _workload_cards(session))

    cards = rank(Evidence(records, rows, statuses, errors, weighed.suspect_cards))
    workloads = await _blamed_for_faults(session, records, has_history="errors" in history)
    workloads += _blamed_for_application_errors(weighed.blamed_workloads)
    namespace = session.namespace_filter()
    workloads = [entry for entry in workloads if namespace in (None, entry.get("namespace"))]
    workloads.sort(key=lambda entry: (-entry["cards"], entry["digest"], entry["error"]))
    return render_suspects({"suspects": cards, "workloads": workloads, "incomplete": history["incomplete"]})


def render_suspects(answer: Entry) -> CommandResult:
    parts: list[str | Table] = [Table(answer["suspects"], _CARD_COLUMNS, wide_only=("UUID", "MODEL"))]
    if not answer["suspects"]:
        parts.append("No card is a suspect.")
    if answer["workloads"]:
        parts += ["", "These workloads had the same error on many cards, which counts against none of them:"]
        parts.append(Table(answer["workloads"], _WORKLOAD_COLUMNS))
    return CommandResult(answer, parts)


async def _application_errors(session: Session, since: float) -> Json:
    """The records are worth showing without the history, so its failure only makes the answer incomplete."""
    try:
        answer = await session.query_controller(APPLICATION_ERRORS_PATH, since=since)
    except GpuyardError as error:
        message = f"the errors of programs are left out, because the history cannot be read: {error}"
        return {"incomplete": [{"reason": "HistoryUnreachable", "message": message}]}
    if answer["truncated"]:
        message = "only the latest errors of programs are counted; shorten --for"
        answer["incomplete"].append({"reason": "Truncated", "message": message})
    return answer


async def _workload_cards(session: Session) -> int:
    client = await session.client()
    policies = await if_allowed(client.list_or_none(CLUSTER_POLICY.path())) or []
    # The oldest policy is the one in force.
    policy = min(policies, key=lambda item: item["metadata"]["creationTimestamp"], default=None)
    settings = policy.get("spec", {}).get("health", {}).get("repeatOffenders", {}) if policy else {}
    return RepeatOffenders.model_validate(settings).workload_cards


async def _blamed_for_faults(
    session: Session, records: Mapping[str, HealthRecord], *, has_history: bool
) -> list[Json]:
    groups = blamed_incidents(records.values())
    latest = {
        digest: max(group, key=lambda incident: incident.start) for (digest, _), group in groups.items()
    }
    names = await workload_names(session, latest, has_history=has_history)
    entries = []
    for (digest, error), incidents in groups.items():
        owner = names.get(digest)
        name = {"namespace": owner.namespace, "workload": owner.workload} if owner else {}
        cards = len({(incident.node, incident.slot) for incident in incidents})
        entries.append({**name, "digest": digest, "error": error, "cards": cards})
    return entries


def _blamed_for_application_errors(blamed: Mapping[WorkloadError, int]) -> list[Json]:
    return [
        cause._asdict() | {"digest": workload_digest(cause.namespace, cause.workload), "cards": cards}
        for cause, cards in blamed.items()
    ]
