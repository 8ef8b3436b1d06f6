"""A small fleet for the planner. A test plays the agents and the maintenance reconciler."""

from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import count

from gpuyard.api.gpuremediation.names import Step
from gpuyard.api.maintenance import VALIDATION_ANNOTATION, MaintenanceStep
from gpuyard.api.timestamps import timestamp
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView, group_by_node
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.config import Installation
from gpuyard.controller.gpuremediation.actions import JobActions
from gpuyard.controller.gpuremediation.breaker import BreakerState
from gpuyard.controller.gpuremediation.holds import wanted_holds
from gpuyard.controller.gpuremediation.inputs import Inputs
from gpuyard.controller.gpuremediation.node_conditions import wanted_conditions
from gpuyard.controller.gpuremediation.planner import plan
from gpuyard.controller.gpuremediation.rollouts import remediation_rollouts
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.domain.cordon import Cordon, cordon_targets
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.node_annotations import (
    ActiveMaintenance,
    MaintenanceOutcome,
    MaintenanceState,
    ValidationRecord,
    to_annotation,
)
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.physicalgpu_status import to_status
from tests.controller.clusterpolicy.builders import spec

SLOTS = ("0000:18:00.0", "0000:2a:00.0")

_fault_ids = count()


@dataclass
class Card:
    node: str
    gpu: Gpu
    faults: list = field(default_factory=list)
    in_use: bool = False
    selected: bool = True
    on_bus: bool = True
    driver_problem: str | None = None
    boot_id: str = "boot-0"

    def fail(self, action="Reset", kind="Xid", since=1e9, **fields):
        entry = {"id": f"f{next(_fault_ids)}", "kind": kind, "action": action, "message": f"it has {kind}"}
        self.faults.append(entry | {"since": timestamp(since)} | fields)

    def change(self, **fields):
        self.gpu = replace(self.gpu, **fields)

    def view(self, cordoned=()):
        states = {
            "Present": self.on_bus,
            "DriverReady": not self.driver_problem,
            "HardwareHealthy": not self.faults,
            "Selected": self.selected,
            "InUse": self.in_use,
            "Cordoned": not set(cordoned).isdisjoint(cordon_targets(self.node, self.gpu)),
        }
        reasons = {"DriverReady": self.driver_problem}
        status = to_status(self.gpu, "CUDA") | {
            "faults": self.faults,
            "nodeInfo": {"bootID": self.boot_id},
            "conditions": [
                {"type": name, "status": str(holds), "reason": reasons.get(name) or "Any"}
                for name, holds in states.items()
            ],
        }
        metadata = {"name": f"{self.node}-{self.gpu.address}", "generation": 1}
        return replace(PhysicalGpuView.from_object({"metadata": metadata, "status": status}), node=self.node)


class Fleet:
    """Each node has two H100s. `card` is the first of `node-0`, and `remediation` is its remediation."""

    def __init__(self, nodes=2, **settings):
        self.settings = {"mode": "auto", "allowReboot": True} | settings
        self.policy = {}
        self.now = 1e9
        self.nodes = {
            name: NodeView(name, {}, True, Decimal(), Decimal(), {}, boot_id="boot-0")
            for name in (f"node-{number}" for number in range(nodes))
        }
        self.cards = [
            Card(
                node,
                Gpu(
                    "nvidia",
                    PciDevice(slot, 0x10DE, 0x2330),
                    uuid=f"GPU-{node}-{index}",
                    serial=f"{node}-{index}",
                ),
            )
            for node in self.nodes
            for index, slot in enumerate(SLOTS)
        ]
        self.card = self.cards[0]
        self.states = {}
        self.remediations = {}
        self.breaker = BreakerState()
        self.inputs = {}
        """Further fields of the planner's `Inputs`."""

    @property
    def remediation(self):
        return self.remediation_of(self.card)

    @property
    def summary(self):
        status = self.remediation.status
        return status.state, status.step, status.reason

    @property
    def outcomes(self):
        return [(attempt.step, attempt.outcome) for attempt in self.remediation.status.attempts]

    @property
    def holds(self):
        return wanted_holds(self.remediations.values())

    def remediation_of(self, card):
        (found,) = (
            one
            for one in self.remediations.values()
            if (one.card.node, one.card.slot) == (card.node, card.gpu.address)
        )
        return found

    def snapshot(self):
        metadata = {"name": "", "creationTimestamp": ""}
        held = [
            Cordon.from_object({"metadata": metadata, "spec": hold.spec}).target
            for hold in self.holds.values()
        ]
        policy = spec(health={"remediation": self.settings}, **self.policy)
        gpus = group_by_node(
            replace(
                view,
                node_info=view.node_info | {"gpuCount": sum(other.node == card.node for other in self.cards)},
            )
            for card in self.cards
            for view in [card.view(held)]
        )
        return FleetSnapshot(policy, Installation("gpuyard", "image"), self.nodes, gpus, self.states)

    def plan_once(self):
        inputs = Inputs(self.snapshot(), self.now, holds=self.holds, **self.inputs)
        self.breaker, self.remediations = plan(list(self.remediations.values()), self.breaker, inputs)

    def settle(self, seconds=1):
        """Let time pass, and plan until nothing changes."""
        self.now += seconds
        for _ in range(4):
            before = self.remediations
            self.plan_once()
            if self.remediations == before:
                return
        raise AssertionError("the planner goes on writing")

    def conditions(self):
        return wanted_conditions(self.snapshot(), self.remediations.values(), halted=self.breaker.is_open)

    def rollouts(self):
        remediations = self.remediations.values()
        actions = JobActions(None, None)
        rollouts = remediation_rollouts(
            self.snapshot(), remediations, actions, self.now, halted=self.breaker.is_open
        )
        return [rollout for rollout in rollouts if rollout.tasks]

    def edit_spec(self, **fields):
        one = self.remediation
        self.remediations[one.name] = replace(one, spec=one.spec.model_copy(update=fields))
        self.settle()

    def change_node(self, name="node-0", **fields):
        self.nodes[name] = replace(self.nodes[name], **fields)

    def reboot(self, *, agent_reports=True):
        self.change_node(boot_id=f"{self.nodes['node-0'].boot_id}+")
        for card in self.cards:
            if card.node == "node-0" and agent_reports:
                card.boot_id = self.nodes["node-0"].boot_id

    def start(self, step):
        """Put the first rollout's node in that step of its maintenance."""
        rollout = self.rollouts()[0]
        ((node, task),) = rollout.tasks.items()
        active = ActiveMaintenance(
            owner=rollout.owner,
            revision=rollout.revision,
            vendor=rollout.vendor,
            step=step,
            started=self.now,
            since=self.now,
            subject=task.subject,
            slots=list(task.slots),
            heals=list(task.heals),
        )
        self.states[node] = MaintenanceState(current=active)
        self.settle()
        return active

    def finish(self, step=MaintenanceStep.VALIDATING, failure=None, *, heals=False, validation="passedGpus"):
        """Run the first rollout until it ends in `step`. `validation` names the list that has its GPU."""
        owner = self.rollouts()[0].owner
        (remediation,) = (one for one in self.remediations.values() if one.owner == owner)
        node = remediation.card.node
        active = self.start(step)
        if remediation.status.step is Step.REBOOT and step.reached(MaintenanceStep.RETURNING):
            self.reboot()
        if heals:
            self.card.faults = []
        token = None
        if step is MaintenanceStep.VALIDATING:
            token = str(self.now)
            record = ValidationRecord.model_validate(
                {"token": token, "time": self.now} | ({validation: active.heals} if validation else {})
            )
            self.change_node(node, annotations={VALIDATION_ANNOTATION: to_annotation(record)})
        outcome = MaintenanceOutcome(revision=active.revision, failure=failure, step=step, validation=token)
        self.states[node] = MaintenanceState(done={owner: outcome})
        self.settle()

    def survive(self):
        self.finish(MaintenanceStep.RETURNING, "the fault is still there")


def faulty(action="Reset", kind="Xid", **settings):
    fleet = Fleet(**settings)
    fleet.card.fail(action, kind)
    fleet.settle()
    return fleet


def marked():
    return faulty("Replace", "RowRemapFailure")
