"""Remembers which pods have had which GPUs lately, since a fault may end a pod before the agent sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import affects_device
from gpuyard.kubeletplugin.allocations import PodDevice, PodInfo
from gpuyard.kubeletplugin.state import NodeState

_REMEMBERED_SECONDS = 300


@dataclass(frozen=True)
class Consumer:
    """One pod's use of one device."""

    device: PodDevice
    uid: str | None
    """The UID by which the kubelet knows the pod. None if the pod has not been looked up."""
    gpu: Gpu
    ended: float | None = None
    """When the pod was found not to have the device any more."""

    @property
    def slot(self) -> str:
        """The PCI address of the whole GPU."""
        return self.gpu.parent or self.gpu.address

    def has(self, address: str, faulty_device: str | None) -> bool:
        """Return whether something that befalls this GPU, or one partition of it, affects the pod."""
        return address in (self.gpu.address, self.gpu.parent) and affects_device(
            faulty_device, self.gpu, self.device.device
        )

    def was_there_at(self, moment: float) -> bool:
        return self.ended is None or self.ended >= moment


class RecentConsumers:
    def __init__(self) -> None:
        self.consumers: list[Consumer] = []

    def update(self, state: NodeState, in_use: Iterable[tuple[PodDevice, Gpu]], now: float) -> None:
        if not state.usage:  # While the kubelet does not answer, its last answer stands.
            return
        gpus = {(gpu.vendor, gpu.address): gpu for gpus in state.gpus.values() for gpu in gpus}
        uids = {consumer.device: consumer.uid for consumer in self.consumers if consumer.ended is None}
        current: dict[PodDevice, Consumer] = {}
        for device, gpu in in_use:
            uid = state.pods.get(device.pod, PodInfo()).kubelet_uid
            # The pods are looked up anew whenever the node's pods change. Meanwhile a known UID holds, for
            # as long as the kubelet has that pod.
            if not uid and uids.get(device) in state.usage.pod_uids:
                uid = uids[device]
            current[device] = Consumer(device, uid, gpu)
        ended = []
        for consumer in self.consumers:
            successor = current.get(consumer.device)
            if successor and consumer.uid in (None, successor.uid):
                continue
            ended_at = now if consumer.ended is None else consumer.ended
            if now - ended_at < _REMEMBERED_SECONDS:
                gpu = gpus.get((consumer.gpu.vendor, consumer.gpu.address), consumer.gpu)
                ended.append(replace(consumer, gpu=gpu, ended=ended_at))
        self.consumers = [*current.values(), *ended]
