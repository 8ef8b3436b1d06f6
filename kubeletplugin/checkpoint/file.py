"""The checkpoint file: every claim that is prepared on this node."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpuyard.domain.device_config import VfioNodes
from gpuyard.kubeletplugin.allocations import ClaimKey, PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.cdi.device_metadata import is_pod_claim_name, is_request
from gpuyard.kubeletplugin.cdi.specs import is_valid_name
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.versioned_json import optional, typed

VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    claims: Mapping[ClaimKey, PreparedClaim]
    extra: Mapping[str, object] = field(default_factory=dict)


def load(path: Path) -> Checkpoint | None:
    """None if there is no file. Raises stored.Unreadable."""
    document = versioned_json.read(path, VERSION)
    if document is None:
        return None
    holds = [_hold(claim) for claim in typed(document.pop("claims", None), list)]
    return Checkpoint({hold.key: hold for hold in holds}, document)


def save(path: Path, checkpoint: Checkpoint) -> None:
    claims = [
        {
            **hold.extra,
            "driver": hold.driver,
            "uid": hold.uid,
            "namespace": hold.namespace,
            "name": hold.name,
            **({"podClaimName": hold.pod_claim_name} if hold.pod_claim_name else {}),
            "devices": list(map(_stored, hold.devices)),
        }
        for hold in checkpoint.claims.values()
    ]
    versioned_json.write(path, VERSION, {**checkpoint.extra, "claims": claims})


def _stored(device: PreparedDevice) -> dict[str, object]:
    rare = {
        "shared": device.shared or None,
        "mps": device.mps,
        "vfio": int(device.vfio) or None,
        "portion": device.portion,
        "request": device.request,
    }
    usual = {"name": device.name, "admin": device.admin, "uuid": device.uuid}
    return {**device.extra, **usual, **{key: value for key, value in rare.items() if value is not None}}


def _hold(claim: object) -> PreparedClaim:
    fields = typed(claim, dict)
    return PreparedClaim(
        driver=_name(fields.pop("driver", None)),
        uid=_name(fields.pop("uid", None)),
        namespace=optional(fields.pop("namespace", None), str),
        name=optional(fields.pop("name", None), str),
        devices=tuple(_device(device) for device in typed(fields.pop("devices", None), list)),
        pod_claim_name=_path_part(fields.pop("podClaimName", None), is_pod_claim_name),
        extra=fields,
    )


def _device(device: object) -> PreparedDevice:
    fields = typed(device, dict)
    return PreparedDevice(
        name=_name(fields.pop("name", None)),
        admin=typed(fields.pop("admin", None), bool),
        uuid=optional(fields.pop("uuid", None), str),
        shared=typed(fields.pop("shared", False), bool),
        mps=optional(fields.pop("mps", None), int),
        vfio=VfioNodes(typed(fields.pop("vfio", 0), int) & 0xF),
        portion=optional(fields.pop("portion", None), float),
        request=_path_part(fields.pop("request", None), is_request),
        extra=fields,
    )


def _path_part(value: object, is_valid: Callable[[str], bool]) -> str | None:
    if (text := optional(value, str)) is not None and not is_valid(text):
        raise versioned_json.UnreadableFileError(f"it has {text!r:.40} where a name belongs")
    return text


def _name(value: object) -> str:
    if not is_valid_name(name := typed(value, str)):
        raise versioned_json.UnreadableFileError(f"it has {name!r:.40} where a name belongs")
    return name
