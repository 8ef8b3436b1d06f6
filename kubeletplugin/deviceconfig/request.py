"""What a claim wants of one device, from its allocation and its opaque configs."""

from dataclasses import dataclass

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.device_config import DeviceConfig, DeviceKind, GpuSettings, VfioNodes
from gpuyard.domain.gpu import MIB, Gpu, Sharing
from gpuyard.domain.partitions import names
from gpuyard.kube.quantities import parse_amount
from gpuyard.kubeletplugin.allocations import PreparedDevice
from gpuyard.kubeletplugin.resourceclaim import AllocationResult
from gpuyard.vendors.profile import VendorProfile

_DEFAULT, _UNTUNED = DeviceConfig(), GpuSettings()


@dataclass(frozen=True)
class DeviceRequest:
    device: PreparedDevice
    gpu: Gpu
    config: DeviceConfig = _DEFAULT
    tuning: GpuSettings | None = None

    @property
    def needs_no_setup(self) -> bool:
        """Whether the last scan shows all that there is to know, and there is nothing to do."""
        if self.gpu.partition or self.device.vfio or self.tuning:
            return False
        return self.device.mps is None and (
            self.gpu.responsive if self.device.admin else not self.gpu.problem
        )


def device_request(
    dialect: VendorProfile, result: AllocationResult, gpu: Gpu, sharing: Sharing | None = None
) -> DeviceRequest:
    """An administrator's claim changes nothing, so its config is not even read."""
    stack, shared = dialect.upstream, result.shared or "-share-" in result.device
    passed = (
        result.device.endswith(names.VFIO_SUFFIX)
        if stack.vfio_device_type
        else result.device_class == stack.vfio_class
    )
    if result.admin:
        if passed:
            raise GpuyardError(f"{result.device} cannot be passed through with admin access")
        return DeviceRequest(PreparedDevice(result.device, True, gpu.uuid), gpu)
    if passed and shared:
        raise GpuyardError(f"{result.device} is shared, so it cannot be passed through")
    form = DeviceKind.VFIO if passed else DeviceKind.PARTITION if gpu.partition else DeviceKind.WHOLE
    try:
        position, config = _config(dialect, result, form)
        if shared and config.time_slice:
            raise GpuyardError(
                "sharing.timeSlicingConfig.interval would change a GPU that other claims share"
            )
    except GpuyardError as error:
        raise GpuyardError(f"the config for the request {result.request}: {error}") from None
    nodes = dialect.vfio_nodes(gpu, config) if passed else VfioNodes.NONE
    device = PreparedDevice(
        result.device,
        False,
        gpu.uuid,
        result.shared,
        position if config.mps else None,
        nodes,
        portion=_portion(result, gpu, sharing),
    )
    # Making the daemon the GPU's only user would shut out whoever has the rest of it.
    tuning = GpuSettings(
        config.time_slice or None, (bool(config.mps) and form is DeviceKind.WHOLE and not shared) or None
    )
    return DeviceRequest(device, gpu, config, None if tuning == _UNTUNED else tuning)


def _portion(result: AllocationResult, gpu: Gpu, sharing: Sharing | None) -> float | None:
    by_count = sharing and sharing.shares
    name, whole = ("shares", by_count) if by_count else ("memory", (gpu.device_memory_mib or 0) * MIB)
    return (
        min(float(parse_amount(result.consumed[name])) / whole, 1.0)
        if whole and name in result.consumed
        else None
    )


def _config(
    dialect: VendorProfile, result: AllocationResult, form: DeviceKind
) -> tuple[int | None, DeviceConfig]:
    """One that is meant for all requests passes over the devices that it does not suit."""
    for opaque in result.configs:
        if (config := dialect.parse_config(opaque.parameters)) and config.form is form:
            return opaque.position, config
        if config and opaque.names_request:
            raise GpuyardError(f"kind is {config.kind!r}, and {result.device} is {form}")
    return None, _DEFAULT
