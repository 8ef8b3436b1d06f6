"""The commands of an AMC reset, run with the stand-in for xpu-smi on a simulated host."""

import os
import shutil
import subprocess

import pytest

from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.maintenance.images import SOURCES
from gpuyard.vendors.intel.maintenance.xpu_smi import amc_check_command, recovery_command


@pytest.fixture
def run(tmp_path):
    """Return the command's exit status, its output, and the addresses of the cards that it has reset."""
    (tmp_path / "bin").mkdir()
    shutil.copy(SOURCES / "xpu-smi", tmp_path / "bin")
    (tmp_path / "bin/xpu-smi").chmod(0o755)

    def run(host, command):
        env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "SYSFS": str(host.root / "sys")}
        before = {card.address: card.bindings for card in host.machine.cards}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
            until("the command to end", lambda: host.react() or process.poll() is not None)
            reset = [card.address for card in host.machine.cards if card.bindings != before[card.address]]
            return process.returncode, process.stdout.read(), reset

    return run


@pytest.mark.parametrize("command", [amc_check_command(SLOTS[1]), recovery_command("amc", SLOTS[1], None)])
def test_an_xpu_smi_that_reads_the_address_as_a_number_resets_nothing(simulate, run, command):
    status, output, reset = run(simulate("b60:2"), command)
    assert status == 1
    assert reset == []
    assert f"reads {SLOTS[1]} as a card's number" in output


def test_that_xpu_smi_still_resets_the_only_card_of_a_node(simulate, run):
    assert run(simulate("b60"), recovery_command("amc", SLOTS[0], None)) == (0, "", [SLOTS[0]])


def test_a_later_xpu_smi_resets_the_card_that_was_asked_for(simulate, run):
    host = simulate("b60:2")
    (host.root / "sys/kernel/simulated/xpu.later-release").touch()
    assert run(host, amc_check_command(SLOTS[1])) == (0, "", [])
    assert run(host, recovery_command("amc", SLOTS[1], None)) == (0, "", [SLOTS[1]])
