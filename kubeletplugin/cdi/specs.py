"""Renders and stores CDI specs. Each prepared claim has one file for each driver.

A device's CDI name says which claim has which GPU, and with what access. So the files, or the kubelet's
list of those names, are enough to rebuild a lost checkpoint.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from gpuyard.domain.container_edits import ContainerEdits, Mount
from gpuyard.domain.device_config import VfioNodes
from gpuyard.kubeletplugin.allocations import ClaimKey, PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.cdi import device_metadata
from gpuyard.kubeletplugin.storage.atomic import TEMPORARY_SUFFIX, remove_file, replace_file
from gpuyard.vendors.hardware.host import list_names

# A runtime refuses versions newer than its own, so this is the lowest that lets a name start with a digit.
_VERSION = "0.5.0"
_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9.-]{0,126}[A-Za-z0-9])?"
_DEVICE_ID = re.compile(
    rf"gpuyard\.(?P<driver>{_NAME})/claim=(?P<uid>{_NAME})_(?P<device>{_NAME})"
    "(?P<admin>_admin)?(?P<shared>_shared)?(?:_mps(?P<mps>[0-9]{1,3}))?(?:_vfio(?P<vfio>1[0-5]|[1-9]))?"
)
_MPS_POD_SUFFIX = "_mps_daemon"
_FILE_NAME = re.compile(rf"gpuyard\.({_NAME})-claim_({_NAME})\.json(?:{re.escape(TEMPORARY_SUFFIX)})?")


def is_valid_name(text: str) -> bool:
    """Return whether `text` may be a part of a CDI name and of a file name."""
    return re.fullmatch(_NAME, text) is not None


def device_id(key: ClaimKey, device: PreparedDevice) -> str:
    return f"{_kind(key)}={_device_name(key, device)}"


def mps_pod_id(key: ClaimKey) -> str:
    """Return the ID of the CDI device for the claim's MPS pod, which is not a prepared device."""
    return f"{_kind(key)}={_mps_pod_name(key)}"


def is_mps_pod_id(name: str) -> bool:
    return name.startswith("gpuyard.") and name.endswith(_MPS_POD_SUFFIX)


def claims_from_device_ids(ids: Iterable[str]) -> list[PreparedClaim]:
    """Return the claims that the CDI device IDs describe. The IDs of other plugins are skipped."""
    devices: dict[ClaimKey, dict[str, PreparedDevice]] = {}
    for match in filter(None, map(_DEVICE_ID.fullmatch, ids)):
        devices.setdefault((match["driver"], match["uid"]), {})[match[0]] = PreparedDevice(
            name=match["device"],
            admin=bool(match["admin"]),
            shared=bool(match["shared"]),
            mps=None if match["mps"] is None else int(match["mps"]),
            vfio=VfioNodes(int(match["vfio"] or 0)),
        )
    return [PreparedClaim(*key, None, None, tuple(by_id.values())) for key, by_id in devices.items()]


def render_claim_spec(
    key: ClaimKey,
    shared: ContainerEdits,
    devices: Iterable[tuple[PreparedDevice, ContainerEdits]],
    mps_pod: ContainerEdits | None = None,
) -> bytes:
    edits_by_name = {_device_name(key, device): edits for device, edits in devices}
    if mps_pod:
        edits_by_name[_mps_pod_name(key)] = mps_pod
    return render_spec(_kind(key), shared, edits_by_name)


def render_spec(kind: str, shared: ContainerEdits, edits_by_name: Mapping[str, ContainerEdits]) -> bytes:
    devices = [{"name": name, "containerEdits": _encode(edits)} for name, edits in edits_by_name.items()]
    spec = json.dumps({"cdiVersion": _VERSION, "kind": kind, "devices": devices})
    return spec.removesuffix("}").encode() + _shared_edits_json(shared) + b"}"


class _StoredDevice(NamedTuple):
    node_paths: set[str]
    mounts: list[Mount]


class SpecFolder:
    """The claims' files in the runtime's CDI folder. Use it with the checkpoint's lock held."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keys(self) -> set[ClaimKey]:
        matches = map(_FILE_NAME.fullmatch, list_names(self._folder))
        return {(match[1], match[2]) for match in matches if match}

    def write(self, key: ClaimKey, spec: bytes) -> None:
        # No sync is needed: the folder does not outlive a reboot, and every prepare writes the file again.
        replace_file(self._path(key), spec)

    def read(self, key: ClaimKey) -> bytes:
        with suppress(FileNotFoundError):
            return Path(self._path(key)).read_bytes()
        return b""

    def remove(self, key: ClaimKey) -> None:
        remove_file(self._path(key))

    def device_nodes(self, key: ClaimKey) -> set[str]:
        """Return the paths of the device nodes that the claim's file gives to containers."""
        return {path for device in self._stored_devices(key).values() for path in device.node_paths}

    def recover_claim(self, key: ClaimKey) -> PreparedClaim | None:
        """Rebuild a claim from its file: the devices from their names, and the requests from their mounts."""
        stored = self._stored_devices(key)
        claims = claims_from_device_ids(stored)
        if not claims:
            return None
        claim = claims[0]
        devices: list[PreparedDevice] = []
        for device in claim.devices:
            entry = stored.get(device_id(key, device))
            mounted = [device_metadata.read_mount(key, mount) for mount in entry.mounts] if entry else []
            requests = [request for request in mounted if request]
            for request in requests:
                claim = replace(claim, name=request.claim_name, pod_claim_name=request.pod_claim_name)
                devices.append(replace(device, request=request.request))
            if not requests:
                devices.append(device)
        return replace(claim, devices=tuple(devices))

    def _stored_devices(self, key: ClaimKey) -> dict[str, _StoredDevice]:
        """Return the file's devices by CDI ID. There are none if the file is absent or damaged."""
        devices = {}
        try:
            for device in json.loads(self.read(key))["devices"]:
                edits = device["containerEdits"]
                node_paths = {node["path"] for node in edits["deviceNodes"]}
                devices[f"{_kind(key)}={device['name']}"] = _StoredDevice(node_paths, _decode_mounts(edits))
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return {}
        return devices

    def _path(self, key: ClaimKey) -> str:
        driver, uid = key
        return f"{self._folder}/gpuyard.{driver}-claim_{uid}.json"


def _decode_mounts(edits: Mapping[str, Any]) -> list[Mount]:
    """A device whose mounts are damaged is still in use, so only the mounts are dropped."""
    try:
        return [
            Mount(str(mount["hostPath"]), str(mount["containerPath"])) for mount in edits.get("mounts", ())
        ]
    except (KeyError, TypeError):
        return []


def _kind(key: ClaimKey) -> str:
    # The kind is ours and not the vendor's, because Intel's driver deletes every spec of its kind on start.
    driver, _ = key
    return f"gpuyard.{driver}/claim"


def _device_name(key: ClaimKey, device: PreparedDevice) -> str:
    _, uid = key
    name = f"{uid}_{device.name}"
    if device.admin:
        name += "_admin"
    if device.shared:
        name += "_shared"
    if device.mps is not None:
        name += f"_mps{device.mps}"
    if device.vfio:
        name += f"_vfio{device.vfio:d}"
    return name


def _mps_pod_name(key: ClaimKey) -> str:
    _, uid = key
    return uid + _MPS_POD_SUFFIX


@lru_cache(maxsize=8)
def _shared_edits_json(shared: ContainerEdits) -> bytes:
    """This is cached, because the driver's mounts are most of a spec and are equal in every spec."""
    if shared == ContainerEdits():
        return b""
    return f', "containerEdits": {json.dumps(_encode(shared))}'.encode()


def _encode(edits: ContainerEdits) -> Mapping[str, Any]:
    nodes = [
        {
            "path": node.path,
            "type": "c",
            "major": node.major,
            "minor": node.minor,
            "fileMode": 0o666,
            "permissions": "rw",
        }
        for node in edits.nodes
    ]
    mounts = [
        {
            "hostPath": mount.host_path,
            "containerPath": mount.container_path,
            "options": ["noexec" if mount.writable else "ro", "nosuid", "nodev", "rbind", "rprivate"],
        }
        for mount in edits.mounts
    ]
    hooks = [
        {
            # Unlike createContainer, this also works for a pod that has a user namespace of its own.
            "hookName": "createRuntime",
            "path": hook.host_path,
            "args": [hook.host_path, *hook.arguments],
            # runc passes its own environment on to a hook whose environment is empty.
            "env": ["LC_ALL=C"],
            "timeout": hook.timeout_seconds,
        }
        for hook in edits.hooks
    ]
    fields = {"env": edits.env, "deviceNodes": nodes, "mounts": mounts, "hooks": hooks}
    return {key: value for key, value in fields.items() if value}
