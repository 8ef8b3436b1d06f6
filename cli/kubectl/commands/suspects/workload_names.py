"""Finds the names of blamed workloads with the user's own rights, since a record has only their digests."""

from collections.abc import Mapping
from contextlib import suppress

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpuhealthrecord.names import WORKLOAD_BLAMED_REASON
from gpuyard.api.gpuhealthrecord.status import Incident
from gpuyard.api.history import TIMELINE_PATH
from gpuyard.api.timestamps import parse_timestamp
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.domain.healthrecord.blame import workload_digest
from gpuyard.domain.journal import EntryKind
from gpuyard.kube.kinds import EVENT
from gpuyard.kube.owners import Owner, top_owner

# Each lookup in the history opens a port-forward.
_MAX_HISTORY_LOOKUPS = 20
_MARGIN_SECONDS = 60


async def workload_names(
    session: Session, incidents: Mapping[str, Incident], *, has_history: bool
) -> dict[str, Owner]:
    """`incidents` has an incident of each workload, by digest. A name that cannot be found is left out."""
    if not incidents:
        return {}
    names = {_digest(owner): owner for owner in await _from_events(session)}
    if has_history:
        unnamed = sorted(incidents.keys() - names.keys(), key=lambda digest: -incidents[digest].start)
        for digest in unnamed[:_MAX_HISTORY_LOOKUPS]:
            with suppress(GpuyardError):  # The history may have lost that slot, and the digest is shown then.
                names |= {_digest(owner): owner for owner in await _from_history(session, incidents[digest])}
    return names


async def _from_events(session: Session) -> list[Owner]:
    """An Event lasts for about an hour."""
    client = await session.client()
    query = {"fieldSelector": f"reason={WORKLOAD_BLAMED_REASON}"}
    events = await if_allowed(client.list_or_none(EVENT.path(session.namespace_filter()), query))
    subjects = [event["involvedObject"] for event in events or ()]
    return [Owner(one.get("namespace", ""), one.get("kind", ""), one.get("name", "")) for one in subjects]


async def _from_history(session: Session, incident: Incident) -> list[Owner]:
    answer = await session.query_controller(
        TIMELINE_PATH, gpu=f"{incident.node}/{incident.slot}", since=incident.start - _MARGIN_SECONDS
    )
    owners = {
        Owner.of_pod(entry["pod"], entry.get("workload"))
        for entry in answer["entries"]
        if entry["kind"] == EntryKind.HOLD
        and parse_timestamp(entry["start"]) < incident.start + _MARGIN_SECONDS
    }
    client = await session.client()
    return [*owners, *[await top_owner(client, owner) for owner in owners]]


def _digest(owner: Owner) -> str:
    return workload_digest(owner.namespace, owner.workload)
