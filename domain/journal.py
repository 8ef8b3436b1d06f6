"""What an agent's journal holds, as the controller is sent it."""

from enum import StrEnum

from gpuyard.api.names import DOMAIN

VERSION = 1
PATH = "/journal"
CONSUMERS_PATH = "/holders"
"""Which pods have which slot now. Whoever may read the journal may read this."""
READINGS_PATH = "/readings"
"""What each GPU is doing now. The same."""
HOUR = 3600
PAGE_SIZE = 1000
MAX_WAIT_SECONDS = 50
SILENCE_SECONDS = 120
"""A node that has not been heard from for this long is not being recorded."""
CLOCK_STEP_SECONDS = 5
"""A clock that leaves the time since boot by more than this has been stepped."""
CLOCK_SKEW_SECONDS = 60
"""Two machines' clocks disagree if they are further apart than this, which allows for a slow request."""
MAX_TIME = 2**35
MAX_PODS_PER_FAULT = 64

UNKNOWN_MACHINE = "na"
APPLICATION_XID = "ApplicationXid"
"""The kind of fault that names pods, and ends as it begins."""
NO_USABLE_DRIVER = "it has no usable driver"
"""The reason of a cordon, during which the agent cannot tell which card is in the slot."""


class EntryKind(StrEnum):
    """A span is something that was true from one moment to another, or still is."""

    PLACEMENT = "placement"
    """A card is in a slot."""
    HOLD = "hold"
    """A pod has it."""
    FAULT = "fault"
    CORDON = "cordon"
    """It is kept from new pods on purpose."""
    BUSY = "busy"
    """For each slot and pod, the seconds that were measured and that were busy. It lies within one hour."""
    WEAR = "wear"
    """A card's error counts and firmware, when they were last read."""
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
