"""The file in which faults outlive the agent."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpuyard.api.health import FaultKind
from gpuyard.domain.health import HealthFault
from gpuyard.kubeletplugin.health.rules import GpuHealth
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.machine_identity import origin_fields, was_written_here
from gpuyard.kubeletplugin.storage.versioned_json import optional, typed

log = logging.getLogger(__name__)

VERSION = 1
FILE_NAME = "health.json"
# A runtime reads only the .json and .yaml files of its CDI folder.
FALLBACK_NAME = "gpuyard.health"

_LAST_TIME = 2**35


@dataclass(frozen=True)
class StoredHealth:
    """Both are by PCI address."""

    slots: Mapping[str, GpuHealth] = field(default_factory=dict)
    unconfirmed: Mapping[str, GpuHealth] = field(default_factory=dict)
    """Records that may be another machine's. Each counts once its card shows up in its slot."""


class HealthStore:
    """While the state folder cannot be written, a copy is kept in the CDI folder.

    That folder is normally in memory, so it has room when the disk has none. A reboot empties it, and also
    ends every fault that no check could find again.
    """

    def __init__(self, state_dir: Path, cdi_dir: Path, node: str, machine: Collection[str]) -> None:
        self.path = state_dir / FILE_NAME
        self._fallback = cdi_dir / FALLBACK_NAME
        self._node = node
        self._machine = machine

    def read(self) -> StoredHealth:
        copy = read(self._fallback, self._node, self._machine)
        return copy or read(self.path, self._node, self._machine) or StoredHealth()

    def write(self, contents: StoredHealth) -> None:
        document = _document(self._node, self._machine, contents)
        if self._fallback.exists():  # It is read first, so a kill must not leave it the older of the two.
            self._write_fallback(document)
        try:
            versioned_json.write(self.path, VERSION, document, reserve=True)
        except OSError:
            self._write_fallback(document)
            raise
        self._fallback.unlink(missing_ok=True)

    def _write_fallback(self, document: Mapping[str, object]) -> None:
        with suppress(OSError):  # The state folder's error is the one to report.
            versioned_json.write_volatile(self._fallback, VERSION, document)


def read(path: Path, node: str, machine: Collection[str] = ()) -> StoredHealth | None:
    """None if there is no file that can be used."""
    try:
        if (document := versioned_json.read(path, VERSION)) is None:
            return None
        slots, unconfirmed = _records(document.get("slots")), _records(document.get("unconfirmed", {}))
        # An earlier release stored no machine IDs, but each fault has the ID of its boot.
        boots = {fault.epoch.partition("/")[0] for record in slots.values() for fault in record.faults}
        if was_written_here(document, node, machine) or not boots.isdisjoint(machine):
            return StoredHealth(slots, unconfirmed)
        return StoredHealth(
            {}, unconfirmed | {slot: record for slot, record in slots.items() if record.gpu_id}
        )
    except (versioned_json.UnreadableFileError, ValueError) as error:
        log.warning(
            "%s cannot be used: %s; it is kept as %s", path, error, versioned_json.set_aside(path).name
        )
        return None


def _document(node: str, machine: Collection[str], contents: StoredHealth) -> dict[str, object]:
    unconfirmed = {"unconfirmed": _stored(contents.unconfirmed)} if contents.unconfirmed else {}
    return {**origin_fields(node, machine), "slots": _stored(contents.slots), **unconfirmed}


def _stored(records: Mapping[str, GpuHealth]) -> dict[str, object]:
    return {
        slot: {
            "card": record.gpu_id,
            "faults": [
                {key: value for key, value in vars(fault).items() if value or key != "device"}
                for fault in record.faults
            ],
            "accepted": record.accepted,
            "awaitsRecovery": record.awaits_recovery,
            "wasLost": record.was_lost,
            "linkErrorsAt": record.link_errors_at,
            "xids": record.xids,
            "clearedAt": record.cleared_at,
            **({"vendor": record.vendor} if record.vendor else {}),
        }
        for slot, record in records.items()
    }


def _records(slots: object) -> dict[str, GpuHealth]:
    return {slot: _record(typed(fields, dict)) for slot, fields in typed(slots, dict).items()}


def _record(own: dict[str, object]) -> GpuHealth:
    return GpuHealth(
        gpu_id=optional(own.get("card"), str),
        faults=tuple(_fault(typed(fault, dict)) for fault in typed(own.get("faults", []), list)),
        accepted={kind: _number(level) for kind, level in typed(own.get("accepted", {}), dict).items()},
        awaits_recovery=typed(own.get("awaitsRecovery", False), bool),
        was_lost=typed(own.get("wasLost", False), bool),
        link_errors_at=_number(own.get("linkErrorsAt", 0)),
        xids={int(xid): typed(count, int) for xid, count in typed(own.get("xids", {}), dict).items()},
        cleared_at=_number(own.get("clearedAt", 0)),
        vendor=optional(own.get("vendor"), str),
    )


def _fault(fault: dict[str, object]) -> HealthFault:
    id_, kind, message, epoch = (typed(fault.get(key), str) for key in ("id", "kind", "message", "epoch"))
    since = min(_number(fault.get("since")), _LAST_TIME)
    xid, device = optional(fault.get("xid"), int), optional(fault.get("device"), str)
    return HealthFault(id_, FaultKind(kind), message, since, epoch, xid, device)


def _number(value: object) -> float:
    if not (isinstance(value, int | float) and 0 <= value < 2**64):
        raise versioned_json.UnreadableFileError(f"it has {value!r:.40} where a number belongs")
    return value
