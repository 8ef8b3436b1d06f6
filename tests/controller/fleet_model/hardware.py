"""The hidden truth, which the product never sees: what is really wrong with each card, and what cures it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from gpuyard.kubeletplugin.health.gpu_health import GpuHealth


class Truth(Enum):
    RESET = auto()
    """A reset cures it, and so does a reboot."""
    REBOOT = auto()
    NEVER = auto()
    """It shows again at once after every repair."""
    HIDDEN = auto()
    """A repair removes the symptom, but the card then fails its validation."""
    RECURRING = auto()
    """A repair removes the symptom and the card passes validation, but it fails again in service."""
    COOLING = auto()
    """Only a technician's visit ends it, and the card is sound."""
    SILENT = auto()
    """The card computes wrongly, and nothing but a validation could tell."""


INCURABLE = (Truth.NEVER, Truth.HIDDEN, Truth.RECURRING, Truth.SILENT)
LOST = 79
DOUBLE_BIT_ERROR = 48
REMAP_FAILURE = 64


@dataclass
class Trouble:
    truth: Truth
    xid: int | None = None
    period: int = 0
    """For how many seconds a recurring fault stays away while the card is in service."""
    shows: bool = False
    is_coming_back: bool = False


@dataclass(eq=False)
class Card:
    uuid: str
    slot: "Slot | None" = None
    trouble: Trouble | None = None
    cured_at: float | None = None
    is_marked: bool = False

    @property
    def symptom(self):
        return self.trouble if self.trouble and self.trouble.shows else None

    @property
    def is_lost(self):
        return bool(self.symptom and self.symptom.xid == LOST)

    @property
    def truth(self):
        return self.trouble and self.trouble.truth


@dataclass(eq=False)
class Workload:
    name: str
    gpus: int


@dataclass(eq=False)
class Slot:
    node: "Node"
    address: str
    card: Card
    workload: Workload | None = None
    """The workload that gets this slot's GPU whenever it is offered."""
    pod: dict | None = None
    last_pod_ended: float = 0
    has_network_fault: bool = False
    is_offered: bool = True
    health: GpuHealth = field(default_factory=GpuHealth)
    """What the agent has in its health.json."""
    published: object = None

    @property
    def name(self):
        return f"{self.node.name}-{self.address[5:7]}"


@dataclass(eq=False)
class Node:
    name: str
    slots: list[Slot] = field(default_factory=list)
    boots: int = 0
    is_up: bool = True
    agent_due: float = 0
    """The agent does nothing before then, because it is starting or busy."""
    running: set[str] = field(default_factory=set)
    """The names of the Jobs and validations that run on it."""

    @property
    def boot_id(self):
        return f"{self.name}-boot-{self.boots}"
