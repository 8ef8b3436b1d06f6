"""`gpuyard simulate load`."""

import pytest

from e2e.sandbox.names import SLOTS
from gpuyard.api.errors import GpuyardError
from gpuyard.simulator.partitions import write_mig


def test_the_command_sets_a_gpus_load(simulate, gpuyard, scanner):
    host = simulate("l4")
    assert gpuyard("simulate", "load", host.root, "40", "--gpu", SLOTS[0], "--memory", "3").returncode == 0
    (values,) = scanner("nvidia", host).measure()
    assert (values["busy"], values["memory_used"]) == (0.4, 3 * 2**20)


def test_a_load_that_cannot_be_is_refused(simulate):
    host = simulate("h100,b60")
    write_mig(host.root, SLOTS[0], [(19, 4, [1])])
    for arguments, cause in (
        ((SLOTS[1], 5), "not an NVIDIA GPU"),
        ((SLOTS[0], 5, 0, 3), "begins at slice 3; its instances begin at 4"),
        ((SLOTS[0], 5, 9985, 4), "only 9984 MiB"),
    ):
        with pytest.raises(GpuyardError, match=cause):
            host.set_load(*arguments)
