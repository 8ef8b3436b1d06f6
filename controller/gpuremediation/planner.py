"""Decides what becomes of every GPURemediation, and of the circuit breaker."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from gpuyard.api.gpuhealthrecord.names import record_name
from gpuyard.api.gpuremediation.crd import RemediationSpec
from gpuyard.api.gpuremediation.names import State
from gpuyard.controller.gpuremediation import attempts, breaker
from gpuyard.controller.gpuremediation.breaker import BreakerState
from gpuyard.controller.gpuremediation.cards import CardIndex, LocatedGpu, identify, located
from gpuyard.controller.gpuremediation.failed_validations import failed_slots, failed_validation
from gpuyard.controller.gpuremediation.inputs import Inputs, Remediation, is_enabled
from gpuyard.controller.gpuremediation.scheduling import in_progress, scheduled
from gpuyard.controller.gpuremediation.tracking import has_needed_repair, tracked
from gpuyard.controller.maintenance.recovery_plans import recovering_plan
from gpuyard.domain.digest import digest

MAX_OPEN = 500
"""The most GPUs that wait for a repair at a time, and the most that wait for anything else."""


class Plan(NamedTuple):
    breaker: BreakerState
    """Store this first, so that no attempt is on record which it forbids."""
    remediations: dict[str, Remediation]
    """Those that should exist, by name."""


class _Tracked(NamedTuple):
    remediation: Remediation
    found: LocatedGpu | None


def plan(stored: Collection[Remediation], state: BreakerState, inputs: Inputs) -> Plan:
    if not is_enabled(inputs.snapshot):
        return Plan(state, {one.name: one for one in _finishing(stored, inputs)})
    existing, new = _track(stored, inputs)
    state = breaker.next_state(state, (one.remediation for one in (*existing, *new)), inputs)
    remediations = {}
    for remediation, found in existing if state.is_open else [*existing, *_within_limit(existing, new)]:
        remediations[remediation.name] = (
            scheduled(remediation, found, inputs, halted=state.is_open) if found else remediation
        )
    return Plan(state, remediations)


def _finishing(stored: Collection[Remediation], inputs: Inputs) -> Iterator[Remediation]:
    """Yield the remediations that go on although the mode is off.

    A reset or a reboot is seen through. A marked card stays held, since it may be bad without having a fault.
    """
    for remediation in stored:
        is_released = remediation.spec.release not in (None, remediation.status.observed_release)
        if remediation.status.state is State.MARKED:
            if not (is_released or inputs.snapshot.policy_terminating):
                yield remediation
            continue
        active = attempts.running(remediation, inputs.snapshot)
        is_overdue = attempts.is_node_overdue(active, inputs.snapshot, remediation.card.node, inputs.now)
        if active and attempts.is_committed(active) and not is_overdue:
            yield in_progress(remediation, active, inputs)


def _track(stored: Collection[Remediation], inputs: Inputs) -> tuple[list[_Tracked], list[_Tracked]]:
    """Return the stored remediations that are still needed, and one for each other GPU that is bad."""
    snapshot = inputs.snapshot
    views = (view for views in snapshot.gpus_by_node.values() for view in views if view.reported_faults)
    failed = [
        found
        for found in located(snapshot, failed_slots(snapshot))
        if not found.faults and failed_validation(found, inputs.now)
    ]
    candidates = [*located(snapshot, views), *failed]
    faulty = [(found, identify(snapshot, found)) for found in candidates if found.is_selected]
    # The GPU in a remediation's slot may have come to show its UUID or its serial.
    in_slots = [
        identify(snapshot, found)
        for one in stored
        for found in located(snapshot, snapshot.gpus_at(one.card.node, [one.card.slot]))
    ]
    index = CardIndex(snapshot, [*(one.card for one in stored), *in_slots, *(card for _, card in faulty)])

    covered: set[str] = set()
    existing = []
    for remediation in sorted(stored, key=_precedence):
        found = index.locate(remediation.card)
        # A card that was known only by its slot can turn out to have a remediation already.
        if found and found.view.name in covered:
            continue
        if found:
            covered.add(found.view.name)
        if updated := tracked(remediation, found, inputs):
            if updated.card != remediation.card and index.is_contested(updated.card):
                updated = updated.with_status(gpu=remediation.card)
            existing.append(_Tracked(updated, found if found and found.is_selected else None))

    names = {one.name for one in stored}
    new = []
    for found, card in faulty:
        present = index.locate(card)
        has_left = present and present.view.name != found.view.name
        if found.view.name in covered or has_left or recovering_plan(inputs.recovery_plans, found.view):
            continue
        # A hold follows the card's identity, so one node's false report would hit another node's GPU.
        if index.is_contested(card):
            continue
        name = record_name(card.uuid, card.serial, card.node, card.slot)
        while name in names:
            name = f"{name[:200].rstrip('-.')}-{digest(name)}"
        names.add(name)
        if created := tracked(Remediation(name, RemediationSpec(gpu=card)), found, inputs):
            new.append(_Tracked(created, found))
    return existing, new


def _precedence(remediation: Remediation) -> tuple[bool, bool, str]:
    return remediation.status.state is not State.MARKED, not remediation.status.held, remediation.name


def _within_limit(existing: Collection[_Tracked], new: Collection[_Tracked]) -> Iterator[_Tracked]:
    """A GPU beyond the limit stays out of service for its fault, and gets its turn later."""
    counts = Counter(
        has_needed_repair(remediation)
        for remediation, _ in existing
        if not (remediation.status.state.has_ended or remediation.status.state is State.MARKED)
    )
    for one in new:
        needs_repair = has_needed_repair(one.remediation)
        counts[needs_repair] += 1
        if counts[needs_repair] <= MAX_OPEN:
            yield one
