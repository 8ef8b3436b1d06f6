"""How a source of work tells the maintenance state machine what to do, on which nodes, and how fast."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.disruption.drainer import DrainOptions
from gpuyard.domain.node_annotations import ActiveMaintenance

NodeAction = Callable[[str, ActiveMaintenance], Awaitable[str | None]]
"""Does the work on a node, and returns what it waits for.

It is called until it returns None, also after a restart of the controller. It may raise MaintenanceFailed.
"""
WaitReasons = Mapping[tuple[str, str], str]
"""Why work has not started, by owner and node."""


class MaintenanceFailed(Exception):
    """Raised when a step has failed for good. A GpuyardError, in contrast, is retried."""


class MaintenancePostponed(Exception):
    """Raised when a pod that must not be evicted has turned up. The node is returned until that has gone."""


@dataclass(frozen=True)
class RolloutStrategy:
    """How many nodes a rollout takes at a time, and how it treats each. A timeout of 0 seconds is none."""

    canaries: int = 0
    """How many nodes must pass validation before the others start."""
    hold_after_canaries: bool = False
    paused: str | None = None
    """Why no further node starts."""
    max_parallel: int | None = None
    max_unavailable: int | None = None
    """How many of `Rollout.nodes` may be cordoned or not ready, for whatever reason."""
    job_selector: str = ""
    """The pods that match this label selector may finish before anything is evicted."""
    job_timeout: int = 0
    gpu_drain: DrainOptions = field(default_factory=DrainOptions)
    """How the pods that use the task's GPUs are evicted."""
    node_drain: DrainOptions | None = None
    """How the node's other pods are evicted too, if `gpu_drain` times out."""
    drains_node: bool = False
    """Whether `gpu_drain` evicts all of the node's pods from the start, as a reboot needs."""
    action_timeout: int = 0
    return_timeout: int = 300
    """How long the GPUs have to become healthy after the action."""
    validation_timeout: int = 900
    keeps_failed: bool = False
    """Whether a failed node stays cordoned and in the budget. Otherwise it is returned to service."""
    stops_at_failure: bool = False
    taint: str | None = None
    """The key of a NoSchedule taint that a node gets beside its cordon."""
    steps: Sequence[MaintenanceStep] = tuple(MaintenanceStep)
    """The steps that a node goes through, in their usual order."""
    cordons: bool = True
    """If false, the node stays schedulable and its agent goes on advertising its GPUs."""
    needs_idle: bool = False
    """Whether a node starts only while no pod uses the task's GPUs."""


@dataclass(frozen=True)
class NodeTask:
    slots: Sequence[str]
    """The PCI addresses of the GPUs whose pods have to go."""
    subject: str = ""
    """What the action is to replace. It is stored with the maintenance."""
    heals: Sequence[str] = ()
    """The PCI addresses of the GPUs that must work afterwards, though they did not before."""
    needs_ready_node: bool = True
    """It is false for a task that only clears an earlier failure, whose node may be down."""


@dataclass(frozen=True)
class Rollout:
    owner: str
    """Identifies the work in the Nodes' annotations, such as `driver/<pool>`."""
    revision: str
    vendor: str
    strategy: RolloutStrategy
    tasks: Mapping[str, NodeTask]
    """The nodes that need the work. A node in progress that loses its task is returned to service."""
    action: NodeAction
    nodes: Collection[str] = ()
    """All the nodes that the rollout concerns, whether they are done or not."""
    retry: str = ""
    """A new value starts the failed nodes over."""
    verify_gpu: Callable[[PhysicalGpuView, ActiveMaintenance], str | None] = lambda *_: None
    """Returns why a GPU that is healthy again is still not as the work should have left it."""
    held: str | None = None
    """Why the nodes in progress neither go on nor are returned to service."""
