"""What `kubectl gpu remediation` writes, and what it refuses."""

import asyncio
from types import SimpleNamespace

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpuremediation.names import RESUME_ANNOTATION
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.cli.kubectl.commands import remediation
from gpuyard.kube.kinds import CLUSTER_POLICY, GPU_REMEDIATION
from tests.controller.gpuremediation.fleet import faulty, marked
from tests.controller.maintenance.fake_cluster import FakeApi

PLACE = "node-0/0000:18:00.0"


def api_with(fleet):
    api = FakeApi()
    one = fleet.remediation
    item = {
        name: part.model_dump(mode="json", by_alias=True, exclude_none=True)
        for name, part in (("spec", one.spec), ("status", one.status))
    }
    api.add(GPU_REMEDIATION, {"metadata": {"name": one.name, "uid": "1"}, **item})
    return api


def run(api, command, *arguments, **flags):
    async def client():
        return api

    async def query_controller(*_, **__):
        return {"gpus": [], "history": []}

    session = SimpleNamespace(client=client, query_controller=query_controller)
    return asyncio.run(command(session, *arguments, **flags))


@pytest.mark.parametrize("gpu", [PLACE, " NODE-0/18:00.0 ", "gpu-NODE-0-0", "node-0-0"])
def test_an_approval_starts_the_step_that_waits(gpu):
    fleet = faulty(mode="approve")
    api = api_with(fleet)
    run(api, remediation.approve, gpu, step="reset")
    fleet.edit_spec(**api.patched[0]["spec"])
    assert fleet.rollouts()


@pytest.mark.parametrize(
    ("action", "gpu", "error"),
    [
        ("Reboot", PLACE, "is Reboot, and not Reset"),
        ("Inspect", PLACE, "no step"),
        ("Reset", "", "no remediation"),
    ],
)
def test_an_approval_of_something_else_is_refused(action, gpu, error):
    api = api_with(faulty(action, mode="approve"))
    with pytest.raises(GpuyardError, match=error):
        run(api, remediation.approve, gpu, step="Reset")
    assert api.patched == []


def test_a_release_lifts_the_hold_unless_it_is_a_dry_run():
    fleet = marked()
    api = api_with(fleet)
    run(api, remediation.release, PLACE, dry_run=True)
    assert api.patched == []
    run(api, remediation.release, PLACE)
    fleet.edit_spec(**api.patched[0]["spec"])
    assert not fleet.holds


@pytest.mark.parametrize(
    ("reason", "annotations"), [("CircuitBreakerOpen", [RESUME_ANNOTATION]), ("Watching", [])]
)
def test_only_an_open_circuit_breaker_is_resumed(reason, annotations):
    api = FakeApi()
    status = {"conditions": [{"type": "RemediationReady", "reason": reason}]}
    api.add(CLUSTER_POLICY, {"metadata": {"name": "default"}, "status": status})
    run(api, remediation.resume)
    assert list(api.of_kind(CLUSTER_POLICY)[0]["metadata"].get("annotations", ())) == annotations


def test_the_report_has_the_attempts_but_not_the_pods_that_were_in_their_way():
    fleet = faulty("Reboot")
    fleet.finish(MaintenanceStep.EVICTING, "team-a/training is still there")
    fleet.settle(300)
    fleet.survive()
    result = run(api_with(fleet), remediation.report, PLACE)
    assert [attempt["outcome"] for attempt in result.data["remediation"]["attempts"]] == [
        "NotRun",
        "FaultRemained",
    ]
    assert "team-a" not in str(result)
