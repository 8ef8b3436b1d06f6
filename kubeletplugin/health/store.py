"""Reads and writes `health.json`, the file in which faults outlive the agent."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gpuyard.api.health import Action, FaultKind
from gpuyard.domain.health import HealthFault
from gpuyard.domain.repair_advice import usual_action
from gpuyard.kubeletplugin.health.gpu_health import GpuHealth
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.machine_identity import origin_fields, was_written_here
from gpuyard.kubeletplugin.storage.versioned_json import number, optional, typed

VERSION = 1
FILE_NAME = "health.json"
# A container runtime reads only the .json and .yaml files of the CDI folder, so it ignores this one.
FALLBACK_NAME = "gpuyard.health"

_MAX_TIME = 2**35
_OPTIONAL_FIELDS = ("device", "evidence", "origin", "expires")


@dataclass(frozen=True)
class StoredHealth:
    """Both mappings are by PCI address."""

    slots: Mapping[str, GpuHealth] = field(default_factory=dict)
    unconfirmed: Mapping[str, GpuHealth] = field(default_factory=dict)
    """Records that may be another machine's. Each counts once its GPU shows up in its slot."""


class HealthStore:
    """While the state folder cannot be written, a fallback copy is kept in the CDI folder.

    That folder is normally in memory, so it has room when the disk has none. A reboot empties it, but a
    reboot also ends every fault that no check could find again.
    """

    def __init__(self, state_dir: Path, cdi_dir: Path, node: str, machine_ids: Collection[str]) -> None:
        self.path = state_dir / FILE_NAME
        self._fallback = cdi_dir / FALLBACK_NAME
        self._node = node
        self._machine_ids = machine_ids

    def read(self) -> StoredHealth:
        fallback = versioned_json.load(self._fallback, VERSION, self._decode)
        return fallback or versioned_json.load(self.path, VERSION, self._decode) or StoredHealth()

    def write(self, contents: StoredHealth) -> None:
        document = {**origin_fields(self._node, self._machine_ids), "slots": _encode_slots(contents.slots)}
        if contents.unconfirmed:
            document["unconfirmed"] = _encode_slots(contents.unconfirmed)
        # The fallback copy is read first, so a kill must never leave it the older of the two.
        if self._fallback.exists():
            self._write_fallback(document)
        try:
            versioned_json.write(self.path, VERSION, document, reserve=True)
        except OSError:
            self._write_fallback(document)
            raise
        self._fallback.unlink(missing_ok=True)

    def _decode(self, document: dict[str, object]) -> StoredHealth:
        slots = _decode_slots(document.get("slots"))
        unconfirmed = _decode_slots(document.get("unconfirmed", {}))
        # An earlier release stored no machine IDs, but each fault has the ID of its boot.
        boot_ids = {fault.epoch.partition("/")[0] for health in slots.values() for fault in health.faults}
        if was_written_here(document, self._node, self._machine_ids) or not boot_ids.isdisjoint(
            self._machine_ids
        ):
            return StoredHealth(slots, unconfirmed)
        identified = {address: health for address, health in slots.items() if health.gpu_id}
        return StoredHealth({}, unconfirmed | identified)

    def _write_fallback(self, document: Mapping[str, object]) -> None:
        with suppress(OSError):  # The state folder's error is the one to report.
            versioned_json.write_volatile(self._fallback, VERSION, document)


def _encode_slots(slots: Mapping[str, GpuHealth]) -> dict[str, object]:
    return {address: _encode_health(health) for address, health in slots.items()}


def _encode_health(health: GpuHealth) -> dict[str, object]:
    fields: dict[str, object] = {
        "card": health.gpu_id,
        "faults": list(map(_encode_fault, health.faults)),
        "accepted": health.accepted,
        "awaitsRecovery": health.awaits_recovery,
        "wasLost": health.was_lost,
        "linkErrorsAt": health.link_errors_at,
        "xids": health.xids,
        "clearedAt": health.cleared_at,
    }
    if health.vendor:
        fields["vendor"] = health.vendor
    if health.warnings:
        fields["warnings"] = list(map(_encode_fault, health.warnings))
    if health.baselines:
        fields["baselines"] = health.baselines
    return fields


def _encode_fault(fault: HealthFault) -> dict[str, object]:
    fields = {name: value for name, value in asdict(fault).items() if value or name not in _OPTIONAL_FIELDS}
    if fault.action is usual_action(fault.kind):
        del fields["action"]
    return fields


def _decode_slots(slots: object) -> dict[str, GpuHealth]:
    return {address: _decode_health(typed(fields, dict)) for address, fields in typed(slots, dict).items()}


def _decode_health(fields: dict[str, object]) -> GpuHealth:
    return GpuHealth(
        gpu_id=optional(fields.get("card"), str),
        faults=tuple(_decode_fault(typed(fault, dict)) for fault in typed(fields.get("faults", []), list)),
        accepted={kind: number(level) for kind, level in typed(fields.get("accepted", {}), dict).items()},
        awaits_recovery=typed(fields.get("awaitsRecovery", False), bool),
        was_lost=typed(fields.get("wasLost", False), bool),
        link_errors_at=number(fields.get("linkErrorsAt", 0)),
        xids={int(xid): typed(count, int) for xid, count in typed(fields.get("xids", {}), dict).items()},
        cleared_at=number(fields.get("clearedAt", 0)),
        vendor=optional(fields.get("vendor"), str),
        warnings=tuple(
            _decode_fault(typed(entry, dict)) for entry in typed(fields.get("warnings", []), list)
        ),
        baselines={name: number(level) for name, level in typed(fields.get("baselines", {}), dict).items()},
    )


def _decode_fault(fields: dict[str, object]) -> HealthFault:
    kind = FaultKind(typed(fields.get("kind"), str))
    return HealthFault(
        id=typed(fields.get("id"), str),
        kind=kind,
        message=typed(fields.get("message"), str),
        since=min(number(fields.get("since")), _MAX_TIME),
        epoch=typed(fields.get("epoch"), str),
        xid=optional(fields.get("xid"), int),
        device=optional(fields.get("device"), str),
        action=Action(typed(fields.get("action", usual_action(kind).value), str)),
        evidence=typed(fields.get("evidence", ""), str),
        expires=number(fields.get("expires", 0)),
    )
