"""nvidia-smi exits with 0 when a GPU lacks a setting, so its exit code proves nothing."""

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.device_config import GpuSettings


@pytest.fixture
def host(simulate):
    return simulate("l4")


@pytest.fixture
def tune(host, scanner):
    nvidia = scanner("nvidia", host)
    (gpu,) = nvidia.scan()
    return lambda **settings: nvidia.run(nvidia.backend.apply_settings(gpu, GpuSettings(**settings)))


@pytest.mark.parametrize("settings", [{"exclusive": True}, {"time_slice": 2}])
def test_a_setting_that_the_gpu_lacks_is_an_error(host, tune, settings):
    (host.root / ".simulator/unsupported-settings").touch()
    with pytest.raises(GpuyardError, match="not supported"):
        tune(**settings)


def test_a_gpu_that_lacks_a_setting_has_its_default_unless_it_says_otherwise(host, tune):
    unsupported = host.root / ".simulator/unsupported-settings"
    unsupported.touch()
    tune(exclusive=False, time_slice=0)
    unsupported.unlink()
    tune(exclusive=True)
    unsupported.touch()
    with pytest.raises(GpuyardError, match="is 'Exclusive_Process', and not DEFAULT"):
        tune(exclusive=False)
