"""What an agent's journal holds, as the controller is sent it."""

from enum import StrEnum

from gpuyard.api.attributes import DOMAIN

VERSION = 1
PATH = "/journal"
HOLDERS_PATH = "/holders"
"""Which pods have which slot now. Whoever may read the journal may read this."""
PAGE = 1000
MAX_WAIT_SECONDS = 50
SILENCE_SECONDS = 120
"""A node that has not been heard from for this long is not being recorded."""

UNKNOWN_MACHINE = "na"
APPLICATION_XID = "ApplicationXid"
"""The kind of fault that names a pod, and ends as it begins."""


class SpanKind(StrEnum):
    """A span is something that was true from one moment to another, or still is."""

    PLACEMENT = "placement"
    """A card is in a slot."""
    HOLD = "hold"
    """A pod has it."""
    FAULT = "fault"
    GAP = "gap"
    """Nothing was being recorded."""
    CENSUS = "census"
    """The node has just these serials. Each is exported."""


def audience(node: str) -> str:
    """A token for one node's journal is of no use anywhere else."""
    return f"{DOMAIN}/journal/{node}"


def machine_id(provider_id: str | None) -> str | None:
    """`aws:///us-east-1a/i-0abc` is `i-0abc`."""
    return provider_id.rpartition("/")[2] or None if provider_id and ":" in provider_id else None
