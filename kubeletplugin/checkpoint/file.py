"""The format of the checkpoint file, which lists every claim that is prepared on this node."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpuyard.domain.device_config import VfioNodes
from gpuyard.kubeletplugin.allocations import ClaimKey, PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.cdi.device_metadata import is_pod_claim_name, is_request
from gpuyard.kubeletplugin.cdi.specs import is_valid_name
from gpuyard.kubeletplugin.storage import versioned_json
from gpuyard.kubeletplugin.storage.versioned_json import optional, typed

VERSION = 1

_VFIO_FLAGS = 0xF


@dataclass(frozen=True)
class Checkpoint:
    claims: Mapping[ClaimKey, PreparedClaim]
    extra: Mapping[str, object] = field(default_factory=dict)
    """Fields that a later release stored. They are kept, so that a rollback loses nothing."""


def load(path: Path) -> Checkpoint | None:
    """Return None if there is no file, and raise UnreadableFileError if it is damaged."""
    document = versioned_json.read(path, VERSION)
    if document is None:
        return None
    claims = [_decode_claim(claim) for claim in typed(document.pop("claims", None), list)]
    return Checkpoint({claim.key: claim for claim in claims}, document)


def save(path: Path, checkpoint: Checkpoint) -> None:
    claims = list(map(_encode_claim, checkpoint.claims.values()))
    versioned_json.write(path, VERSION, {**checkpoint.extra, "claims": claims})


def _encode_claim(claim: PreparedClaim) -> dict[str, object]:
    fields = {
        **claim.extra,
        "driver": claim.driver,
        "uid": claim.uid,
        "namespace": claim.namespace,
        "name": claim.name,
    }
    if claim.pod_claim_name:
        fields["podClaimName"] = claim.pod_claim_name
    fields["devices"] = list(map(_encode_device, claim.devices))
    return fields


def _decode_claim(stored: object) -> PreparedClaim:
    fields = typed(stored, dict)
    return PreparedClaim(
        driver=versioned_json.name(fields.pop("driver", None), is_valid_name),
        uid=versioned_json.name(fields.pop("uid", None), is_valid_name),
        namespace=optional(fields.pop("namespace", None), str),
        name=optional(fields.pop("name", None), str),
        devices=tuple(_decode_device(device) for device in typed(fields.pop("devices", None), list)),
        pod_claim_name=versioned_json.optional_name(fields.pop("podClaimName", None), is_pod_claim_name),
        extra=fields,
    )


def _encode_device(device: PreparedDevice) -> dict[str, object]:
    always = {"name": device.name, "admin": device.admin, "uuid": device.uuid}
    if_set = {
        "shared": device.shared or None,
        "mps": device.mps,
        "vfio": int(device.vfio) or None,
        "portion": device.portion,
        "request": device.request,
    }
    return {**device.extra, **always, **{key: value for key, value in if_set.items() if value is not None}}


def _decode_device(stored: object) -> PreparedDevice:
    fields = typed(stored, dict)
    return PreparedDevice(
        name=versioned_json.name(fields.pop("name", None), is_valid_name),
        admin=typed(fields.pop("admin", None), bool),
        uuid=optional(fields.pop("uuid", None), str),
        shared=typed(fields.pop("shared", False), bool),
        mps=optional(fields.pop("mps", None), int),
        vfio=VfioNodes(typed(fields.pop("vfio", 0), int) & _VFIO_FLAGS),
        portion=optional(fields.pop("portion", None), float),
        request=versioned_json.optional_name(fields.pop("request", None), is_request),
        extra=fields,
    )
