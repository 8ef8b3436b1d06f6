"""The file in which faults outlive the agent."""

import logging
from collections.abc import Mapping
from pathlib import Path

from gpuyard.api.health import Fault, FaultKind
from gpuyard.kubeletplugin import stored
from gpuyard.kubeletplugin.health.judge import Record
from gpuyard.kubeletplugin.stored import optional, typed

log = logging.getLogger(__name__)

VERSION = 1
FILE_NAME = "health.json"

_LAST_TIME = 2**35


def load(path: Path, node: str) -> dict[str, Record]:
    """By PCI address."""
    try:
        document = stored.read(path, VERSION) or {"slots": {}}
        if document.get("node", node) != node:  # It came with a disk image.
            return {}
        return {slot: _record(typed(own, dict)) for slot, own in typed(document.get("slots"), dict).items()}
    except (stored.Unreadable, ValueError) as error:
        log.warning("%s cannot be used: %s; it is kept as %s", path, error, stored.set_aside(path).name)
        return {}


def save(path: Path, node: str, records: Mapping[str, Record]) -> None:
    slots = {
        slot: {
            "card": record.card,
            "faults": [vars(fault) for fault in record.faults],
            "accepted": record.accepted,
            "awaitsRecovery": record.awaits_recovery,
            "wasLost": record.was_lost,
            "linkErrorsAt": record.link_errors_at,
            "xids": record.xids,
            "clearedAt": record.cleared_at,
        }
        for slot, record in records.items()
    }
    stored.write(path, VERSION, {"node": node, "slots": slots})


def _record(own: dict[str, object]) -> Record:
    return Record(
        card=optional(own.get("card"), str),
        faults=tuple(_fault(typed(fault, dict)) for fault in typed(own.get("faults", []), list)),
        accepted={kind: _number(level) for kind, level in typed(own.get("accepted", {}), dict).items()},
        awaits_recovery=typed(own.get("awaitsRecovery", False), bool),
        was_lost=typed(own.get("wasLost", False), bool),
        link_errors_at=_number(own.get("linkErrorsAt", 0)),
        xids={int(xid): typed(count, int) for xid, count in typed(own.get("xids", {}), dict).items()},
        cleared_at=_number(own.get("clearedAt", 0)),
    )


def _fault(fault: dict[str, object]) -> Fault:
    id_, kind, message, epoch = (typed(fault.get(key), str) for key in ("id", "kind", "message", "epoch"))
    since = min(_number(fault.get("since")), _LAST_TIME)
    return Fault(id_, FaultKind(kind), message, since, epoch, optional(fault.get("xid"), int))


def _number(value: object) -> float:
    if not (isinstance(value, int | float) and 0 <= value < 2**64):
        raise stored.Unreadable(f"it has {value!r:.40} where a number belongs")
    return value
