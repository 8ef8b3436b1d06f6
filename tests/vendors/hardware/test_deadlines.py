"""Which GPU, if any, is blamed when a driver is slow or does not answer."""

import asyncio
import os
import signal
import threading
import time

import pytest

from e2e.sandbox.names import SLOTS
from e2e.sandbox.processes import children
from gpuyard.vendors.hardware import child_process
from gpuyard.vendors.intel.hardware.sensors import Sensors
from gpuyard.vendors.nvidia.hardware.nvml.worker import KilledProcess
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(120)

SENSOR = "nvmlDeviceGetPowerUsage"


def set_answers(host, indexes, **answers):
    with host.change() as machine:
        for index in indexes:
            machine.cards[index].nvml |= answers


def pause(seconds):
    """A blocked event loop is what the agent sees of SIGSTOP or a frozen cgroup."""
    time.sleep(seconds)


def test_two_hung_gpus_of_eight_do_not_silence_the_others(simulate, scanner):
    host = simulate("l4:8")
    nvidia = scanner("nvidia", host, driver_timeout=1)
    nvidia.scan()
    host.fault(SLOTS[1], "hang")
    host.fault(SLOTS[7], "hang")
    assert nvidia.problems() == [None, "Hung", *[None] * 5, "Hung"]
    host.fault(SLOTS[0], "xid=79")
    nvidia.run(until(lambda: nvidia.incidents))
    assert [(incident.address, incident.xid) for incident in nvidia.incidents] == [(SLOTS[0], 79)]


def test_a_hang_that_the_second_try_does_not_repeat_blames_no_gpu(simulate, scanner):
    host = simulate("l4")
    others = set(children(os.getpid()))
    nvidia = scanner("nvidia", host, driver_timeout=1)
    nvidia.scan()
    (worker,) = set(children(os.getpid())) - others
    os.kill(worker, signal.SIGSTOP)
    assert nvidia.problems() == [None]
    assert worker not in children(os.getpid())


def test_a_pause_of_the_agent_with_its_nvml_process_is_not_a_hang(simulate, scanner):
    host = simulate("l4")
    others = set(children(os.getpid()))
    nvidia = scanner("nvidia", host, driver_timeout=1)
    nvidia.scan()
    (worker,) = set(children(os.getpid())) - others
    set_answers(host, [0], **{SENSOR: "hang"})

    async def paused_scan():
        scan = asyncio.create_task(nvidia.backend.scan())
        await until(lambda: host.has_hung(SENSOR))
        os.kill(worker, signal.SIGSTOP)
        set_answers(host, [0], **{SENSOR: 0})
        pause(1.2)
        asyncio.get_running_loop().call_later(0.05, os.kill, worker, signal.SIGCONT)
        return await scan

    assert [gpu.problem for gpu in nvidia.run(paused_scan())] == [None]
    assert set(children(os.getpid())) - others == {worker}


def test_a_pause_does_not_end_a_program_such_as_a_reset(tmp_path):
    fifo = tmp_path / "go"
    os.mkfifo(fifo)

    async def paused_run():
        process = await child_process.start("cat", ["/bin/cat", fifo], {})
        loop = asyncio.get_running_loop()
        loop.call_soon(pause, 1.2)
        loop.call_later(1.25, fifo.write_text, "done")
        return await child_process.finish(process, 1)

    assert asyncio.run(paused_run()).output == b"done"


def test_a_slow_driver_is_not_hung_though_reading_a_gpu_takes_several_timeouts(simulate, scanner):
    host = simulate("l4")
    set_answers(host, [0], milliseconds_a_call=100)
    began = time.monotonic()
    assert scanner("nvidia", host, driver_timeout=1).problems() == [None]
    assert time.monotonic() - began > 3


def test_a_hang_for_every_gpu_is_the_drivers_fault(simulate, scanner):
    host = simulate("l4:3")
    nvidia = scanner("nvidia", host, driver_timeout=0.5)
    nvidia.wait_for([None] * 3)
    set_answers(host, range(3), **{SENSOR: "hang"})
    assert nvidia.problems() == ["DriverHung"] * 3
    set_answers(host, range(3), **{SENSOR: 0})
    nvidia.wait_for([None] * 3)


def test_a_hang_at_the_restart_of_nvml_is_the_drivers_fault(simulate, scanner):
    host = simulate("l4:3")
    nvidia = scanner("nvidia", host, driver_timeout=0.5)
    nvidia.wait_for([None] * 3)
    with host.change() as machine:
        machine.nvml["hang"] = 1
        machine.cards[2].nvml[SENSOR] = "hang"
    assert nvidia.problems() == ["DriverHung"] * 3


def test_processes_that_two_gpus_keep_from_dying_leave_the_others_readable(simulate, scanner):
    class Unkillable:
        returncode = None

    nvidia = scanner("nvidia", simulate("l4:4"))
    killed = nvidia.backend._discovery._killed
    killed |= {Unkillable(): KilledProcess(float("-inf"), address) for address in SLOTS[:2] * 2}
    assert nvidia.problems() == ["Hung", "Hung", None, None]
    killed.clear()


@pytest.fixture
def blocked_reads(monkeypatch):
    """Maps an Intel GPU's address to the number of its next sensor reads that block until the test ends."""
    counts = {}
    ended = threading.Event()
    read = Sensors.read

    def blocking_read(sensors):
        if counts.get(address := sensors._folder.name):
            counts[address] -= 1
            ended.wait()
        return read(sensors)

    monkeypatch.setattr(Sensors, "read", blocking_read)
    yield counts
    ended.set()


@pytest.mark.parametrize(
    ("counts", "problems"),
    [
        ((1, 0, 0), [None, None, None]),
        ((2, 2, 0), ["Hung", "Hung", None]),
        ((2, 2, 2), ["DriverHung"] * 3),
    ],
)
def test_an_intel_gpu_is_blamed_only_for_two_reads_of_its_own(
    simulate, scanner, blocked_reads, counts, problems
):
    intel = scanner("intel", simulate("b60:3"), driver_timeout=0.5)
    blocked_reads |= zip(SLOTS, counts, strict=False)
    assert [intel.problems(), intel.problems()] == [problems] * 2


def test_a_pause_blames_no_intel_gpu(simulate, scanner, monkeypatch):
    intel = scanner("intel", simulate("b60"), driver_timeout=0.5)
    resumed = threading.Event()
    read = Sensors.read
    reads = []

    def read_once_resumed(sensors):
        reads.append(1)
        resumed.wait()
        return read(sensors)

    monkeypatch.setattr(Sensors, "read", read_once_resumed)

    async def paused_scan():
        scan = asyncio.create_task(intel.backend.scan())
        await until(lambda: reads)
        pause(1.1)
        asyncio.get_running_loop().call_later(0.05, resumed.set)
        return await scan

    assert [gpu.problem for gpu in intel.run(paused_scan())] == [None]
    assert reads == [1]
