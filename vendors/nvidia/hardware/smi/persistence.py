"""Turns persistence mode off for a reset or a rebind, which it would block, and on again afterwards.

The mode is kept either by `nvidia-persistenced`, which holds the GPU open, or by the kernel driver, which
NVIDIA calls the legacy mode. nvidia-smi changes the first if it reaches the daemon, and else the second.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.nvidia.hardware.driver.installation import Driver
from gpuyard.vendors.nvidia.hardware.smi.command import Smi
from gpuyard.vendors.nvidia.hardware.smi.daemon_sockets import PERSISTENCE_DAEMON, socket_folders

log = logging.getLogger(__name__)


class Persistence:
    def __init__(self, smi: Smi) -> None:
        self._smi = smi
        self._was_enabled: dict[str, bool] = {}

    async def suspend(self, driver: Driver, address: str) -> None:
        """Turn persistence mode off.

        A failure is only logged: the reset or rebind will show if it mattered.
        """
        sockets = await asyncio.to_thread(socket_folders, driver)
        try:
            enabled = await self._smi.query(driver, address, "persistence_mode", sockets) != "Disabled"
        except GpuyardError:  # A GPU that needs a reset may answer no query.
            enabled = PERSISTENCE_DAEMON in sockets
        self._was_enabled[address] = enabled or self._was_enabled.get(address, False)
        if enabled:
            await self._set(driver, address, enabled=False)

    async def restore(self, driver: Driver, address: str) -> None:
        """Turn the mode on again if it was on.

        If an earlier agent suspended it, turn it on if the daemon runs.
        """
        enabled = self._was_enabled.pop(address, None)
        if enabled is None:
            enabled = PERSISTENCE_DAEMON in await asyncio.to_thread(socket_folders, driver)
        if enabled:
            await self._set(driver, address, enabled=True)

    async def _set(self, driver: Driver, address: str, *, enabled: bool) -> None:
        """Set the mode through the daemon, or else in the legacy way, which works for a rebound GPU."""
        sockets = await asyncio.to_thread(socket_folders, driver)
        ways: list[Mapping[str, Path | None]] = [sockets]
        if PERSISTENCE_DAEMON in sockets:
            ways.append({PERSISTENCE_DAEMON: None})
        wanted = "Enabled" if enabled else "Disabled"
        for way in ways:
            try:
                await self._smi.change(driver, "-i", address, "-pm", str(int(enabled)), sockets=way)
                mode = await self._smi.query(driver, address, "persistence_mode", way)
                if mode == wanted:
                    return
                reason = f"nvidia-smi still says {mode!r:.40}"
            except GpuyardError as error:
                reason = str(error)
            log.warning("persistence mode was not %s on %s: %s", wanted.lower(), address, reason)


async def reset(driver: Driver, addresses: Sequence[str], seconds: float) -> str:
    """Reset idle GPUs in one command, since NVLink peers may have to be reset together. Return its output."""
    smi = Smi(seconds)
    persistence = Persistence(smi)
    suspended = []
    try:
        for address in addresses:
            suspended.append(address)
            await persistence.suspend(driver, address)
        sockets = await asyncio.to_thread(socket_folders, driver)
        return await smi.change(driver, "-i", ",".join(addresses), "--gpu-reset", sockets=sockets)
    finally:
        for address in suspended:
            await persistence.restore(driver, address)
