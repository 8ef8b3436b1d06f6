"""Sets a GPU's compute mode and time slice with nvidia-smi."""

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.device_config import GpuSettings
from gpuyard.domain.gpu import Gpu
from gpuyard.vendors.nvidia.hardware.driver.installation import Driver
from gpuyard.vendors.nvidia.hardware.smi.command import Smi


async def tune(smi: Smi, driver: Driver, gpu: Gpu, settings: GpuSettings) -> None:
    name = gpu.uuid or gpu.address

    async def change(*arguments: str, to_default: bool) -> None:
        try:
            await smi.change(driver, *arguments)
        except GpuyardError as error:  # A GPU that lacks a setting already has its default.
            if not (to_default and "not supported" in str(error).lower()):
                raise

    if settings.exclusive is not None:
        wanted = "EXCLUSIVE_PROCESS" if settings.exclusive else "DEFAULT"
        await change("-i", name, "-c", wanted, to_default=not settings.exclusive)
        mode = await smi.query(driver, name, "compute_mode")
        lacks_modes = mode.startswith("[")  # nvidia-smi prints "[N/A]" or "[Not Supported]".
        if mode.upper() != wanted and (settings.exclusive or not lacks_modes):
            raise GpuyardError(f"the compute mode of {gpu.address} is {mode!r:.40}, and not {wanted}")
    interval = settings.time_slice
    if interval is not None:
        await change("compute-policy", "-i", name, "--set-timeslice", str(interval), to_default=not interval)
