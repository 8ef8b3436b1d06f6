"""Kubernetes' device metadata files (KEP-5304), from which KubeVirt learns a device's PCI address.

A claim has one file for each request. The file is mounted with each of that request's CDI devices. It has no
CDI device of its own, because after a rollback an earlier release could not serve that device's name.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuyard.api.names import DOMAIN, STANDARD_DOMAIN
from gpuyard.domain import attributes
from gpuyard.domain.container_edits import Mount
from gpuyard.domain.gpu import Gpu
from gpuyard.kubeletplugin.allocations import ClaimKey, PreparedClaim
from gpuyard.kubeletplugin.storage.atomic import replace_file
from gpuyard.vendors.hardware.host import list_names

FOLDER = "device-metadata"
CONTAINER_FOLDER = "/var/run/kubernetes.io/dra-device-attributes"

_BY_NAME = "resourceclaims"
_FROM_TEMPLATE = "resourceclaimtemplates"
_DNS_LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_REQUEST = re.compile(f"{_DNS_LABEL}(?:/{_DNS_LABEL})?")
_CONTAINER_PATH = re.compile(rf"{re.escape(CONTAINER_FOLDER)}/({_BY_NAME}|{_FROM_TEMPLATE})/([a-z0-9.-]+)/.*")
# A running container keeps the file that it started with, so it has only attributes that cannot change.
_ATTRIBUTES = (
    *(f"{STANDARD_DOMAIN}/{name}" for name in ("pciBusID", "pcieRoot", "numaNode")),
    *(f"{DOMAIN}/{name}" for name in ("vendor", "model", "serial", "pciDeviceID")),
)

MetadataFiles = Mapping[str, bytes]
"""The content of each of a claim's files, by file name."""


@dataclass(frozen=True)
class MountedRequest:
    """What a file's mount says about its claim. A lost checkpoint is rebuilt from this."""

    request: str
    claim_name: str | None = None
    pod_claim_name: str | None = None


def is_request(text: str) -> bool:
    return _REQUEST.fullmatch(text) is not None


def is_pod_claim_name(text: str) -> bool:
    return re.fullmatch(_DNS_LABEL, text) is not None


def render(claim: PreparedClaim, gpus: Sequence[Gpu], pool: str) -> MetadataFiles:
    devices_by_request: dict[str, list[object]] = {}
    for device, gpu in zip(claim.devices, gpus, strict=True):
        if device.request:
            known = attributes.common_attributes(gpu)
            encoded = attributes.encode({name: known[name] for name in _ATTRIBUTES})
            entry = {"driver": claim.driver, "pool": pool, "name": device.name, "attributes": encoded}
            devices_by_request.setdefault(device.request, []).append(entry)
    return {
        _file_name(claim.key, request): _file_content(claim, request, devices)
        for request, devices in devices_by_request.items()
    }


def mounts(folder: Path, claim: PreparedClaim, device_name: str) -> tuple[Mount, ...]:
    """Return a device's mounts. Two requests that share a device have one CDI device, with both files."""
    if claim.pod_claim_name:
        claim_folder = f"{CONTAINER_FOLDER}/{_FROM_TEMPLATE}/{claim.pod_claim_name}"
    elif claim.name:
        claim_folder = f"{CONTAINER_FOLDER}/{_BY_NAME}/{claim.name}"
    else:
        return ()
    requests = [device.request for device in claim.devices if device.name == device_name and device.request]
    return tuple(
        Mount(
            f"{folder}/{_file_name(claim.key, request)}",
            f"{claim_folder}/{_main_request(request)}/{claim.driver}-metadata.json",
        )
        for request in dict.fromkeys(requests)
    )


def read_mount(key: ClaimKey, mount: Mount) -> MountedRequest | None:
    """Parse a mount that `mounts` made. Return None for any other mount."""
    request = Path(mount.host_path).stem.removeprefix(_prefix(key)).replace("_", "/")
    match = _CONTAINER_PATH.fullmatch(mount.container_path)
    if not (match and is_request(request)):
        return None
    folder, name = match.groups()
    if folder == _BY_NAME:
        return MountedRequest(request, claim_name=name)
    return MountedRequest(request, pod_claim_name=name) if is_pod_claim_name(name) else None


class MetadataFolder:
    """The files on the node. Use it with the checkpoint's lock held."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / FOLDER

    def write(self, files: MetadataFiles) -> None:
        # No sync is needed: after a reboot the kubelet prepares every claim again.
        for name, content in files.items():
            replace_file(f"{self._folder}/{name}", content, mode=0o644)

    def write_missing(self, files: MetadataFiles) -> None:
        """An existing file is kept, since it may have details that a rebuilt checkpoint lacks."""
        self.write({name: content for name, content in files.items() if not (self._folder / name).is_file()})

    def keep_only(self, keys: Collection[ClaimKey]) -> None:
        prefixes = tuple(map(_prefix, keys))
        for name in list_names(self._folder):
            if not name.startswith(prefixes):
                # A file that stays does no harm, and must not keep a pod from ending.
                with suppress(OSError):
                    (self._folder / name).unlink()


def _file_content(claim: PreparedClaim, request: str, devices: Sequence[object]) -> bytes:
    """A reader takes the first object whose version it knows, so the newest version comes first."""
    metadata = {"name": claim.name, "namespace": claim.namespace, "uid": claim.uid, "generation": 1}
    common: dict[str, object] = {
        "kind": "DeviceMetadata",
        "metadata": {field: value for field, value in metadata.items() if value},
    }
    if claim.pod_claim_name:
        common["podClaimName"] = claim.pod_claim_name
    # The format names a subrequest as `request/subrequest`. But KubeVirt, which reads only v1alpha1, looks
    # for the name that the virtual machine has, and could otherwise use no device from a `firstAvailable`.
    request_names = {"v1beta1": request, "v1alpha1": _main_request(request)}
    objects = (
        {
            "apiVersion": f"metadata.resource.k8s.io/{version}",
            **common,
            "requests": [{"name": name, "devices": devices}],
        }
        for version, name in request_names.items()
    )
    return "".join(f"{json.dumps(item)}\n" for item in objects).encode()


def _main_request(request: str) -> str:
    return request.partition("/")[0]


def _file_name(key: ClaimKey, request: str) -> str:
    return f"{_prefix(key)}{request.replace('/', '_')}.json"


def _prefix(key: ClaimKey) -> str:
    driver, uid = key
    return f"{driver}_{uid}_"
