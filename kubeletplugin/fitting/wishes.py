"""What a claim wants of one device, from its allocation and its opaque configs."""

from dataclasses import dataclass

from gpuyard.api.configs import Config, Form, Tuning, VfioNodes
from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import MIB, Gpu, Sharing
from gpuyard.api.partitions import names
from gpuyard.kube.quantities import amount
from gpuyard.kubeletplugin.claims import Result
from gpuyard.kubeletplugin.holds import HeldDevice
from gpuyard.vendors.dialect import Dialect

_DEFAULT, _UNTUNED = Config(), Tuning()


@dataclass(frozen=True)
class Wish:
    device: HeldDevice
    gpu: Gpu
    config: Config = _DEFAULT
    tuning: Tuning | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the last scan shows all that there is to know, and there is nothing to do."""
        if self.gpu.partition or self.device.vfio or self.tuning:
            return False
        return self.device.mps is None and (self.gpu.answers if self.device.admin else not self.gpu.problem)


def wish(dialect: Dialect, result: Result, gpu: Gpu, sharing: Sharing | None = None) -> Wish:
    """An administrator's claim changes nothing, so its config is not even read."""
    stack, shared = dialect.stack, result.shared or "-share-" in result.device
    passed = (
        result.device.endswith(names.VFIO) if stack.vfio_type else result.device_class == stack.vfio_class
    )
    if result.admin:
        if passed:
            raise GpuyardError(f"{result.device} cannot be passed through with admin access")
        return Wish(HeldDevice(result.device, True, gpu.uuid), gpu)
    if passed and shared:
        raise GpuyardError(f"{result.device} is shared, so it cannot be passed through")
    form = Form.VFIO if passed else Form.PARTITION if gpu.partition else Form.WHOLE
    try:
        position, config = _config(dialect, result, form)
        if shared and config.time_slice:
            raise GpuyardError(
                "sharing.timeSlicingConfig.interval would change a GPU that other claims share"
            )
    except GpuyardError as error:
        raise GpuyardError(f"the config for the request {result.request}: {error}") from None
    nodes = dialect.vfio_nodes(gpu, config) if passed else VfioNodes.NONE
    device = HeldDevice(
        result.device,
        False,
        gpu.uuid,
        result.shared,
        position if config.mps else None,
        nodes,
        portion=_portion(result, gpu, sharing),
    )
    # Making the daemon the GPU's only user would shut out whoever has the rest of it.
    tuning = Tuning(
        config.time_slice or None, (bool(config.mps) and form is Form.WHOLE and not shared) or None
    )
    return Wish(device, gpu, config, None if tuning == _UNTUNED else tuning)


def _portion(result: Result, gpu: Gpu, sharing: Sharing | None) -> float | None:
    by_count = sharing and sharing.shares
    name, whole = ("shares", by_count) if by_count else ("memory", (gpu.device_memory_mib or 0) * MIB)
    return (
        min(float(amount(result.consumed[name])) / whole, 1.0) if whole and name in result.consumed else None
    )


def _config(dialect: Dialect, result: Result, form: Form) -> tuple[int | None, Config]:
    """One that is meant for all requests passes over the devices that it does not suit."""
    for opaque in result.configs:
        if (config := dialect.read_config(opaque.parameters)) and config.form is form:
            return opaque.position, config
        if config and opaque.named:
            raise GpuyardError(f"kind is {config.kind!r}, and {result.device} is {form}")
    return None, _DEFAULT
