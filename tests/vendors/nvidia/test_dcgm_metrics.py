"""The series that are easy to get differently from DCGM Exporter."""

from gpuyard.domain.telemetry import GpuReport, Measure, Sample
from gpuyard.vendors.nvidia.hardware.nvml.child import sensors
from gpuyard.vendors.nvidia.profile.metrics import collect

BANDWIDTH = "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL"


def published(gpu, sample):
    families = collect([GpuReport("node", gpu, sample, (), None, ())])
    return {series.name: (series.labels, series.value) for family in families for series in family.samples}


def test_the_device_label_has_the_index_where_the_minor_differs(simulate, scanner):
    host = simulate("h100:2")
    with host.change() as machine:
        machine.cards[0].minor, machine.cards[1].minor = 3, 0
    nvidia = scanner("nvidia", host)
    nvidia.scan()
    found = [published(gpu, nvidia.backend.samples()[gpu.address])[BANDWIDTH] for gpu in nvidia.scan()]
    assert [(labels["gpu"], labels["device"], value) for labels, value in found] == [
        ("0", "nvidia0", 0),
        ("1", "nvidia1", 0),
    ]


def test_nvlink_bandwidth_is_a_rate_in_whole_thousands_of_kib(simulate, scanner, monkeypatch):
    (gpu,) = scanner("nvidia", simulate("h100")).scan()
    meter, found = sensors.GpuSensors(), []
    # The last counters are those after a reset.
    for now, sent, received in (
        (0, 10**6, 10**6),
        (5, 2 * 10**6, 2_504_000),
        (10, 2 * 10**6, 2_504_000),
        (15, 7, 7),
    ):
        monkeypatch.setattr(sensors.time, "monotonic", lambda now=now: now)
        counters = {Measure.LINK_SENT: sent * 1024, Measure.LINK_RECEIVED: received * 1024}
        found.append(
            published(gpu, Sample(now, meter.link_throughput(counters))).get(BANDWIDTH, (None, None))[1]
        )
    assert found == [None, 500, 0, None]
