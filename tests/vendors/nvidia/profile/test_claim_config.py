import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.device_config import DeviceConfig, DeviceKind, MpsConfig
from gpuyard.vendors.nvidia.profile.claim_config import read_config
from tests.support.claim_configs import mps, nvidia_config, time_slicing

LIMIT, LIMITS = "defaultPinnedDeviceMemoryLimit", "defaultPerDevicePinnedMemoryLimit"


def test_every_field_of_nvidias_configs_is_read():
    assert read_config(nvidia_config(sharing=None)) == DeviceConfig("GpuConfig", DeviceKind.WHOLE)
    assert [read_config(time_slicing(n)).time_slice for n in ("Default", "Short", "Medium", "Long")] == [
        0,
        1,
        2,
        3,
    ]
    fields = {
        "defaultActiveThreadPercentage": 50,
        LIMIT: "1.5Gi",
        LIMITS: {"0": "1G", "1": 2**21},
        "multiUser": True,
    }
    assert read_config(mps("MigDeviceConfig", **fields)).mps == MpsConfig(50, 1536, {"0": 953, "1": 2}, True)
    iommu = {"backendPolicy": "PreferIommuFD", "enableAPIDevice": True}
    passed = read_config(nvidia_config("VfioDeviceConfig", iommu=iommu))
    assert (passed.form, passed.prefer_iommufd, passed.api_device) == (DeviceKind.VFIO, True, True)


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
