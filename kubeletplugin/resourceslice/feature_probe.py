"""Builds slices that use only the features that this API server supports.

When a feature gate is off, the server silently drops that feature's fields, and any restart of the server
may change its gates. So each feature is probed with a dry run whenever it is needed. A dry run does not
reach the scheduler, whose known bugs are inferred from the server's version.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.resourceslices import CounterPlacement, build_slices
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import RESOURCE_SLICE
from gpuyard.kube.versions import miscounts_capacity, server_version
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import taints
from gpuyard.kubeletplugin.allocatable.variants import SliceFeatures
from gpuyard.kubeletplugin.capability_warnings import CapabilityWarnings
from gpuyard.kubeletplugin.resourceslice.devices import slice_devices
from gpuyard.kubeletplugin.state import NodeState, PublishedDevice, StateStore
from gpuyard.vendors.profile import VendorProfile
from gpuyard.vendors.registry import vendor_profiles

ALL_FEATURES = SliceFeatures(passthrough=True, counters=True, capacity=True)

_COUNTERS = "counters"
_CAPACITY = "capacity"
_MISSING_FEATURE_WARNINGS = {
    _COUNTERS: (
        "SharedCountersUnavailable",
        "the API server does not support shared counters, so MIG instances are not created on demand, and a "
        "GPU is not advertised both for containers and for VFIO; turn the feature gate "
        "DRAPartitionableDevices on, or declare a GPUPartitionLayout",
    ),
    _CAPACITY: (
        "ConsumableCapacityUnavailable",
        "shared GPUs are advertised as replicas, so a claim gets one share for each device that it asks for; "
        "asking for an amount needs Kubernetes 1.35 or later with the feature gate DRAConsumableCapacity",
    ),
}


class FeatureProbe:
    def __init__(self, store: StateStore, client: Client, warnings: CapabilityWarnings) -> None:
        self._store = store
        self._client = client
        self._warnings = warnings
        self._missing: set[tuple[str, str]] = set()
        """The features that are needed but not supported, each with the vendor that needs it."""

    def view(self, state: NodeState) -> object:
        """Return the devices under the features that were last found, on which the slices also depend."""
        if not self._missing:
            return None
        features = replace(
            ALL_FEATURES, counters=not self._is_missing(_COUNTERS), capacity=not self._is_missing(_CAPACITY)
        )
        return [slice_devices(state, profile, features) for profile in vendor_profiles().values()]

    async def supported_slices(
        self, profile: VendorProfile, gpus: Sequence[Gpu]
    ) -> tuple[list[Json], frozenset[PublishedDevice]]:
        """Return the slices to publish and the devices in them. `gpus` assumes that every feature works."""
        state = self._store.state
        placement = await self._counter_placement(profile, gpus)
        self._record(profile.vendor, _COUNTERS, supported=placement is not None)
        features = replace(ALL_FEATURES, counters=placement is not None)
        placement = placement or CounterPlacement.BESIDE

        server_keeps_capacity = True
        scheduler_miscounts = False
        if shared := _shared_device(state, profile, features):
            trial = build_slices(state.name, profile, [shared])[0]
            server_keeps_capacity = await self._keeps_device_field("allowMultipleAllocations", trial)
            if server_keeps_capacity:
                scheduler_miscounts = miscounts_capacity(await server_version(self._client))
        features = replace(features, capacity=server_keeps_capacity and not scheduler_miscounts)
        self._record(profile.vendor, _CAPACITY, supported=features.capacity)

        if features != ALL_FEATURES:
            gpus = slice_devices(state, profile, features) or ()
        if scheduler_miscounts:
            gpus = sorted(gpus, key=_most_capacity_first)

        tainted = [gpu for gpu in gpus if taints(state, gpu)]
        device_taints = {profile.device_name(gpu): taints(state, gpu) for gpu in tainted}
        if tainted:
            trial = build_slices(state.name, profile, tainted[:1], device_taints, placement)[-1]
            if not (state.config.device_taints and await self._keeps_device_field("taints", trial)):
                gpus = [gpu for gpu in gpus if profile.device_name(gpu) not in device_taints]

        published = set()
        for gpu in gpus:
            name = profile.device_name(gpu)
            published.add(PublishedDevice(name, gpu.parent or gpu.address, name in device_taints))
        # Such a scheduler needs the order by capacity, which a GPU with warnings must not upset.
        warned = () if scheduler_miscounts and _differ_in_capacity(gpus) else state.warnings
        return build_slices(state.name, profile, gpus, device_taints, placement, warned), frozenset(published)

    async def _counter_placement(
        self, profile: VendorProfile, gpus: Sequence[Gpu]
    ) -> CounterPlacement | None:
        """Return None if counters are needed, but the server keeps them in neither placement."""
        counted = next((gpu for gpu in gpus if gpu.counted), None)
        if not counted:
            return CounterPlacement.BESIDE
        for placement in CounterPlacement:
            trial = build_slices(self._store.name, profile, [counted], None, placement)[0]
            if "sharedCounters" in await self._dry_run(trial):
                return placement
        return None

    def _record(self, vendor: str, feature: str, *, supported: bool) -> None:
        if supported:
            self._missing.discard((vendor, feature))
        else:
            self._missing.add((vendor, feature))
        reason, message = _MISSING_FEATURE_WARNINGS[feature]
        self._warnings.set(reason, message if self._is_missing(feature) else None)

    def _is_missing(self, feature: str) -> bool:
        return any(missing == feature for _, missing in self._missing)

    async def _keeps_device_field(self, field: str, trial: Json) -> bool:
        spec = await self._dry_run(trial)
        return field in spec.get("devices", [{}])[0]

    async def _dry_run(self, trial: Json) -> Json:
        """Return the slice's spec as the server would store it. It is empty if the server refuses it."""
        try:
            body = trial | {"metadata": {"generateName": "probe-"}}
            return dict((await self._client.create(RESOURCE_SLICE.path(), body, dry_run=True))["spec"])
        except ApiError as error:
            if error.retryable:
                raise
            return {}


def _shared_device(state: NodeState, profile: VendorProfile, features: SliceFeatures) -> Gpu | None:
    """Return one shared device to probe with, even if claims have its GPU in another form for now."""
    if state.layouts and state.mode_of(profile.vendor) is Mode.DRA:
        for gpu in variants.all_variants(state, profile, features):
            if gpu.layout_sharing:
                return replace(gpu, replica=None)
    return None


def _differ_in_capacity(gpus: Sequence[Gpu]) -> bool:
    return len(set(map(_most_capacity_first, gpus))) > 1


def _most_capacity_first(gpu: Gpu) -> tuple[bool, int]:
    """A scheduler that miscounts refuses any capacity request that a slice's first devices could not meet."""
    return not (gpu.sharing and gpu.sharing.shares), -(gpu.device_memory_mib or 0)
