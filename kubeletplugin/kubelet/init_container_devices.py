"""Finds the GPUs that a device plugin gave to init containers, which the pod resources API omits."""

import json
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD
from gpuyard.kube.pods import namespaced_name
from gpuyard.kubeletplugin.allocations import ExternalAllocation
from gpuyard.kubeletplugin.kubelet.device_plugin_folder import DEVICE_CHECKPOINT

log = logging.getLogger(__name__)


class _CheckpointEntry(NamedTuple):
    pod_uid: str
    resource: str
    device: str


class InitContainerDevices:
    """The kubelet's device checkpoint has these GPUs, but also those of pods that have since ended.

    An init container runs only while its pod is Pending, so the API server can tell the two apart.
    """

    def __init__(self, node_name: str, client: Client, is_gpu_resource: Callable[[str], bool]) -> None:
        self._pending_pods = {"fieldSelector": f"spec.nodeName={node_name},status.phase=Pending"}
        self._client = client
        self._is_gpu_resource = is_gpu_resource
        self._uids_past_pending: set[str] = set()

    async def not_among(
        self, listed: Collection[ExternalAllocation], device_plugin_dir: Path
    ) -> set[ExternalAllocation]:
        """Return the init containers' devices that `listed` lacks."""
        entries = self._read_checkpoint(device_plugin_dir / DEVICE_CHECKPOINT)
        self._uids_past_pending &= {entry.pod_uid for entry in entries}
        known = {(allocation.resource, allocation.device) for allocation in listed}
        unexplained = [
            entry
            for entry in entries
            if entry.pod_uid not in self._uids_past_pending and (entry.resource, entry.device) not in known
        ]
        if not unexplained:
            return set()
        try:
            pods = await self._client.list_or_none(POD.path(), self._pending_pods) or ()
        except ApiError as error:
            log.debug("treating an init container's GPU as in use for now: %s", error)
            return {ExternalAllocation(entry.pod_uid, entry.resource, entry.device) for entry in unexplained}
        pending = {pod["metadata"]["uid"]: namespaced_name(pod) for pod in pods}
        self._uids_past_pending |= {entry.pod_uid for entry in unexplained} - pending.keys()
        return {
            ExternalAllocation(pending[entry.pod_uid], entry.resource, entry.device)
            for entry in unexplained
            if entry.pod_uid in pending
        }

    def _read_checkpoint(self, path: Path) -> list[_CheckpointEntry]:
        """The format is private to the kubelet, so a file in another format counts as empty."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return [
                _CheckpointEntry(entry["PodUID"], entry["ResourceName"], device)
                for entry in json.loads(path.read_bytes())["Data"]["PodDeviceEntries"]
                if self._is_gpu_resource(entry["ResourceName"])
                for devices_on_numa_node in entry["DeviceIDs"].values()
                for device in devices_on_numa_node
            ]
        return []
