"""Runs `nvidia-cuda-mps-control`. It exits with 0 when it refuses a setting, so each one is read back."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.nvidia.hardware.mps import orders

_PROGRAM = "nvidia-cuda-mps-control"
_THREADS = "default_active_thread_percentage"
_MEMORY = "default_device_pinned_mem_limit"
# NVIDIA's DRA driver passes the first flag, and NVIDIA's manual gives the second.
_MULTI_USER_FLAGS = ("-M", "-multiuser-server")
_NO_DAEMON = "Cannot find MPS control daemon process"
_MIB_IN_UNIT = {"M": 1, "G": 1024}
_MAX_OUTPUT_BYTES = 1000


class UnsupportedByDaemon(GpuyardError):
    """This driver's daemon cannot do what the claim asks, however often it is tried."""


class ControlProgram:
    """Starts and commands the control daemon of one group of devices."""

    def __init__(self, driver: Path, folder: Path, devices: Sequence[str], timeout: float) -> None:
        """`driver` is a folder with the driver's programs and libraries, and `devices` are UUIDs."""
        self._program = driver / _PROGRAM
        self._devices = devices
        self._timeout = timeout
        self._environment = {
            "PATH": f"{driver}:{os.defpath}",
            "LD_LIBRARY_PATH": str(driver),
            "CUDA_VISIBLE_DEVICES": ",".join(devices),
            orders.PIPE_VARIABLE: str(folder / orders.PIPE),
            "CUDA_MPS_LOG_DIRECTORY": str(folder),
        }

    def start(self, *, multi_user: bool) -> None:
        if not multi_user:
            self._run("-d")
            return
        for flag in _MULTI_USER_FLAGS:
            try:
                self._run("-d", flag)
            except GpuyardError as error:
                # With a flag that it does not know, the program starts no daemon and looks for a running one.
                if _NO_DAEMON not in str(error):
                    raise
            else:
                return
        raise UnsupportedByDaemon(
            f"its {_PROGRAM} has no multi-user mode; install a later driver, "
            "or remove sharing.mpsConfig.multiUser and run the claim's containers as one user"
        )

    def apply(self, commands: Sequence[str]) -> None:
        """Give the daemon an order's commands, and raise unless every setting then reads back."""
        limits = {}
        for command in commands:
            match command.split():
                case [name, percentage] if name == f"set_{_THREADS}":
                    self._set_thread_percentage(int(percentage))
                case [name, uuid, limit] if name == f"set_{_MEMORY}" and uuid in self._devices:
                    limits[uuid] = int(limit.removesuffix("M"))
                case _:
                    raise GpuyardError(f"this pod does not know the command {command!r:.100}; delete the pod")
        # Drivers 535 and 550 accept only a position among CUDA_VISIBLE_DEVICES. Given a UUID, they remove the
        # first device's limit. So UUIDs are tried first, and none may follow a position.
        by_position = {str(self._devices.index(uuid)): mib for uuid, mib in limits.items()}
        if self._set_memory_limits(limits) and (refused := self._set_memory_limits(by_position)):
            raise UnsupportedByDaemon(
                f"the daemon refused a pinned memory limit of {by_position[refused[0]]} MiB "
                f"for {self._devices[int(refused[0])]}"
            )

    def check(self) -> None:
        """Raise if the daemon does not answer."""
        self._run(command=f"get_{_THREADS}")

    def quit(self) -> None:
        self._run(command="quit")

    def _set_thread_percentage(self, percentage: int) -> None:
        self._run(command=f"set_{_THREADS} {percentage}")
        answer = self._run(command=f"get_{_THREADS}")
        if not re.fullmatch(rf"{percentage}(\.0*)?", answer):
            raise UnsupportedByDaemon(
                f"the daemon refused {percentage} for sharing.mpsConfig.defaultActiveThreadPercentage, "
                f"and still reports {answer!r}; it takes 1 to 100"
            )

    def _set_memory_limits(self, limits: Mapping[str, int]) -> list[str]:
        """Set each device's limit in MiB, and return the devices whose limits then do not read back."""
        for device, mib in limits.items():
            self._run(command=f"set_{_MEMORY} {device} {mib}M")
        return [device for device, mib in limits.items() if not self._has_memory_limit(device, mib)]

    def _has_memory_limit(self, device: str, mib: int) -> bool:
        """Return whether the limit reads back. From 1 GiB on, the daemon rounds down to whole GiB."""
        amount = re.fullmatch(r"([0-9]+)([MG])", self._run(command=f"get_{_MEMORY} {device}"))
        return amount is not None and int(amount[1]) == mib // _MIB_IN_UNIT[amount[2]]

    def _run(self, *flags: str, command: str = "") -> str:
        """Run the program, and return what it printed as one line."""
        failure = None
        with tempfile.TemporaryFile() as output:  # A pipe would never close, because the daemon inherits it.
            try:
                subprocess.run(
                    [self._program, *flags],
                    input=f"{command}\n".encode(),
                    stdout=output,
                    stderr=output,
                    env=self._environment,
                    timeout=self._timeout,
                    check=True,
                )
            except (OSError, subprocess.SubprocessError) as error:
                failure = error
            output.seek(0)
            said = " ".join(output.read(_MAX_OUTPUT_BYTES).decode(errors="replace").split())
        if failure:
            raise GpuyardError(f"{_PROGRAM} failed: {said or failure}")
        return said
