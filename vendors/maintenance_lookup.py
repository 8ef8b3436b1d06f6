"""Finds the vendor that provides each kind of maintenance.

A GPURecoveryPlan says which vendor it is for, and so does a faulty GPU. Every other kind goes to the first
registered vendor that provides it.
"""

from collections.abc import Iterable
from functools import cache
from typing import TypeVar

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.maintenance import (
    DriverProvider,
    FirmwareProvider,
    KernelModuleProvider,
    ModeResetProvider,
    RecoveryProvider,
    ResetProvider,
    ToolkitProvider,
)
from gpuyard.vendors.registry import maintenance_providers

T = TypeVar("T")


@cache
def driver_provider() -> DriverProvider:
    return _first("drivers", (provider.driver for provider in maintenance_providers()))


@cache
def kernel_module_provider() -> KernelModuleProvider:
    return _first("kernel modules", (provider.kernel_module for provider in maintenance_providers()))


@cache
def firmware_provider() -> FirmwareProvider:
    return _first("firmware updates", (provider.firmware for provider in maintenance_providers()))


@cache
def mode_reset_provider() -> ModeResetProvider:
    return _first("resets for a mode change", (provider.mode_reset for provider in maintenance_providers()))


@cache
def toolkit_provider() -> ToolkitProvider:
    return _first("a container toolkit", (provider.toolkit for provider in maintenance_providers()))


@cache
def recovery_providers() -> dict[str, RecoveryProvider]:
    """Return the provider of each recovery type."""
    recoveries = [provider.recovery for provider in maintenance_providers() if provider.recovery]
    return {type_: recovery for recovery in recoveries for type_ in recovery.recovery_types}


@cache
def reset_providers() -> dict[str, ResetProvider]:
    """Return the provider of each vendor whose GPUs can be reset."""
    return {provider.reset.vendor: provider.reset for provider in maintenance_providers() if provider.reset}


def _first(what: str, candidates: Iterable[T | None]) -> T:
    for candidate in candidates:
        if candidate is not None:
            return candidate
    raise GpuyardError(f"no vendor in this build of gpuyard provides {what}")
