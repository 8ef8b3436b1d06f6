import asyncio
from contextlib import suppress

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.control_loop import ControlLoop, cancel_and_wait


def running(loop, script):
    async def run():
        async with asyncio.TaskGroup() as group:
            task = group.create_task(loop.run())
            await script()
            task.cancel()

    asyncio.run(run())


def test_a_failing_step_is_retried_until_its_problem_clears():
    seen, succeeded = [], asyncio.Event()

    async def step():
        seen.append(loop.problem)
        if len(seen) < 3:
            raise GpuyardError("no answer")
        succeeded.set()

    running(loop := ControlLoop("test", step, None), succeeded.wait)
    assert seen == ["starting", "no answer", "no answer"]
    assert loop.problem is None


def test_a_bug_in_a_step_is_not_swallowed():
    async def step():
        raise KeyError

    with pytest.raises(ExceptionGroup) as caught:
        running(ControlLoop("test", step, None), asyncio.Event().wait)
    assert caught.group_contains(KeyError)


def test_a_loop_stops_even_if_its_step_swallows_the_cancellation():
    steps = []

    async def step():
        steps.append(None)
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    running(ControlLoop("test", step, None), lambda: asyncio.sleep(0))
    assert len(steps) == 1


def test_run_and_wait_ignores_a_step_that_was_already_running():
    steps, release = [], asyncio.Event()

    async def step():
        steps.append(None)
        await release.wait()

    async def script():
        await asyncio.sleep(0)
        assert loop.stall_problem(stall_timeout=0)
        asyncio.get_running_loop().call_soon(release.set)
        await loop.run_and_wait()
        assert len(steps) == 2
        assert loop.stall_problem(stall_timeout=0) is None

    running(loop := ControlLoop("test", step, None), script)


def test_a_task_that_swallows_a_cancellation_is_still_ended(monkeypatch):
    monkeypatch.setattr("gpuyard.kube.control_loop._SECONDS_BETWEEN_CANCELLATIONS", 0.01)

    async def stubborn(began):
        began.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    async def run():
        task = asyncio.create_task(stubborn(began := asyncio.Event()))
        await began.wait()
        await cancel_and_wait([task])
        return task.cancelled()

    assert asyncio.run(run())
