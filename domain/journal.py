"""The endpoints, limits and kinds of entry of a node's journal, which the agent and controller share."""

from enum import StrEnum

from gpuyard.api.names import DOMAIN

VERSION = 1
PATH = "/journal"
CONSUMERS_PATH = "/holders"
"""Lists which pods use which GPU now. Whoever may read the journal may read this."""
READINGS_PATH = "/readings"
"""Lists each GPU's live readings. Whoever may read the journal may read this."""
HOUR = 3600
PAGE_SIZE = 1000
MAX_WAIT_SECONDS = 50
SILENCE_SECONDS = 120
"""If a node's journal has not been read for this long, the node's time since then is unknown."""
CLOCK_STEP_SECONDS = 5
"""A wall clock that departs from the time since boot by more than this has been stepped."""
CLOCK_SKEW_SECONDS = 60
"""Two machines' clocks disagree if they are further apart than this, which allows for a slow request."""
MAX_TIME = 2**35
MAX_PODS_PER_FAULT = 64

UNKNOWN_MACHINE = "na"
APPLICATION_XID = "ApplicationXid"
"""The kind of fault for an Xid that an application caused. It names pods, and has no duration."""
NO_USABLE_DRIVER = "it has no usable driver"
"""The stored reason of a cordon during which the agent cannot identify the GPU in the slot."""


class EntryKind(StrEnum):
    """An entry says that something was true from one moment to another, or still is."""

    PLACEMENT = "placement"
    """A GPU is in a PCI slot."""
    HOLD = "hold"
    """A pod has the GPU, or a part of it."""
    FAULT = "fault"
    """The GPU has a fault."""
    CORDON = "cordon"
    """The GPU is kept from new pods, for a reason that is not its fault."""
    BUSY = "busy"
    """For each GPU and pod, the seconds that were measured and those that were busy, within one hour."""
    WEAR = "wear"
    """A GPU's error counts and firmware versions, as they were last read."""
    GAP = "gap"
    """Nothing was being recorded."""
    CENSUS = "census"
    """The node has exactly these serials. Each new entry of this kind is exported."""


def audience(node: str) -> str:
    """Return the audience of a token for one node's journal, which makes it useless anywhere else."""
    return f"{DOMAIN}/journal/{node}"


def machine_id(provider_id: str | None) -> str | None:
    """Return the last part of a Node's `providerID`: `aws:///us-east-1a/i-0abc` gives `i-0abc`."""
    if not provider_id or ":" not in provider_id:
        return None
    return provider_id.rpartition("/")[2] or None
