"""When `gpuyard reboot` does not ask the host. The hosts here are empty folders that have no program."""

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.gpuyard.reboot import reboot


@pytest.fixture
def root(tmp_path):
    (tmp_path / "sys").mkdir()
    (tmp_path / "proc/sys/kernel/random").mkdir(parents=True)
    (tmp_path / "proc/sys/kernel/random/boot_id").write_text("second\n")
    return tmp_path


def test_a_pod_that_runs_again_after_the_boot_does_nothing(root, capsys):
    reboot(root, "first")
    assert "has rebooted already" in capsys.readouterr().out


def test_a_host_without_systemd_is_an_error(root):
    with pytest.raises(GpuyardError, match="has no systemctl"):
        reboot(root, "second")


def test_a_host_whose_boot_is_unknown_is_not_asked(root):
    (root / "proc/sys/kernel/random/boot_id").unlink()
    with pytest.raises(GpuyardError, match="cannot read the boot ID"):
        reboot(root, "")
