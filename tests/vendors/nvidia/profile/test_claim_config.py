"""Parsing the opaque configs that claims for NVIDIA's DRA driver have."""

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.device_config import DeviceConfig, DeviceKind, MpsConfig
from gpuyard.vendors.nvidia.profile.claim_config import read_config
from tests.support.claim_configs import mps, nvidia_config, time_slicing

LIMIT = "defaultPinnedDeviceMemoryLimit"
LIMITS = "defaultPerDevicePinnedMemoryLimit"


def test_a_config_with_no_sharing_has_the_defaults():
    assert read_config(nvidia_config(sharing=None)) == DeviceConfig("GpuConfig", DeviceKind.WHOLE)


@pytest.mark.parametrize(("number", "interval"), list(enumerate(("Default", "Short", "Medium", "Long"))))
def test_each_time_slicing_interval_has_the_drivers_number(number, interval):
    assert read_config(time_slicing(interval)).time_slice == number


def test_every_mps_field_is_read():
    fields = {
        "defaultActiveThreadPercentage": 50,
        LIMIT: "1.5Gi",
        LIMITS: {"0": "1G", "1": 2**21},
        "multiUser": True,
    }
    assert read_config(mps("MigDeviceConfig", **fields)).mps == MpsConfig(50, 1536, {"0": 953, "1": 2}, True)


def test_every_iommu_field_is_read():
    iommu = {"backendPolicy": "PreferIommuFD", "enableAPIDevice": True}
    config = read_config(nvidia_config("VfioDeviceConfig", iommu=iommu))
    assert config.form is DeviceKind.VFIO
    assert config.prefer_iommufd is True
    assert config.api_device is True


@pytest.mark.parametrize(
    ("parameters", "field"),
    [
        ({}, "apiVersion"),
        (nvidia_config("ComputeDomain"), "kind"),
        (nvidia_config(hostPath="/etc"), "'hostPath'"),
        (nvidia_config(iommu={}), "'iommu'"),
        (nvidia_config(sharing="yes"), "sharing must be an object"),
        (nvidia_config(sharing={"strategy": "MPS", "timeSlicingConfig": {}}), "'timeSlicingConfig'"),
        (time_slicing("Long; reboot"), "sharing.timeSlicingConfig.interval"),
        (time_slicing("Long") | {"kind": "MigDeviceConfig"}, "'timeSlicingConfig'"),
        (mps(defaultActiveThreadPercentage=101), "defaultActiveThreadPercentage"),
        (mps(defaultActiveThreadPercentage="50\nquit"), "defaultActiveThreadPercentage"),
        (mps(**{LIMIT: "1Ki"}), LIMIT),
        (mps(**{LIMITS: {"0": "lots"}}), LIMITS),
        (mps(multiUser="true"), "multiUser"),
        (nvidia_config("VfioDeviceConfig", iommu={"backendPolicy": "Any"}), "iommu.backendPolicy"),
    ],
)
def test_a_malformed_config_is_refused_by_the_name_of_its_field(parameters, field):
    with pytest.raises(GpuyardError, match=field):
        read_config(parameters)
