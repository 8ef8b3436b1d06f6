"""Computes `charts/gpuyard/vendors.yaml`, from which the chart's admission policies learn the vendors."""

from gpuyard.allocator.device_classes import partition_and_vfio_classes
from gpuyard.vendors.registry import VENDORS, vendor_profiles


def chart_vendors() -> dict[str, list[str]]:
    drivers = [profile.driver for profile in vendor_profiles().values()]
    other_classes = [each.name for each in partition_and_vfio_classes(VENDORS, rebinding=False)]
    # Each vendor's class for whole GPUs is named after its driver.
    return {"drivers": drivers, "deviceClasses": [*drivers, *other_classes]}
