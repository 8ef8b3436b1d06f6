"""What the decisions about remediations are made from."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gpuyard.api.clusterpolicy.remediation import Remediation as Settings
from gpuyard.api.clusterpolicy.remediation import RemediationMode
from gpuyard.api.gpuremediation.crd import Attempt, Card, RemediationSpec, RemediationStatus
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.maintenance.rollout import WaitReasons
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.domain.cordon import CordonTarget
from gpuyard.kube.objects import GenericObject

OWNER_PREFIX = "remediation/"


@dataclass(frozen=True)
class Remediation:
    """A GPURemediation."""

    name: str
    spec: RemediationSpec
    status: RemediationStatus = field(default_factory=RemediationStatus)

    @property
    def owner(self) -> str:
        """The owner of its work in the Nodes' annotations."""
        return f"{OWNER_PREFIX}{self.name}"

    @property
    def card(self) -> Card:
        return self.status.gpu or self.spec.gpu

    @property
    def open_attempt(self) -> Attempt | None:
        attempts = self.status.attempts
        return attempts[-1] if attempts and not attempts[-1].outcome else None

    def with_status(self, **fields: object) -> "Remediation":
        return Remediation(self.name, self.spec, self.status.model_copy(update=fields))


@dataclass(frozen=True)
class Inputs:
    snapshot: FleetSnapshot
    now: float
    holds: Collection[str] = ()
    """The names of the GPUCordons that remediations own."""
    other_cordons: Mapping[CordonTarget, str] = field(default_factory=dict)
    """The names of the GPUCordons that people have made."""
    recovery_plans: Sequence[GenericObject] = ()
    wait_reasons: WaitReasons = field(default_factory=dict)
    is_blamed_on_workload: Callable[[PhysicalGpuView], bool] = lambda _: False

    @property
    def settings(self) -> Settings:
        return self.snapshot.spec.health.remediation


def is_enabled(snapshot: FleetSnapshot) -> bool:
    mode = snapshot.spec.health.remediation.mode
    return mode is not RemediationMode.OFF and not snapshot.policy_terminating
