"""Gives a device in `dra` mode the extended resource that it has in `dp` mode."""

from dataclasses import replace

from gpuyard.domain.gpu import Gpu
from gpuyard.vendors.profile import VendorProfile


def with_extended_resource(profile: VendorProfile, device: Gpu, plugin_resource: str | None) -> Gpu:
    """Return the device as a ResourceSlice lists it. `plugin_resource` is its resource in `dp` mode.

    A whole GPU under the usual name is left as it is, like one from the vendor's own DRA driver.
    """
    upstream = profile.upstream
    # Intel's device plugin and its DRA driver use different names, so there is no name to carry over.
    has_same_names = upstream.class_resource in upstream.gpu_resources
    is_usual = plugin_resource == upstream.class_resource and not device.partition
    if not (has_same_names and plugin_resource) or is_usual or device.passthrough:
        return device
    return replace(device, extended_resource=plugin_resource)
