"""When NVLinks and their fabric give findings."""

from dataclasses import replace

import pytest

from gpuyard.api.health import FaultKind, Severity
from gpuyard.domain.partitioning import Partitioning
from gpuyard.domain.telemetry import Measure
from gpuyard.vendors.nvidia.hardware.capture.parser import read_capture
from gpuyard.vendors.nvidia.profile import fabric_health
from tests.support.checked_gpu import CheckedGpu

DOWN, UNHEALTHY, DEGRADED = FaultKind.NVLINK_DOWN, FaultKind.FABRIC_UNHEALTHY, FaultKind.FABRIC_DEGRADED
# Each flag is false, and the configuration is right.
SOUND_MASK = 0x1AA


def test_only_links_that_have_been_up_can_be_down():
    gpu = CheckedGpu()
    assert gpu.check(links_up=0) == gpu.check(after=600, links_up=0) == gpu.check(links_up=18) == set()
    assert gpu.check(links_up=17) == {DOWN}
    gpu.restart_agent()
    assert gpu.check(links_up=17) == {DOWN}
    assert gpu.check(links_up=18) == set()


@pytest.mark.parametrize("interruption", [CheckedGpu.restart_agent, CheckedGpu.check])
def test_links_have_two_minutes_to_train_after_a_boot_or_a_reset(interruption):
    gpu = CheckedGpu()
    gpu.check(links_up=18)
    interruption(gpu)
    assert gpu.check(links_up=0) == gpu.check(after=119, links_up=16) == set()
    assert gpu.check(after=1, links_up=16) == {DOWN}


def test_mig_mode_turns_the_links_off_without_a_finding():
    gpu = CheckedGpu()
    gpu.check(links_up=12)
    gpu.gpu = replace(gpu.gpu, partitioning=Partitioning("mig", enabled=True))
    for _ in range(2):
        assert gpu.check(after=600, links_up=0, fabric_unhealthy=1, fabric_limited=1) == set()


@pytest.mark.parametrize(
    ("summary", "mask", "kind", "evidence"),
    [
        (
            2,
            0x49A,
            UNHEALTHY,
            "the driver's summary is Unhealthy; a route is unhealthy; it is in no partition",
        ),
        (3, 0x1A9, DEGRADED, "the driver's summary is Limited Capacity; the bandwidth is degraded"),
        (0, 0x0A9, DEGRADED, "the bandwidth is degraded"),
        (0, 0xFAA, DEGRADED, "its configuration is wrong (code 15)"),
    ],
)
def test_the_fabrics_summary_and_mask_give_a_finding_until_they_are_sound(summary, mask, kind, evidence):
    gpu = CheckedGpu()
    assert gpu.check(**fabric_health.measures(summary, mask)) == {kind}
    assert gpu.findings[kind].evidence == evidence
    assert (gpu.findings[kind].severity is Severity.FAULT) == (kind is UNHEALTHY)
    assert gpu.check(**fabric_health.measures(1, SOUND_MASK)) == set()


@pytest.mark.parametrize(("summary", "mask"), [(0, 0), (1, SOUND_MASK), (0, 0x9A), (9, 0xFF)])
def test_a_flag_that_is_false_unsupported_or_only_about_routes_is_no_finding(summary, mask):
    assert CheckedGpu().check(**fabric_health.measures(summary, mask)) == set()


@pytest.mark.parametrize("name", ["h100", "gb200"])
def test_real_healthy_gpus_give_no_finding(real_capture, name):
    capture = read_capture(real_capture(name))
    assert capture.gpus()
    for described in capture.gpus():
        gpu, values = CheckedGpu(described), capture.values[described.address]
        assert gpu.check(**values) == gpu.check(after=3600, **values) == set()
        assert {FaultKind.REMAP_PENDING, FaultKind.MEMORY_WORN} <= gpu.verdicts.keys()
        assert values[Measure.SRAM_THRESHOLD_EXCEEDED] == 0


def test_a_real_gb200_with_degraded_bandwidth_would_warn(real_capture, tmp_path):
    edited = tmp_path / "degraded.xml"
    edited.write_text(real_capture("gb200").read_text().replace(">Full<", ">Degraded<", 1))
    capture = read_capture(edited)
    found = [CheckedGpu(gpu).check(**capture.values[gpu.address]) for gpu in capture.gpus()]
    assert found == [{DEGRADED}, set(), set(), set()]
