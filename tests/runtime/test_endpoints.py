"""What the probes show. Any pod can read them."""

import asyncio

import pytest

from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.runtime import endpoints


@pytest.mark.parametrize(
    ("describe", "redact_errors"),
    [(endpoints.failing_loops, True), (endpoints.failing_loops_without_causes, False)],
)
def test_a_probe_quotes_no_error_that_may_name_a_pod(describe, redact_errors):
    async def fail():
        raise ApiError(500, "PATCH /api/v1/namespaces/vision/pods/train got 500")

    async def run_once():
        loop = ControlLoop("claims", fail, None, redact_errors=redact_errors)
        task = asyncio.create_task(loop.run())
        await loop.run_and_wait()
        task.cancel()
        return loop

    loop = asyncio.run(run_once())
    assert "/vision/" in loop.problem
    assert describe([loop]) == ["claims: it is failing, and the log has the cause"]
