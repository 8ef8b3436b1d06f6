"""Keeps the cluster's GPUCordons, GPUPartitionLayouts, GPUClasses and GPUHealthRecords in the node's state.

The first three collections are small, so every agent watches all of them. Of the records, it watches those
that keep a card out of service, since any of those cards may turn up in its node.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TypeVar

from gpuyard.api.gpuhealthrecord.names import OUT_OF_SERVICE_LABEL
from gpuyard.domain.cordon import Cordon
from gpuyard.domain.gpuclass_membership import GpuClass
from gpuyard.domain.healthrecord.card_faults import by_gpu_id, recorded_card
from gpuyard.domain.partitions.layouts import Layout
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.informer import Informer
from gpuyard.kube.kinds import GPU_CLASS, GPU_CORDON, GPU_HEALTH_RECORD, GPU_PARTITION_LAYOUT, Kind
from gpuyard.kube.objects import GenericObject
from gpuyard.kube.store import Store
from gpuyard.kubeletplugin.state import StateStore

ViewT = TypeVar("ViewT")


def watch_loops(store: StateStore, client: Client) -> list[ControlLoop]:
    def watch(
        name: str,
        kind: Kind[GenericObject],
        make_view: Callable[[GenericObject], ViewT | None],
        update: Callable[[Sequence[ViewT]], None],
        labels: str = "",
    ) -> ControlLoop:
        views = Store(make_view)
        views.on_change(lambda: update(tuple(sorted(views.values(), key=attrgetter("name")))))
        return Informer(name, client, kind, views, labels=labels, recheck_seconds=client.timeout).loop

    store.update(card_faults=None)  # Nothing may be advertised until the records have been read.
    return [
        watch("cordons", GPU_CORDON, Cordon.from_object, lambda found: store.update(cordons=found)),
        watch(
            "layout watch",
            GPU_PARTITION_LAYOUT,
            Layout.from_object,
            lambda found: store.update(layouts=found),
        ),
        watch("GPU classes", GPU_CLASS, GpuClass.of, lambda found: store.update(classes=found)),
        watch(
            "health records",
            GPU_HEALTH_RECORD,
            recorded_card,
            lambda found: store.update(card_faults=by_gpu_id(found)),
            f"{OUT_OF_SERVICE_LABEL}=true",
        ),
    ]
