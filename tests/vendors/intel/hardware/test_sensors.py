"""Intel's power, temperatures and load, on trees of the shapes that real kernels make."""

import shutil
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import SLOTS
from gpuyard.domain.physicalgpu_status import to_status
from gpuyard.domain.telemetry import GpuReport, Sample
from gpuyard.vendors.intel.hardware import load, sensors
from gpuyard.vendors.intel.profile import metrics
from tests.support.intel_sysfs import XE_IDLE, write

REAL_TREES = Path(__file__).parents[5] / "shared/data/intel-sysfs"
MEGA = 10**6
I915_IDLE = "drm/card1/gt/gt{}/rc6_residency_ms"
OLD_I915_IDLE = "drm/card1/power/rc6_residency_ms"
FIGURES = ("core_temperature", "memory_temperature", "energy", "power_limit")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.monotonic())
    for module in (load, sensors):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def card(simulate, scanner, clock):
    """Make a GPU with only these sensors. Calling it lets time pass, writes files, and measures."""

    def make(model, files):
        host = simulate(model)
        folder = host.root / "sys/bus/pci/devices" / SLOTS[0]
        shutil.rmtree(folder / "hwmon")
        write(folder, files)
        intel = scanner("intel", host)

        def measure(changes=None, seconds=5):
            clock.now += seconds
            write(folder, changes or {})
            return intel.measure()[0]

        measure.intel = intel
        return measure

    return make


def hwmon(name="xe", number=3, **files):
    return {f"hwmon/hwmon{number}/{key}": value for key, value in (files | {"name": name}).items()}


def temperatures(**celsius):
    channels = enumerate(celsius.items(), 2)
    parts = ({f"temp{n}_label": label, f"temp{n}_input": value * 1000} for n, (label, value) in channels)
    return {name: value for part in parts for name, value in part.items()}


def inventory_limit(intel):
    return to_status(intel.scan()[0], "oneAPI").get("currentState", {}).get("powerLimitCurrentW")


SHAPES = {
    "only the package counts energy, and a critical limit is not the limit": (
        hwmon(energy1_input=0, energy2_input=29 * MEGA, power1_crit=380 * MEGA),
        (None, None, 29, None),
    ),
    "only a burst limit, among many temperatures": (
        hwmon(
            energy1_input=11 * MEGA,
            energy2_input=19 * MEGA,
            power1_cap=190 * MEGA,
            **temperatures(pkg=54, vram=56, mctrl=70, pcie=71, vram_ch_0=52),
        ),
        (54, 56, 11, 190),
    ),
    "only the package's channel": (
        hwmon(energy2_input=59 * MEGA, power2_max=55 * MEGA),
        (None, None, 59, 55),
    ),
    "the sustained limit comes first": (
        hwmon(power2_max=150 * MEGA, power1_cap=200 * MEGA),
        (None, None, None, 150),
    ),
    "a limit of 0 is disabled": (
        hwmon(power1_max=0, power1_cap=0, power2_cap=200 * MEGA, energy1_input=0),
        (None, None, None, 200),
    ),
    "only the memory's channels": (
        hwmon(**temperatures(mctrl=70, vram_ch_0=52, vram_ch_1=58)),
        (None, 58, None, None),
    ),
    "no labels": (hwmon(temp2_input=46000, temp3_input=48000), (46, 48, None, None)),
    "i915 with a tile's own hwmon first": (
        hwmon("i915_gt0", 1, energy1_input=MEGA)
        | hwmon("i915", temp1_input=61000, energy1_input=7 * MEGA, power1_max=300 * MEGA),
        (61, None, 7, 300),
    ),
    "no hwmon": ({}, (None,) * 4),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_layout_of_hwmon_gives_its_figures(card, shape):
    files, wanted = SHAPES[shape]
    measure = card("flex170" if "i915" in shape else "b60", files)
    values = measure()
    assert tuple(map(values.get, FIGURES)) == wanted
    assert inventory_limit(measure.intel) == wanted[-1]


@pytest.mark.parametrize(
    ("name", "address", "facts", "wanted"),
    [
        ("a380-xe", "0000:08:00.0", ("0x56a5", 6144), (56, 54, 59540.97052, 55)),
        ("b580", "0000:09:00.0", ("0xe20b", 12288), (54, 56, 11031.745544, 190)),
        ("b580-6.16", "0000:0b:00.0", ("0xe20b", 12288), (46, 48, 29523.753173, None)),
        ("tigerlake", "0000:00:02.0", ("0x9a49", None), (None,) * 4),
    ],
)
def test_the_trees_of_real_gpus(tmp_path, scanner, discover, name, address, facts, wanted):
    if not REAL_TREES.is_dir():
        pytest.skip("the real Intel sysfs trees in ../shared are absent")
    with tarfile.open(REAL_TREES / f"{name}.tar.gz") as archive:
        archive.extractall(tmp_path / "unpacked")
    (drm,) = tmp_path.glob("unpacked/*/card*")
    folder = tmp_path / "host/sys/bus/pci/devices" / address
    shutil.move(drm / "device", folder)
    shutil.move(drm, folder / "drm" / drm.name)
    (shown,) = discover("--host-root", tmp_path / "host")["gpus"]
    assert (shown["pciDeviceID"], shown["memoryMiB"]) == facts
    assert shown["kernelDriver"] == "xe"
    assert shown["usable"] is True
    assert shown["identity"] == "slot"
    intel = scanner("intel", SimpleNamespace(root=tmp_path / "host"))
    assert tuple(map(intel.measure()[0].get, FIGURES)) == wanted
    assert inventory_limit(intel) == wanted[-1]
    assert intel.scan()[0].integrated == (name == "tigerlake")


def test_the_inventory_keeps_the_latest_power_limit_through_a_suspend(card):
    measure = card("b60", hwmon(power1_cap=190 * MEGA))
    measure()
    measure(hwmon(power1_cap=120 * MEGA))
    assert "power_limit" not in measure({"power/runtime_status": "suspended"})
    assert inventory_limit(measure.intel) == 120


def test_power_follows_from_one_energy_counter_unless_that_went_down(card):
    measure = card("b60", {})
    steps = ((0, 100), (0, 600), (0, 50), (0, 200), (9000, 300), (9400, 400))
    found = [measure(hwmon(energy1_input=whole * MEGA, energy2_input=pkg * MEGA)) for whole, pkg in steps]
    assert [values.get("power") for values in found] == [None, 100, None, 30, None, 80]


def test_sensors_that_the_driver_makes_late_are_found(card):
    measure = card("b60", {})
    assert "core_temperature" not in measure(seconds=0)
    assert measure(hwmon(temp2_input=50000))["core_temperature"] == 50


@pytest.mark.parametrize(("model", "counter"), [("b60", XE_IDLE), ("max1550", I915_IDLE)])
def test_load_is_the_time_for_which_the_busiest_gt_was_not_idle(card, model, counter):
    measure = card(model, {})
    steps = {
        (1000, 1000): None,
        (6000, 6010): 0,
        (7250, 11000): 0.75,
        (12250, 14000): 0.4,
        (12250, 19000): 1,
        # The driver takes a counter that restarted for one that wrapped.
        (5_500_000, 24000): None,
        (5_504_500, 29000): 0.1,
        (10, 34000): None,
    }
    found = [measure({counter.format(gt): ms for gt, ms in enumerate(step)}).get("busy") for step in steps]
    assert found == list(steps.values())


def test_an_old_i915_gives_the_load_from_its_one_counter(card):
    measure = card("flex170", {})
    measure({OLD_I915_IDLE: 1000})
    assert measure({OLD_I915_IDLE: 3500})["busy"] == 0.5


def test_a_quick_second_check_repeats_the_load(card):
    measure = card("flex170", {})
    measure({OLD_I915_IDLE: 1000})
    measure({OLD_I915_IDLE: 3500})
    assert measure(seconds=0.01)["busy"] == 0.5


@pytest.mark.parametrize(
    "files", [{}, {I915_IDLE.format(0): 0}, {I915_IDLE.format(0): 9, "drm/card1/gt/gt0/rc6_enable": 0}]
)
def test_a_gpu_whose_counter_does_not_work_is_not_called_busy(card, files):
    measure = card("flex170", files)
    assert ["busy" in measure() for _ in range(3)] == [False] * 3


def runtime_pm(status, active, suspended, delay=1000):
    files = {"runtime_status": status, "runtime_active_time": active, "runtime_suspended_time": suspended}
    files |= {"control": "auto", "autosuspend_delay_ms": delay}
    return {f"power/{name}": value for name, value in files.items()}


def test_time_in_a_suspend_is_idle_although_the_counter_stood_still(card):
    measure = card("b60", {XE_IDLE.format(0): 1000} | hwmon(temp2_input=50000))
    measure(runtime_pm("active", 0, 0))
    assert measure(runtime_pm("suspended", 1000, 4000)) == {"asleep": 1, "busy": 0, "survivability": 0}
    assert measure(runtime_pm("suspended", 4000, 6000))["busy"] == 0.4
    assert measure(runtime_pm("active", 4500, 10500))["busy"] == 0
    assert measure(runtime_pm("active", 6500, 13500))["busy"] == 0.2
    assert measure(runtime_pm("active", 11500, 13500))["busy"] == 1


def test_only_an_idle_gpu_is_left_alone_for_long_enough_to_suspend(card):
    measure = card("flex170", runtime_pm("active", 0, 0, delay=10_000))
    idle_ms = (1000, 6000, 11000, 16000, 20000, 21000, 22000)
    seen = [
        measure({I915_IDLE.format(0): count} | hwmon("i915", temp1_input=1000 * check))["core_temperature"]
        for check, count in enumerate(idle_ms)
    ]
    assert seen == [0, 1, 1, 1, 4, 5, 6]


def test_readings_have_xpu_managers_names(simulate, scanner):
    (gpu,) = scanner("intel", simulate("b60")).scan()
    sample = Sample(1, {"busy": 0.25, "memory_used": 2**30, "memory_free": 3 * 2**30})
    found = {
        s.name: (s.labels, s.value)
        for family in metrics.collect([GpuReport("node", gpu, sample, (), None, ())])
        for s in family.samples
    }
    names = ("hw_gpu_utilization_ratio", "hw_memory_usage_bytes", "hw_memory_utilization_ratio")
    assert [found[name][1] for name in names] == [0.25, 2**30, 0.25]
    assert found[names[0]][0]["hw_gpu_task"] == "all"
    assert found["hw_gpu_info"][0]["hw_gpu_type"] == "discrete"
