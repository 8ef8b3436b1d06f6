"""GPUs that a device plugin gave to an init container, which the kubelet's list of pod resources omits."""

import json
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD
from gpuyard.kubeletplugin.allocations import ExternalAllocation

log = logging.getLogger(__name__)


class InitContainerDevices:
    """The kubelet's own checkpoint has them, among those of pods that have ended since it was written.

    An init container runs only while its pod is Pending, so the API server can tell the two apart.
    """

    def __init__(self, node_name: str, client: Client, is_gpu: Callable[[str], bool]) -> None:
        self._query = {"fieldSelector": f"spec.nodeName={node_name},status.phase=Pending"}
        self._client = client
        self._is_gpu = is_gpu
        self._past: set[str] = set()

    async def not_among(
        self, listed: Collection[ExternalAllocation], device_plugin_dir: Path
    ) -> set[ExternalAllocation]:
        entries = self._entries(device_plugin_dir / "kubelet_internal_checkpoint")
        known = {(hold.resource, hold.device) for hold in listed}
        self._past &= {uid for uid, _, _ in entries}
        unexplained = [entry for entry in entries if entry[0] not in self._past and entry[1:] not in known]
        if not unexplained:
            return set()
        try:
            pods = [pod["metadata"] for pod in await self._client.list_or_none(POD.path(), self._query) or ()]
        except ApiError as error:
            log.debug("taking an init container's GPU as occupied for now: %s", error)
            return {ExternalAllocation(*entry) for entry in unexplained}
        pending = {pod["uid"]: f"{pod['namespace']}/{pod['name']}" for pod in pods}
        self._past |= {uid for uid, _, _ in unexplained} - pending.keys()
        return {
            ExternalAllocation(pending[uid], resource, id_)
            for uid, resource, id_ in unexplained
            if uid in pending
        }

    def _entries(self, checkpoint: Path) -> list[tuple[str, str, str]]:
        """Pod UID, resource and device ID. The format is the kubelet's own, so another is no error."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return [
                (entry["PodUID"], entry["ResourceName"], id_)
                for entry in json.loads(checkpoint.read_bytes())["Data"]["PodDeviceEntries"]
                if self._is_gpu(entry["ResourceName"])
                for on_numa_node in entry["DeviceIDs"].values()
                for id_ in on_numa_node
            ]
        return []
