"""Intel's DRM ioctls, against a stand-in driver that is compiled with the kernel's own headers.

These tests need no cluster, but the headers are installed with the cluster's programs.
"""

import json
import subprocess
import sys

import pytest

from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.names import SLOTS
from tests.support.drm import compile_driver
from tests.support.intel_sysfs import XE_IDLE, preloaded, write

# This script prints whether each GPU is integrated, and its sample once that has the awaited measure.
MEASURE = """
import asyncio, json, pathlib, sys
from gpuyard.vendors import registry
from gpuyard.vendors.hardware.host import Host

async def main():
    backend = registry.hardware_backend("intel", Host(pathlib.Path(sys.argv[1])), print)
    gpus = await backend.scan()
    while sys.argv[2:] and sys.argv[2] not in backend.samples()[gpus[0].address].values:
        await asyncio.sleep(0.1)
        await backend.scan()
    print(json.dumps([backend.samples()[g.address].values | {"integrated": g.integrated} for g in gpus]))

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def drm_driver(tmp_path_factory):
    return compile_driver(tmp_path_factory.mktemp("drm"))


@pytest.mark.parametrize(("region_mib", "memory"), [(7124, (14248, "driver")), (0, (None, None))])
def test_the_memory_query_agrees_with_the_kernels_headers(simulate, drm_driver, region_mib, memory):
    host = simulate("flex170,b60")
    env = preloaded(host, drm_driver, REGION_MIB=region_mib)
    shown = subprocess.check_output([GPUYARD, "discover", "--host-root", host.root, "-o", "json"], env=env)
    assert [(gpu["memoryMiB"], gpu["memorySource"]) for gpu in json.loads(shown)["gpus"]] == [memory] * 2


def measure(host, env, *awaited):
    command = [sys.executable, "-c", MEASURE, host.root, *awaited]
    return json.loads(subprocess.check_output(command, env=env, timeout=60))


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"REGION_MIB": 4096, "USED_MIB": 512}, (2**30, 7 * 2**30, False)),
        # The kernel hides the figure from a process with no CAP_PERFMON.
        ({"REGION_MIB": 4096}, (None, None, False)),
        ({"REGION_MIB": 0, "USED_MIB": 512}, (None, None, True)),
    ],
)
def test_the_drivers_memory_regions_describe_an_unknown_model(simulate, drm_driver, variables, wanted):
    host = simulate("flex170,b60")
    with host.change() as machine:
        for card in machine.cards:
            card.device_id = 0xFEFE
            card.sysfs = {}
    found = measure(host, preloaded(host, drm_driver, **variables))
    assert [tuple(map(gpu.get, ("memory_used", "memory_free", "integrated"))) for gpu in found] == [
        wanted
    ] * 2


@pytest.mark.parametrize(("variables", "busy"), [({"BUSY_PERCENT": 30}, 0.3), ({}, 1)])
def test_a_gt_that_never_idles_has_its_engines_sampled_if_that_is_allowed(
    simulate, drm_driver, variables, busy
):
    host = simulate("b60")
    write(host.root / "sys/bus/pci/devices" / SLOTS[0], {XE_IDLE.format(0): 1000})
    bits = {"event": "0-11", "engine_instance": "12-19", "engine_class": "20-27", "gt": "60-63"}
    pmu = {f"format/{field}": f"config:{span}" for field, span in bits.items()} | {"type": 23, "cpumask": 3}
    pmu |= {"events/engine-active-ticks": "event=0x02", "events/engine-total-ticks": "event=0x03"}
    write(host.root / "sys/bus/event_source/devices/xe_0000_18_00.0", pmu)
    (gpu,) = measure(host, preloaded(host, drm_driver, REGION_MIB=4096, **variables), "busy")
    assert gpu["busy"] == busy
