"""Which out-of-service GPUs a validation tests, and how their pods get them."""

import time

import pytest

from gpuyard.controller.validation.runner import ValidationRunner
from gpuyard.domain.node_annotations import parse_validation
from gpuyard.kube.errors import ApiError
from tests.controller.validation.fake_node import FOLLOWED, SLOTS, A, Api, B, C, FakeNode, report


@pytest.fixture
def skip_ahead(monkeypatch):
    def skip(seconds):
        later = time.time() + seconds
        monkeypatch.setattr(time, "time", lambda: later)

    return skip


def node_with_only_b_free(mode="dra", api=None, **gpu):
    node = FakeNode(mode, api)
    node.set_gpu(A, InUse="True")
    node.set_gpu(B, **{"Cordoned": "True"} | gpu)
    node.set_gpu(C, InUse="True")
    node.enter_validating([B])
    return node


def allocated_devices(claim):
    return [result["device"] for result in claim["status"]["allocation"]["devices"]["results"]]


@pytest.mark.parametrize("mode", ["dra", "dp"])
def test_a_maintenance_tests_its_cordoned_card_and_leaves_busy_neighbours_alone(mode):
    node = node_with_only_b_free(mode)
    assert node.advance() is None
    assert list(node.pods) == [(B,)]
    assert allocated_devices(node.claim(B)) == ["gpu-0000-19-00-0"]
    assert node.pods[B,]["spec"]["containers"][0]["resources"] == {"limits": {}, "claims": [{"name": "gpus"}]}
    node.set_states([B], report())
    node.runner = ValidationRunner(node.context)  # Another controller has taken over.
    record = node.advance()
    assert (record.passed_gpus, record.failed_gpus) == ([B], [])
    assert not node.pods


def test_a_card_that_was_cordoned_to_excuse_it_is_not_tested():
    node = FakeNode()
    node.set_gpu(B, Cordoned="True")
    node.enter_validating([])
    node.advance()
    assert list(node.pods) == [(A, C)]


def test_a_card_whose_cordon_has_yet_to_take_effect_is_left_to_the_scheduler():
    node = node_with_only_b_free(Cordoned="False StillOnOffer")
    node.advance()
    assert "status" not in node.claim(B)


def test_the_failure_of_a_cordoned_card_does_not_fail_its_node():
    node = FakeNode()
    node.set_gpu(B, Cordoned="True")
    node.request(B)
    node.advance()
    node.set_states([A, C], report())
    node.set_states([B], report("cuda"))
    record = node.advance()
    assert (record.passed_gpus, record.failed_gpus) == ([A, C], [B])
    assert record.passed == record.hardware
    assert list(map(str, record.gpus)) == [f"{B} failed: cuda: m"]


def test_a_card_that_a_tenant_holds_is_never_allocated(skip_ahead):
    node = node_with_only_b_free(InUse="True")
    assert node.advance() is None
    skip_ahead(31)
    record = node.advance()
    assert list(map(str, record.gpus)) == [f"{B} skipped: a pod still holds it"]
    assert not node.api.created


@pytest.mark.parametrize(
    ("gpu", "reason"),
    [
        ({"HardwareHealthy": "False Lost"}, "it does not answer"),
        ({"partition": {"mode": "MIG"}}, "has no partition"),
        ({"Configured": "False Partitioning"}, "being changed"),
    ],
)
def test_a_card_that_no_pod_could_test_is_skipped_with_the_reason(gpu, reason):
    record = node_with_only_b_free(**gpu).advance()
    assert (record.passed_gpus, record.failed_gpus) == ([], [])
    assert reason in record.gpus[0].message


def test_a_partitioned_card_is_tested_through_a_partition():
    instance = {"profile": "3g.40gb", "start": 4, "uuid": "MIG-1"}
    node = node_with_only_b_free(partition={"mode": "MIG", "instances": [instance]})
    node.advance()
    assert allocated_devices(node.claim(B)) == ["gpu-0000-19-00-0-mig-3g40gb-9-4-7"]


def test_a_cluster_without_dra_skips_the_card():
    class ApiWithoutDra(Api):
        async def create(self, path, body):
            assert "resourceclaims" in path
            raise ApiError(404, "the server could not find the requested resource")

    assert (
        "serves no ResourceClaims" in node_with_only_b_free("dp", ApiWithoutDra()).advance().gpus[0].message
    )


def test_a_result_does_not_count_for_another_card_in_the_slot():
    node = node_with_only_b_free()
    node.advance()
    node.set_states([B], report())
    node.set_gpu(B, Cordoned="True", uuid="another")
    assert node.advance().passed_gpus == []


def test_a_maintenance_leaves_a_request_for_a_gpu_to_a_later_run():
    node = node_with_only_b_free(HardwareHealthy="False Lost")
    node.request(A)
    assert node.advance().request == ""


def validated_node():
    node = FakeNode(enabled=True)
    node.advance()
    node.set_states(SLOTS, report())
    assert node.advance().passed_gpus == SLOTS
    assert not node.due_runs()
    return node


@pytest.mark.parametrize(("failing", "is_retried"), [("cuda", False), ("injection", True)])
def test_a_followed_fault_makes_a_validation_due_until_there_is_a_verdict(skip_ahead, failing, is_retried):
    node = validated_node()
    node.set_gpu(B, faults=[FOLLOWED])
    node.advance()
    node.set_states([A, C], report())
    node.set_states([B], report(failing))
    assert node.advance().gpus[0].faults == ("f1",)
    assert not node.due_runs()
    skip_ahead(601)
    assert bool(node.due_runs()) == is_retried


def test_a_card_that_is_withdrawn_before_its_pod_is_scheduled_does_not_hold_up_the_others():
    node = FakeNode(enabled=True)
    node.advance()
    node.set_gpu(B, faults=[FOLLOWED])
    assert (node.advance(), node.advance()) == (None, None)
    assert set(node.pods) == {(A, C), (B,)}


def test_a_card_with_a_fault_of_its_own_is_not_tested_unasked():
    node = validated_node()
    node.set_gpu(B, faults=[FOLLOWED, {"id": "f2", "kind": "XidError"}])
    assert not node.due_runs()


def test_the_record_of_an_earlier_release_opens():
    stage = '{"vendor": "nvidia", "name": "cuda", "result": "passed", "message": ""}'
    record = parse_validation(f'{{"version": 1, "token": "t", "stages": [{stage}], "passed": "h"}}')
    assert (record.token, len(record.stages), record.gpus) == ("t", 1, [])
