"""Kubernetes' device metadata files (KEP-5304), from which KubeVirt learns a device's PCI address.

A claim has one file for each request. It is mounted with each of that request's CDI devices, and has no CDI
device of its own: a release that knows nothing of these files could not serve such a name after a rollback.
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

_BY_NAME, _FROM_TEMPLATE = "resourceclaims", "resourceclaimtemplates"
_DNS_LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_REQUEST = re.compile(f"{_DNS_LABEL}(?:/{_DNS_LABEL})?")
_CONTAINER_PATH = re.compile(rf"{re.escape(CONTAINER_FOLDER)}/({_BY_NAME}|{_FROM_TEMPLATE})/([a-z0-9.-]+)/.*")
# A running container keeps the file that it started with, so only what cannot change under a claim is in it.
_ATTRIBUTES = (
    *(f"{STANDARD_DOMAIN}/{name}" for name in ("pciBusID", "pcieRoot", "numaNode")),
    *(f"{DOMAIN}/{name}" for name in ("vendor", "model", "serial", "pciDeviceID")),
)

MetadataFiles = Mapping[str, bytes]
"""The content of each of a claim's files, by its name."""


@dataclass(frozen=True)
class MountedRequest:
    """What a file's mount says about the claim, from which a lost checkpoint is rebuilt."""

    request: str
    claim_name: str | None = None
    pod_claim_name: str | None = None


def is_request(text: str) -> bool:
    return _REQUEST.fullmatch(text) is not None


def is_pod_claim_name(text: str) -> bool:
    return re.fullmatch(_DNS_LABEL, text) is not None


def render(hold: PreparedClaim, gpus: Sequence[Gpu], pool: str) -> MetadataFiles:
    requests: dict[str, list[object]] = {}
    for device, gpu in zip(hold.devices, gpus, strict=True):
        if device.request:
            known = attributes.common_attributes(gpu)
            encoded = attributes.encode({name: known[name] for name in _ATTRIBUTES})
            entry = {"driver": hold.driver, "pool": pool, "name": device.name, "attributes": encoded}
            requests.setdefault(device.request, []).append(entry)
    return {
        _file_name(hold.key, request): _stream(hold, request, found) for request, found in requests.items()
    }


def mounts(folder: Path, hold: PreparedClaim, device_name: str) -> tuple[Mount, ...]:
    """Two requests that share a device have one CDI device between them, which then gets both files."""
    if not (claim := hold.pod_claim_name or hold.name):
        return ()
    claim_folder = f"{CONTAINER_FOLDER}/{_FROM_TEMPLATE if hold.pod_claim_name else _BY_NAME}/{claim}"
    requests = [device.request for device in hold.devices if device.name == device_name and device.request]
    return tuple(
        Mount(
            f"{folder}/{_file_name(hold.key, request)}",
            f"{claim_folder}/{_main_request(request)}/{hold.driver}-metadata.json",
        )
        for request in dict.fromkeys(requests)
    )


def read_mount(key: ClaimKey, mount: Mount) -> MountedRequest | None:
    """This is the reverse of `mounts`. It gives None for any other mount."""
    request = Path(mount.host_path).stem.removeprefix(_prefix(key)).replace("_", "/")
    if not ((path := _CONTAINER_PATH.fullmatch(mount.container_path)) and is_request(request)):
        return None
    if path[1] == _BY_NAME:
        return MountedRequest(request, claim_name=path[2])
    return MountedRequest(request, pod_claim_name=path[2]) if is_pod_claim_name(path[2]) else None


class MetadataFolder:
    """The files on the node. Use it with the checkpoint's lock held."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / FOLDER

    def write(self, files: MetadataFiles) -> None:
        # The files need not be durable: after a reboot the kubelet prepares every claim again.
        for name, content in files.items():
            replace_file(f"{self._folder}/{name}", content, mode=0o644)

    def write_missing(self, files: MetadataFiles) -> None:
        """One that exists may know more than a hold that was rebuilt."""
        self.write({name: content for name, content in files.items() if not (self._folder / name).is_file()})

    def keep_only(self, keys: Collection[ClaimKey]) -> None:
        prefixes = tuple(map(_prefix, keys))
        for name in list_names(self._folder):
            if not name.startswith(prefixes):
                # A file that stays does no harm, and must not keep a pod from ending.
                with suppress(OSError):
                    (self._folder / name).unlink()


def _stream(hold: PreparedClaim, request: str, devices: Sequence[object]) -> bytes:
    """A reader takes the first object whose version it knows, so the newest comes first."""
    claim = {"name": hold.name, "namespace": hold.namespace, "uid": hold.uid, "generation": 1}
    shared = {
        "kind": "DeviceMetadata",
        "metadata": {field: value for field, value in claim.items() if value},
        **({"podClaimName": hold.pod_claim_name} if hold.pod_claim_name else {}),
    }
    # The format names a subrequest as `request/subrequest`. But KubeVirt, which reads only v1alpha1, looks
    # for the name that the virtual machine has, and could otherwise use no device from a `firstAvailable`.
    names = {"v1beta1": request, "v1alpha1": _main_request(request)}
    objects = (
        {
            "apiVersion": f"metadata.resource.k8s.io/{version}",
            **shared,
            "requests": [{"name": name, "devices": devices}],
        }
        for version, name in names.items()
    )
    return "".join(f"{json.dumps(item)}\n" for item in objects).encode()


def _main_request(request: str) -> str:
    return request.partition("/")[0]


def _file_name(key: ClaimKey, request: str) -> str:
    return f"{_prefix(key)}{request.replace('/', '_')}.json"


def _prefix(key: ClaimKey) -> str:
    return f"{key[0]}_{key[1]}_"
