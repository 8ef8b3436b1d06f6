"""Resets the GPUs whose change of MIG mode waits for that, where the policy allows it."""

from functools import partial

from gpuyard.api.lifecycle.names import Step, digest
from gpuyard.api.lifecycle.record import Current
from gpuyard.api.partitions import planner
from gpuyard.api.physical.names import ConditionType
from gpuyard.controller.inventory.slots import Slot
from gpuyard.controller.lifecycle import pods
from gpuyard.controller.lifecycle.jobs import Jobs, job_name
from gpuyard.controller.lifecycle.work import Manner, Removal, Rollout, Task, View, addresses
from gpuyard.kube.conditions import conditions
from gpuyard.vendors.nvidia.readings import VENDOR

_SECONDS = 600


def rollouts(view: View, jobs: Jobs) -> list[Rollout]:
    """One for each node. A reset that has failed is tried again only for another layout."""
    found = []
    for node in view.slots if view.spec.nvidia.reset_for_mig_mode else ():
        owner, pending = f"mig-mode/{node}", list(filter(_is_pending, view.cards(node, VENDOR)))
        revision, slots = digest(sorted((slot.name, slot.layout) for slot in pending)), addresses(pending)
        if (current := view.current(node, owner)) and current.step.reached(Step.RELEASING):
            revision, slots = current.revision, current.slots
        failed = (outcome := view.record(node).outcome(owner, revision)) and outcome.failure
        if slots:
            tasks = {} if failed else {node: Task(slots)}
            manner, act = Manner(removal=Removal(_SECONDS), returning_seconds=60), partial(_reset, view, jobs)
            found.append(Rollout(owner, revision, VENDOR, manner, tasks, act, flaw=_unchanged))
    return found


def _is_pending(slot: Slot) -> bool:
    reason = conditions(slot.item).get(ConditionType.CONFIGURED, {}).get("reason")
    return bool(slot.layout[0]) and reason == planner.Step.MODE_CHANGE_PENDING


def _unchanged(slot: Slot, current: Current) -> str | None:
    own = slot.gpu and slot.gpu.address in current.slots
    return "its MIG mode still waits, and needs a reboot" if own and _is_pending(slot) else None


async def _reset(view: View, jobs: Jobs, node: str, current: Current) -> str | None:
    pod = pods.base(view) | pods.nvidia_reset(view, current.slots)
    return await jobs.run(job_name(f"mig-mode-{node}", current.started), current.owner, node, pod, _SECONDS)
