"""Which GPUs a validation credits and blames, with the built-in stages and the policy's own."""

import time

import pytest

from gpuyard.api.clusterpolicy.validation import BUILT_IN_STAGES
from gpuyard.api.timestamps import timestamp
from gpuyard.domain.validation_stages import DRIVER_STAGE, INJECTION_STAGE, MAX_MESSAGE
from gpuyard.vendors.registry import vendor_profiles
from tests.controller.clusterpolicy.builders import spec
from tests.controller.validation.fake_node import BURN, SLOTS, A, B, C, FakeNode, ended, report, running

NO_IMAGE = {"waiting": {"reason": "ImagePullBackOff"}}


def started_node(mode="dra", **validation):
    node = FakeNode(mode, **validation)
    node.request()
    node.advance()
    return node


def record_of_one_gpu(*states):
    node = FakeNode(stages=[BURN | {"timeoutSeconds": 10}])
    node.set_gpu(B, InUse="True")
    node.set_gpu(C, InUse="True")
    node.request()
    node.advance()
    node.set_states([A], *states)
    node.pods[A,]["metadata"]["creationTimestamp"] = timestamp(time.time() - 301)
    return node.advance()


@pytest.mark.parametrize(
    ("bad", "passed", "failed"),
    [([B], [A, C], [B]), (SLOTS, [], []), ([], [], [])],
    ids=["one fails alone", "all fail alike", "none fails alone"],
)
def test_gpus_that_fail_together_are_tested_again_alone(bad, passed, failed):
    node = started_node()
    node.set_states(SLOTS, report("cuda"))
    assert node.advance() is None
    for slot in SLOTS:
        node.set_states([slot], report("cuda" if slot in bad else None))
    record = node.advance()
    assert (record.passed_gpus, record.failed_gpus, record.passed) == (passed, failed, "")


def test_a_device_plugins_gpus_that_fail_together_are_not_blamed():
    node = started_node("dp")
    node.set_states(SLOTS, report("cuda"))
    record = node.advance()
    assert (record.passed_gpus, record.failed_gpus, record.passed) == ([], [], "")


def test_a_device_plugins_partitions_prove_no_gpu():
    node = FakeNode("dp")
    instances = [{"profile": "3g.40gb", "start": 4, "uuid": "MIG-1"}]
    node.set_gpu(A, partition={"mode": "MIG", "instances": instances})
    node.request()
    node.advance()
    node.set_states(SLOTS, report())
    record = node.advance()
    assert record.passed
    assert record.passed_gpus == []


@pytest.mark.parametrize(
    ("states", "stage", "is_blamed"),
    [
        ([report("cuda")], "cuda", True),
        ([running(301)], "injection", True),
        ([report(), ended(1, "too slow")], "burn", True),
        ([report(), running(11)], "burn", True),
        ([NO_IMAGE], "injection", False),
        ([ended(1, "exec format error")], "injection", False),
        ([report("injection")], "injection", False),
        ([report("rdma")], "rdma", False),
        ([report(), ended(127, "not found")], "burn", False),
        ([report(), ended(137)], "burn", False),
    ],
)
def test_a_gpu_is_blamed_only_for_a_test_that_ran(states, stage, is_blamed):
    record = record_of_one_gpu(*states)
    assert [failed.name for failed in record.stages if failed.result == "failed"] == [stage]
    assert (record.passed_gpus, record.failed_gpus) == ([], [A] if is_blamed else [])


def test_a_stage_whose_image_cannot_be_pulled_fails_in_time_and_blames_no_gpu():
    assert record_of_one_gpu(report(), NO_IMAGE) is None
    long_ago = report()
    long_ago["terminated"]["finishedAt"] = timestamp(time.time() - 301)
    record = record_of_one_gpu(long_ago, NO_IMAGE)
    assert str(record.stages[-1]).endswith("stage-burn: ImagePullBackOff")
    assert (record.passed, record.failed_gpus) == ("", [])


def test_a_slow_start_does_not_shorten_the_time_to_run():
    assert record_of_one_gpu(running(1)) is None


def test_the_message_of_a_stage_is_the_end_of_its_output_as_text():
    record = record_of_one_gpu(report(), ended())
    assert str(record.stages[-1]) == "nvidia burn passed: warming up ?[32m412 TFLOPS"
    assert record.passed_gpus == [A]
    message = record_of_one_gpu(report(), ended(3, "x" * 2000 + "\nthe end")).stages[-1].message
    assert message.startswith("it exited with 3: x")
    assert (len(message), message[-9:]) == (MAX_MESSAGE, "x the end")


def test_a_run_starts_over_when_the_policys_stages_change():
    node = started_node()
    node.set_states(SLOTS, report())
    node.context.cache.policy.spec = spec(resourceRegistration="dra", validation={"stages": [BURN]})
    assert (node.advance(), node.advance()) == (None, None)
    assert node.pods[A, B, C]["spec"]["containers"][0]["name"] == "stage-burn"


def test_the_policy_reserves_the_name_of_every_built_in_stage():
    of_vendors = {
        name for profile in vendor_profiles().values() for name in profile.upstream.validation_stages
    }
    assert set(BUILT_IN_STAGES) == {DRIVER_STAGE, INJECTION_STAGE, *of_vendors}
