"""CDI specs, one file for each claim and driver.

A device's CDI name says which claim has which GPU, and how. So the files, or the kubelet's list of the
names, are enough to rebuild a lost checkpoint.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from gpuyard.domain.container_edits import ContainerEdits, Mount
from gpuyard.domain.device_config import VfioNodes
from gpuyard.kubeletplugin.allocations import ClaimKey, PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.cdi import device_metadata
from gpuyard.kubeletplugin.storage.atomic import TEMPORARY_SUFFIX, remove_file, replace_file
from gpuyard.vendors.hardware.host import list_names

# The lowest that allows a name to start with a digit. A runtime refuses versions newer than itself.
_VERSION = "0.5.0"
_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9.-]{0,126}[A-Za-z0-9])?"
_ACCESS_SUFFIXES = "(_admin)?(_shared)?(?:_mps([0-9]{1,3}))?(?:_vfio(1[0-5]|[1-9]))?"
_ID = re.compile(rf"gpuyard\.({_NAME})/claim=({_NAME})_({_NAME}){_ACCESS_SUFFIXES}")
_MPS_POD = "_mps_daemon"
_FILE = re.compile(rf"gpuyard\.({_NAME})-claim_({_NAME})\.json(?:{re.escape(TEMPORARY_SUFFIX)})?")


def is_valid_name(text: str) -> bool:
    """Whether `text` can stand in a CDI name and a file name."""
    return re.fullmatch(_NAME, text) is not None


def device_id(key: ClaimKey, device: PreparedDevice) -> str:
    return f"{_kind(key)}={_device_name(key, device)}"


def mps_pod_id(key: ClaimKey) -> str:
    """Returns the ID of what the claim's MPS pod gets, which is no hold."""
    return f"{_kind(key)}={key[1]}{_MPS_POD}"


def is_mps_pod_id(name: str) -> bool:
    return name.startswith("gpuyard.") and name.endswith(_MPS_POD)


def claims_from_device_ids(ids: Iterable[str]) -> list[PreparedClaim]:
    """The holds behind those of `ids` that are ours."""
    devices: dict[ClaimKey, dict[str, PreparedDevice]] = {}
    for match in filter(None, map(_ID.fullmatch, ids)):
        mps, vfio = None if match[6] is None else int(match[6]), VfioNodes(int(match[7] or 0))
        device = PreparedDevice(match[3], bool(match[4]), None, bool(match[5]), mps, vfio)
        devices.setdefault((match[1], match[2]), {})[match[0]] = device
    return [PreparedClaim(*key, None, None, tuple(named.values())) for key, named in devices.items()]


def render_claim_spec(
    key: ClaimKey,
    shared: ContainerEdits,
    devices: Iterable[tuple[PreparedDevice, ContainerEdits]],
    mps_pod: ContainerEdits | None = None,
) -> bytes:
    named = {_device_name(key, device): edits for device, edits in devices}
    return render_spec(_kind(key), shared, named | ({key[1] + _MPS_POD: mps_pod} if mps_pod else {}))


def render_spec(kind: str, shared: ContainerEdits, named: Mapping[str, ContainerEdits]) -> bytes:
    devices = [{"name": name, "containerEdits": _edits(edits)} for name, edits in named.items()]
    own = json.dumps({"cdiVersion": _VERSION, "kind": kind, "devices": devices})
    return own.removesuffix("}").encode() + _shared_edits_json(shared)


class SpecFolder:
    """Our files in the runtime's CDI folder. Use it with the checkpoint's lock held."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keys(self) -> set[ClaimKey]:
        return {(match[1], match[2]) for match in map(_FILE.fullmatch, list_names(self._folder)) if match}

    def write(self, key: ClaimKey, spec: bytes) -> None:
        # Not durable: the folder does not outlive a reboot, and every prepare writes the file again.
        replace_file(self._path(key), spec)

    def read(self, key: ClaimKey) -> bytes:
        with suppress(FileNotFoundError):
            return Path(self._path(key)).read_bytes()
        return b""

    def remove(self, key: ClaimKey) -> None:
        remove_file(self._path(key))

    def device_nodes(self, key: ClaimKey) -> dict[str, set[str]]:
        """The device nodes under each ID in a file; nothing if it is absent or damaged."""
        try:
            return {
                f"{_kind(key)}={device['name']}": {n["path"] for n in device["containerEdits"]["deviceNodes"]}
                for device in json.loads(self.read(key))["devices"]
            }
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return {}

    def recover_claim(self, key: ClaimKey) -> PreparedClaim | None:
        """As much of it as its file shows: the devices' names, and the requests in their metadata mounts."""
        if not (named := claims_from_device_ids(self.device_nodes(key))):
            return None
        hold, devices = named[0], list[PreparedDevice]()
        mounts = self._mounts(key)
        for device in hold.devices:
            found = [device_metadata.read_mount(key, m) for m in mounts.get(_device_name(key, device), ())]
            for origin in filter(None, found):
                hold = replace(hold, name=origin.claim_name, pod_claim_name=origin.pod_claim_name)
            devices += [replace(device, request=origin.request) for origin in found if origin] or [device]
        return replace(hold, devices=tuple(devices))

    def _mounts(self, key: ClaimKey) -> dict[str, list[Mount]]:
        try:
            return {
                device["name"]: [
                    Mount(str(mount["hostPath"]), str(mount["containerPath"]))
                    for mount in device["containerEdits"].get("mounts", ())
                ]
                for device in json.loads(self.read(key))["devices"]
            }
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return {}

    def _path(self, key: ClaimKey) -> str:
        return f"{self._folder}/gpuyard.{key[0]}-claim_{key[1]}.json"


def _kind(key: ClaimKey) -> str:
    # Not the vendors' kinds: Intel's driver deletes every spec of its kind when it starts.
    return f"gpuyard.{key[0]}/claim"


def _device_name(key: ClaimKey, device: PreparedDevice) -> str:
    how = "_admin" * device.admin + "_shared" * device.shared + f"_mps{device.mps}" * (device.mps is not None)
    return f"{key[1]}_{device.name}{how}" + (f"_vfio{device.vfio:d}" if device.vfio else "")


@lru_cache(maxsize=8)
def _shared_edits_json(shared: ContainerEdits) -> bytes:
    """The driver's mounts are most of a spec, and the same in each."""
    return (
        b"}" if shared == ContainerEdits() else f', "containerEdits": {json.dumps(_edits(shared))}}}'.encode()
    )


def _edits(edits: ContainerEdits) -> Mapping[str, Any]:
    nodes = [
        {
            "path": n.path,
            "type": "c",
            "major": n.major,
            "minor": n.minor,
            "fileMode": 0o666,
            "permissions": "rw",
        }
        for n in edits.nodes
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
