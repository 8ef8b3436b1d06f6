"""Works out what a claim asks of one device, from its allocation and its opaque configs."""

from dataclasses import dataclass

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.device_config import DeviceConfig, DeviceKind, GpuSettings, VfioNodes
from gpuyard.domain.gpu import MIB, Gpu, Sharing
from gpuyard.domain.partitions import names
from gpuyard.kube.quantities import parse_amount
from gpuyard.kubeletplugin.allocations import PreparedDevice
from gpuyard.kubeletplugin.resourceclaim import AllocationResult
from gpuyard.vendors.profile import VendorProfile

_DEFAULT_CONFIG = DeviceConfig()


@dataclass(frozen=True)
class DeviceRequest:
    device: PreparedDevice
    gpu: Gpu
    config: DeviceConfig = _DEFAULT_CONFIG
    gpu_settings: GpuSettings | None = None
    """The time slice and compute mode to set, if any."""

    @property
    def needs_no_setup(self) -> bool:
        """Whether the device can be used as the last scan shows it, with no call into the driver."""
        if self.gpu.partition or self.device.vfio or self.gpu_settings or self.device.mps is not None:
            return False
        return self.gpu.responsive if self.device.admin else not self.gpu.problem


def device_request(
    profile: VendorProfile, result: AllocationResult, gpu: Gpu, sharing: Sharing | None = None
) -> DeviceRequest:
    is_passthrough = _is_passthrough(profile, result)
    if result.admin:  # An admin-access claim changes nothing, so its config is not even read.
        if is_passthrough:
            raise GpuyardError(f"{result.device} cannot be passed through with admin access")
        return DeviceRequest(PreparedDevice(result.device, admin=True, uuid=gpu.uuid), gpu)
    is_shared = result.shared or names.is_replica_name(result.device)
    if is_passthrough and is_shared:
        raise GpuyardError(f"{result.device} is shared, so it cannot be passed through")
    if is_passthrough:
        kind = DeviceKind.VFIO
    elif gpu.partition:
        kind = DeviceKind.PARTITION
    else:
        kind = DeviceKind.WHOLE
    try:
        position, config = _select_config(profile, result, kind)
        if is_shared and config.time_slice:
            raise GpuyardError(
                "sharing.timeSlicingConfig.interval would change a GPU that other claims share"
            )
    except GpuyardError as error:
        raise GpuyardError(f"the config for the request {result.request}: {error}") from None
    device = PreparedDevice(
        result.device,
        uuid=gpu.uuid,
        shared=result.shared,
        mps=position if config.mps else None,
        vfio=profile.vfio_nodes(gpu, config) if is_passthrough else VfioNodes.NONE,
        portion=_portion(result, gpu, sharing),
    )
    # Making the MPS daemon the only user of a shared or partitioned GPU would shut the other claims out.
    is_exclusive = bool(config.mps) and kind is DeviceKind.WHOLE and not is_shared
    gpu_settings = None
    if config.time_slice or is_exclusive:
        gpu_settings = GpuSettings(time_slice=config.time_slice or None, exclusive=is_exclusive or None)
    return DeviceRequest(device, gpu, config, gpu_settings)


def _is_passthrough(profile: VendorProfile, result: AllocationResult) -> bool:
    """Some vendors advertise a separate VFIO device. For the others, the request's DeviceClass decides."""
    if profile.upstream.vfio_device_type:
        return result.device.endswith(names.VFIO_SUFFIX)
    return result.device_class == profile.upstream.vfio_class


def _portion(result: AllocationResult, gpu: Gpu, sharing: Sharing | None) -> float | None:
    """Return the fraction of the device's consumable capacity that the claim has."""
    capacity = "shares" if sharing and sharing.shares else "memory"
    total = sharing.shares if sharing and sharing.shares else (gpu.device_memory_mib or 0) * MIB
    if not total or capacity not in result.consumed:
        return None
    return min(float(parse_amount(result.consumed[capacity])) / total, 1.0)


def _select_config(
    profile: VendorProfile, result: AllocationResult, kind: DeviceKind
) -> tuple[int | None, DeviceConfig]:
    """Return the config that applies, and its position. One for all requests skips other kinds of device."""
    for opaque in result.configs:
        config = profile.parse_config(opaque.parameters)
        if config and config.form is kind:
            return opaque.position, config
        if config and opaque.names_request:
            raise GpuyardError(f"kind is {config.kind!r}, and {result.device} is {kind}")
    return None, _DEFAULT_CONFIG
