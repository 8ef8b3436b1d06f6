"""Prepare and unprepare, called as the kubelet would call them."""

import json

from e2e.sandbox.kubeapi import claims
from e2e.sandbox.names import FLEX, GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario

SHARED = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}
NIC = "nic.example.com"


def opaque(parameters, driver=NVIDIA, source="FromClaim", requests=()):
    return {"source": source, "requests": requests, "opaque": {"driver": driver, "parameters": parameters}}


def gpu_config(**fields):
    return {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", **fields}


class TestRepeatedCalls(Scenario):
    def test_prepare_grants_the_gpu(self, bare_node):
        bare_node.simulate("h100:2")
        bare_node.start_agent("--rescan-interval=600")
        self.claim = bare_node.allocate("a", GPU[1])
        self.first = bare_node.prepare(self.claim)
        assert bare_node.granted_device_nodes(self.first) == SHARED | {"/dev/nvidia1"}

    def test_a_repeated_prepare_remakes_a_lost_spec(self, bare_node):
        next(bare_node.sandbox.cdi_dir.iterdir()).unlink()
        assert bare_node.prepare(self.claim) == self.first
        assert bare_node.granted_device_nodes(self.first) == SHARED | {"/dev/nvidia1"}

    def test_unprepare_can_be_repeated(self, bare_node):
        bare_node.api.delete(f"{claims(bare_node.namespace)}/a")
        bare_node.unprepare(self.claim)
        bare_node.unprepare(self.claim)
        assert bare_node.cdi_specs() == []
        assert bare_node.prepared_claims() == set()


def test_a_gpu_is_refused_to_a_second_claim_until_the_first_is_unprepared(bare_node):
    bare_node.simulate("h100")
    bare_node.start_agent()
    first = bare_node.allocate("first", GPU[0])
    second = bare_node.allocate("second", GPU[0])
    monitor = bare_node.allocate("monitor", bare_node.allocation_result(GPU[0], adminAccess=True))
    assert not bare_node.prepare(monitor).error
    assert not bare_node.prepare(first).error
    bare_node.api.delete(f"{claims(bare_node.namespace)}/first")
    bare_node.restart_agent()
    assert f"{GPU[0]} is still held by the claim with UID {first['uid']}" in bare_node.prepare(second).error
    assert "/dev/nvidia0" in bare_node.granted_device_nodes(bare_node.prepare(monitor))
    bare_node.unprepare(first)
    assert "/dev/nvidia0" in bare_node.granted_device_nodes(bare_node.prepare(second))


def test_each_driver_prepares_only_its_own_part_of_a_mixed_claim(bare_node):
    bare_node.simulate("h100:2,flex170")
    bare_node.start_agent()
    results = [
        bare_node.allocation_result(GPU[0], request="train/big"),
        bare_node.allocation_result(GPU[1], request="serve"),
        bare_node.allocation_result(FLEX[2], INTEL, "video"),
        bare_node.allocation_result("eth0", NIC, "network"),
    ]
    claim = bare_node.allocate("mixed", *results, config=[opaque({"mtu": 9000}, NIC)])
    nvidia = bare_node.prepare(claim)
    intel = bare_node.prepare(claim, INTEL)
    assert [(d.request_names, d.pool_name, d.device_name) for d in (*nvidia.devices, *intel.devices)] == [
        (["train"], bare_node.name, GPU[0]),
        (["serve"], bare_node.name, GPU[1]),
        (["video"], bare_node.name, FLEX[2]),
    ]
    bare_node.unprepare(claim)
    assert len(bare_node.cdi_specs()) == 1
    assert "/dev/dri/card1" in bare_node.granted_device_nodes(intel)


def test_one_bad_claim_does_not_fail_the_others_in_its_batch(bare_node):
    bare_node.simulate("h100:2")
    bare_node.start_agent()
    good = bare_node.allocate("good", GPU[0])
    pending = bare_node.api.create(
        claims(bare_node.namespace), {"metadata": {"name": "pending"}, "spec": {}}
    )["metadata"]
    bad = {
        "no longer exists": good | {"name": "absent", "uid": "1"},
        "was replaced": good | {"uid": "2"},
        "is not a UID": good | {"uid": "../../etc/x"},
        "is not the name": good | {"name": "..", "uid": "3"},
        "is not allocated": pending,
        "no GPU named gpu-0": bare_node.allocate("vendors-name", "gpu-0"),
        "are on elsewhere": bare_node.allocate("far", bare_node.allocation_result(GPU[1], pool="elsewhere")),
        "is still held": bare_node.allocate("twin", GPU[0]),
    }
    answers = bare_node.agent.plugin(NVIDIA).prepare(good, *bad.values())
    for cause, claim in bad.items():
        assert cause in answers[claim["uid"]].error
        bare_node.unprepare(claim)
    assert "/dev/nvidia0" in bare_node.granted_device_nodes(answers[good["uid"]])
    assert bare_node.prepared_claims() == {good["uid"]}


BAD = gpu_config(sharing={"strategy": "Turns"})


def test_only_the_config_that_wins_for_a_request_is_checked(bare_node):
    bare_node.simulate("h100")
    bare_node.start_agent()
    cases = [
        ([opaque(BAD)], True),
        ([opaque(BAD, requests=["gpu"])], True),
        ([opaque(gpu_config()), opaque(BAD, source="FromClass")], False),
        ([opaque(BAD), opaque(gpu_config(), requests=["gpu/big"])], False),
        ([opaque(BAD, requests=["other"])], False),
    ]
    for number, (config, refused) in enumerate(cases):
        results = (
            bare_node.allocation_result(GPU[0], request="gpu/big"),
            bare_node.allocation_result("eth0", NIC, "other"),
        )
        claim = bare_node.allocate(f"claim-{number}", *results, config=config)
        error = bare_node.prepare(claim).error
        assert ("request gpu: sharing.strategy is 'Turns'" in error) == refused
        assert bool(error) == refused
        bare_node.unprepare(claim)


def test_a_fresh_node_gets_its_device_nodes_made_or_the_missing_one_named(bare_node):
    host = bare_node.simulate("h100", uvm_loaded=False)
    for name in ("nvidia0", "nvidiactl"):
        (host.root / "dev" / name).unlink()
    bare_node.start_agent("--rescan-interval=600")
    claim = bare_node.allocate("a", GPU[0])
    assert "/dev/nvidia-uvm is missing" in bare_node.prepare(claim).error
    assert bare_node.cdi_specs() == []
    with host.change() as machine:
        machine.uvm_loaded = True
    assert bare_node.granted_device_nodes(bare_node.prepare(claim)) == SHARED | {"/dev/nvidia0"}
    node = bare_node.cdi_specs()[0]["devices"][0]["containerEdits"]["deviceNodes"][0]
    assert node["type"] == "c"
    assert node["major"] == 195
    assert node["minor"] == 0


def swap_minors(host):
    with host.change() as machine:
        for card in machine.cards:
            card.minor = 1 - card.minor
            card.bindings = card.bindings + 1


def test_prepare_notices_a_rebind_that_no_rescan_has_seen(bare_node):
    host = bare_node.simulate("h100:2")
    bare_node.start_agent("--rescan-interval=600")
    swap_minors(host)
    assert bare_node.granted_device_nodes(bare_node.prepare(bare_node.allocate("a", GPU[1]))) - SHARED == {
        "/dev/nvidia0"
    }


def test_a_claim_stays_on_its_gpu_when_minors_shift_or_a_neighbour_goes(bare_node):
    host = bare_node.simulate("h100:2")
    bare_node.start_agent()
    claim = bare_node.allocate("a", GPU[1])
    answer = bare_node.prepare(claim)
    bare_node.agent.process.stop()
    swap_minors(host)
    with host.change() as machine:
        del machine.cards[0]
    bare_node.start_agent()
    bare_node.wait_for_devices([GPU[1]])
    until(
        "the spec to follow the GPU",
        lambda: bare_node.granted_device_nodes(answer) - SHARED == {"/dev/nvidia0"},
    )
    assert bare_node.prepare(claim) == answer


def test_a_new_card_in_a_slot_is_recorded_as_a_replacement(bare_node):
    host = bare_node.simulate("h100")
    bare_node.start_agent()
    claim = bare_node.allocate("a", GPU[0])
    bare_node.prepare(claim)
    bare_node.agent.process.stop()
    with host.change() as machine:
        old = dict(machine.cards[0].nvml)
        machine.cards[0].nvml |= {"serial": "1650000000002", "uuid": "GPU-new"}
    bare_node.start_agent()
    message = bare_node.wait_for_event("GPUReplaced")
    assert message.index(old["serial"]) < message.index("1650000000002")
    assert not bare_node.prepare(claim).error
    assert f"had {old['uuid']} as {GPU[0]}, and now gets GPU-new" in bare_node.wait_for_event(
        "ClaimGotReplacement"
    )


def test_specs_follow_a_driver_upgrade(bare_node):
    host = bare_node.simulate("h100")
    bare_node.start_agent()
    bare_node.prepare(bare_node.allocate("a", GPU[0]))
    with host.change() as machine:
        machine.driver_version = machine.nvml["driver_version"] = "580.105.08"
    until("the new libraries", lambda: "libcuda.so.580.105.08" in json.dumps(bare_node.cdi_specs()))
    assert "570.86.15" not in json.dumps(bare_node.cdi_specs())
    until("the new version", lambda: "580.105.8" in json.dumps(bare_node.devices()))


class TestHungGpu(Scenario):
    def test_a_healthy_gpu_can_still_be_prepared(self, bare_node):
        self.host = bare_node.simulate("h100:2")
        bare_node.start_agent("--driver-timeout=2")
        self.on_hung = bare_node.allocate("on-hung", GPU[0])
        bare_node.prepare(self.on_hung)
        self.host.fault(SLOTS[0], "hang")
        assert not bare_node.prepare(bare_node.allocate("on-healthy", GPU[1])).error

    def test_the_hung_gpu_is_withdrawn(self, bare_node):
        bare_node.wait_for_devices([GPU[1]])
        assert "did not answer within 2 s" in bare_node.wait_for_event("GPUHung")
        assert 'gpuyard_agent_gpus{state="Hung",vendor="nvidia"} 1.0' in bare_node.agent.get("/metrics").text

    def test_its_claim_can_be_unprepared_but_not_prepared(self, bare_node):
        assert "did not answer" in bare_node.prepare(self.on_hung).error
        bare_node.unprepare(self.on_hung)

    def test_it_returns_once_it_answers(self, bare_node):
        self.host.fault(SLOTS[0], "clear")
        bare_node.wait_for_devices(GPU[:2])


def test_a_claim_is_granted_nothing_while_the_checkpoint_cannot_be_written(bare_node):
    bare_node.simulate("h100")
    bare_node.start_agent()
    obstacle = bare_node.state_dir / "checkpoint.json.spare"
    obstacle.mkdir()
    claim = bare_node.allocate("a", GPU[0])
    assert "cannot update the checkpoint" in bare_node.prepare(claim).error
    assert bare_node.cdi_specs() == []
    obstacle.rmdir()
    assert not bare_node.prepare(claim).error


def test_a_claim_is_released_only_if_neither_the_kubelet_nor_the_api_server_knows_it(bare_node):
    bare_node.simulate("h100:3")
    bare_node.start_agent("--rescan-interval=0.05")
    forgotten, dying, live = (
        bare_node.allocate(name, GPU[n]) for n, name in enumerate(("forgotten", "dying", "live"))
    )
    bare_node.agent.plugin(NVIDIA).prepare(forgotten, dying, live)
    known = json.dumps({"ClaimInfoStateList": [{"ClaimUID": dying["uid"]}]})
    (bare_node.sandbox.kubelet_root / "dra_manager_state").write_text(json.dumps({"Data": known}))
    for name in ("dying", "forgotten"):
        bare_node.api.delete(f"{claims(bare_node.namespace)}/{name}")
    assert "forgotten" in bare_node.wait_for_event("StaleClaimReleased")
    assert bare_node.prepared_claims() == {dying["uid"], live["uid"]}
    assert len(bare_node.cdi_specs()) == 2
