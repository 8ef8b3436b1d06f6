"""Turns an offer into the slices that this API server will keep whole.

With a gate off, the server drops its fields in silence, and that may change with any of its restarts. So
each feature is tried with a dry run whenever it is needed. A dry run does not reach the scheduler, whose
faults are told from the server's version.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.domain import resourceslices
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.resourceslices import CounterPlacement
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import RESOURCE_SLICE
from gpuyard.kube.versions import miscounts_capacity, server_version
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import allocatable_devices, taints
from gpuyard.kubeletplugin.allocatable.variants import SliceFeatures
from gpuyard.kubeletplugin.capability_warnings import CapabilityWarnings
from gpuyard.kubeletplugin.state import NodeState, PublishedDevice, StateStore
from gpuyard.vendors.profile import VendorProfile
from gpuyard.vendors.registry import vendor_profiles

ALL_FEATURES = SliceFeatures(passthrough=True, counters=True, capacity=True)

_MISSING_FEATURE_WARNINGS = {
    "counters": (
        "SharedCountersUnavailable",
        "the API server keeps no shared counters, so MIG instances are not made on demand, and a GPU is not "
        "offered both as it is and through VFIO; turn the gate DRAPartitionableDevices on, or declare a "
        "GPUPartitionLayout",
    ),
    "capacity": (
        "ConsumableCapacityUnavailable",
        "shared GPUs are offered as replicas, so a claim gets one share for each device that it asks for; to "
        "ask for an amount, it needs Kubernetes 1.35 or later with the gate DRAConsumableCapacity",
    ),
}


class FeatureProbe:
    def __init__(
        self, node: StateStore, client: Client, notices: CapabilityWarnings, *, use_taints: bool
    ) -> None:
        self._node = node
        self._client = client
        self._notices = notices
        self._use_taints = use_taints
        self._lacking: dict[tuple[str, str], bool] = {}
        """By vendor and feature, where it is needed."""

    def view(self, state: NodeState) -> object:
        """What else the slices depend on: the offer with the features that were last found."""
        off = {feature: False for (_, feature), lacking in self._lacking.items() if lacking}
        features = replace(ALL_FEATURES, **off)
        return off and [
            allocatable_devices(state, own, Mode.DRA, features, tainted=True)
            for own in vendor_profiles().values()
        ]

    async def supported_slices(
        self, dialect: VendorProfile, gpus: Sequence[Gpu]
    ) -> tuple[list[Json], frozenset[PublishedDevice]]:
        """`gpus` is the offer with every feature."""
        state, place = self._node.state, CounterPlacement.BESIDE
        one = [gpu for gpu in gpus if gpu.counted][:1]
        found = await self._place_of_counters(dialect, one) if one else place
        features, place = (
            replace(ALL_FEATURES, counters=self._note(dialect.vendor, "counters", bool(found))),
            found or place,
        )
        # The trial is not taken from `gpus`, which lacks the cards that claims hold in another form.
        every = (
            variants.all_variants(state, dialect, features)
            if state.layouts and state.mode_of(dialect.vendor) is Mode.DRA
            else ()
        )
        one = [replace(gpu, replica=None) for gpu in every if gpu.sharing][:1]
        kept = not one or await self._keeps(
            "allowMultipleAllocations", resourceslices.build_slices(state.name, dialect, one)[0]
        )
        miscounted = bool(one) and kept and miscounts_capacity(await server_version(self._client))
        features = replace(features, capacity=self._note(dialect.vendor, "capacity", kept and not miscounted))
        if features != ALL_FEATURES:
            gpus = allocatable_devices(state, dialect, Mode.DRA, features, tainted=True) or ()
        if miscounted:
            gpus = sorted(gpus, key=_most_capacity_first)
        name = dialect.device_name
        marks = {name(gpu): found_taints for gpu in gpus if (found_taints := taints(state, gpu))}
        if one := [gpu for gpu in gpus if marks and name(gpu) in marks][:1]:
            trial = resourceslices.build_slices(state.name, dialect, one, marks, place)[-1]
            if not (self._use_taints and await self._keeps("taints", trial)):
                gpus = [gpu for gpu in gpus if name(gpu) not in marks]
        offers = (PublishedDevice(name(g), g.parent or g.address, name(g) in marks) for g in gpus)
        return resourceslices.build_slices(state.name, dialect, gpus, marks, place), frozenset(offers)

    async def _place_of_counters(self, dialect: VendorProfile, one: Sequence[Gpu]) -> CounterPlacement | None:
        """Kubernetes 1.35 and later refuse the first. With neither, overlapping devices look unrelated."""
        for place in CounterPlacement:
            trial = resourceslices.build_slices(self._node.name, dialect, one, None, place)[0]
            if "sharedCounters" in await self._kept(trial):
                return place
        return None

    def _note(self, vendor: str, feature: str, works: bool) -> bool:
        self._lacking[vendor, feature] = not works
        reason, message = _MISSING_FEATURE_WARNINGS[feature]
        lacks = any(lacking for (_, own), lacking in self._lacking.items() if own == feature)
        self._notices.set(reason, message if lacks else None)
        return works

    async def _keeps(self, field: str, item: Json) -> bool:
        return field in (await self._kept(item)).get("devices", [{}])[0]

    async def _kept(self, item: Json) -> Json:
        """Its spec as the server would store it; nothing if it is refused."""
        try:
            trial = item | {"metadata": {"generateName": "probe-"}}
            return dict((await self._client.create(RESOURCE_SLICE.path(), trial, dry_run=True))["spec"])
        except ApiError as error:
            if error.retryable:
                raise
            return {}


def _most_capacity_first(gpu: Gpu) -> tuple[bool, int]:
    """A scheduler that miscounts refuses any capacity request that a slice's first devices could not meet."""
    return not (gpu.sharing and gpu.sharing.shares), -(gpu.device_memory_mib or 0)
