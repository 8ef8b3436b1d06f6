"""The GPUCordons with which remediations hold their GPUs out of service."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuyard.api.gpuremediation.crd import Card
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.gpuremediation.cards import LocatedGpu
from gpuyard.controller.gpuremediation.inputs import Inputs, Remediation
from gpuyard.domain.digest import digest
from gpuyard.kube.conditions import is_condition_true

_REASON = "held for remediation; see `kubectl gpu remediation list`"


class Hold(NamedTuple):
    remediation: str
    spec: Json
    """The spec of the GPUCordon."""


def wanted_holds(remediations: Iterable[Remediation]) -> dict[str, Hold]:
    """Return the GPUCordons that should exist, by name."""
    return {
        _hold_name(remediation): Hold(remediation.name, _target(remediation.card) | {"reason": _REASON})
        for remediation in remediations
        if remediation.status.held
    }


def is_hold_in_effect(remediation: Remediation, found: LocatedGpu, inputs: Inputs) -> bool:
    """The agent cannot confirm the hold of a GPU that is too dead to be identified, and does not offer it."""
    if _hold_name(remediation) not in inputs.holds:
        return False
    card = remediation.card
    is_identified = (card.uuid or card.serial) in (None, found.gpu.uuid or found.gpu.serial)
    return not is_identified or is_condition_true(found.view.item, ConditionType.CORDONED)


def _hold_name(remediation: Remediation) -> str:
    """The name changes with the target, so that a new hold can be made before the old one is deleted."""
    return f"remediation-{digest(remediation.name, _target(remediation.card))}"


def _target(card: Card) -> Json:
    if card.uuid:
        return {"uuid": card.uuid}
    return {"serial": card.serial} if card.serial else {"node": card.node, "slot": card.slot}
