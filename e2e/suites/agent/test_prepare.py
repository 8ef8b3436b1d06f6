import json

from e2e.sandbox.kubeapi import claims
from e2e.sandbox.names import FLEX, GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.waiting import until

SHARED = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}
NIC = "nic.example.com"


def opaque(parameters, driver=NVIDIA, source="FromClaim", requests=()):
    return {"source": source, "requests": requests, "opaque": {"driver": driver, "parameters": parameters}}


def gpu_config(**fields):
    return {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", **fields}


def test_prepare_and_unprepare_can_be_repeated_and_prepare_remakes_a_lost_spec(bare):
    bare.simulate("h100:2")
    bare.start("--rescan-interval=600")
    claim = bare.allocate("a", GPU[1])
    first = bare.prepare(claim)
    assert bare.granted(first) == SHARED | {"/dev/nvidia1"}
    next(bare.node.cdi_dir.iterdir()).unlink()
    assert bare.prepare(claim) == first
    assert bare.granted(first) == SHARED | {"/dev/nvidia1"}
    bare.api.delete(f"{claims(bare.namespace)}/a")
    bare.unprepare(claim)
    bare.unprepare(claim)
    assert (bare.specs(), bare.held()) == ([], set())


def test_a_gpu_is_refused_to_a_second_claim_until_the_first_is_unprepared(bare):
    bare.simulate("h100")
    bare.start()
    first, second = bare.allocate("first", GPU[0]), bare.allocate("second", GPU[0])
    monitor = bare.allocate("monitor", bare.result(GPU[0], adminAccess=True))
    assert not bare.prepare(monitor).error
    assert not bare.prepare(first).error
    bare.api.delete(f"{claims(bare.namespace)}/first")
    bare.restart()
    assert f"{GPU[0]} is still held by the claim with UID {first['uid']}" in bare.prepare(second).error
    assert "/dev/nvidia0" in bare.granted(bare.prepare(monitor))
    bare.unprepare(first)
    assert "/dev/nvidia0" in bare.granted(bare.prepare(second))


def test_each_driver_prepares_only_its_own_part_of_a_mixed_claim(bare):
    bare.simulate("h100:2,flex170")
    bare.start()
    results = [
        bare.result(GPU[0], request="train/big"),
        bare.result(GPU[1], request="serve"),
        bare.result(FLEX[2], INTEL, "video"),
        bare.result("eth0", NIC, "network"),
    ]
    claim = bare.allocate("mixed", *results, config=[opaque({"mtu": 9000}, NIC)])
    nvidia, intel = bare.prepare(claim), bare.prepare(claim, INTEL)
    assert [(d.request_names, d.pool_name, d.device_name) for d in (*nvidia.devices, *intel.devices)] == [
        (["train"], bare.node.name, GPU[0]),
        (["serve"], bare.node.name, GPU[1]),
        (["video"], bare.node.name, FLEX[2]),
    ]
    bare.unprepare(claim)
    assert len(bare.specs()) == 1
    assert "/dev/dri/card1" in bare.granted(intel)


def test_one_bad_claim_does_not_fail_the_others_in_its_batch(bare):
    bare.simulate("h100:2")
    bare.start()
    good = bare.allocate("good", GPU[0])
    pending = bare.api.create(claims(bare.namespace), {"metadata": {"name": "pending"}, "spec": {}})[
        "metadata"
    ]
    bad = {
        "no longer exists": good | {"name": "absent", "uid": "1"},
        "was replaced": good | {"uid": "2"},
        "is not a UID": good | {"uid": "../../etc/x"},
        "is not the name": good | {"name": "..", "uid": "3"},
        "is not allocated": pending,
        "no GPU named gpu-0": bare.allocate("vendors-name", "gpu-0"),
        "are on elsewhere": bare.allocate("far", bare.result(GPU[1], pool="elsewhere")),
        "is still held": bare.allocate("twin", GPU[0]),
    }
    answers = bare.agent.plugin(NVIDIA).prepare(good, *bad.values())
    for cause, claim in bad.items():
        assert cause in answers[claim["uid"]].error
        bare.unprepare(claim)
    assert "/dev/nvidia0" in bare.granted(answers[good["uid"]])
    assert bare.held() == {good["uid"]}


BAD = gpu_config(sharing={"strategy": "Turns"})


def test_the_config_that_wins_for_a_request_is_checked_and_no_other(bare):
    bare.simulate("h100")
    bare.start()
    cases = [
        ([opaque(BAD)], True),
        ([opaque(BAD, requests=["gpu"])], True),
        ([opaque(gpu_config()), opaque(BAD, source="FromClass")], False),
        ([opaque(BAD), opaque(gpu_config(), requests=["gpu/big"])], False),
        ([opaque(BAD, requests=["other"])], False),
    ]
    for number, (config, refused) in enumerate(cases):
        results = bare.result(GPU[0], request="gpu/big"), bare.result("eth0", NIC, "other")
        claim = bare.allocate(f"claim-{number}", *results, config=config)
        error = bare.prepare(claim).error
        assert ("request gpu: sharing.strategy is 'Turns'" in error, bool(error)) == (refused, refused)
        bare.unprepare(claim)


def test_a_fresh_node_gets_its_device_nodes_made_or_the_missing_one_named(bare):
    host = bare.simulate("h100", uvm_loaded=False)
    for name in ("nvidia0", "nvidiactl"):
        (host.root / "dev" / name).unlink()
    bare.start("--rescan-interval=600")
    claim = bare.allocate("a", GPU[0])
    assert "/dev/nvidia-uvm is missing" in bare.prepare(claim).error
    assert bare.specs() == []
    with host.change() as machine:
        machine.uvm_loaded = True
    assert bare.granted(bare.prepare(claim)) == SHARED | {"/dev/nvidia0"}
    node = bare.specs()[0]["devices"][0]["containerEdits"]["deviceNodes"][0]
    assert (node["type"], node["major"], node["minor"]) == ("c", 195, 0)


def swap_minors(host):
    with host.change() as machine:
        for card in machine.cards:
            card.minor, card.bindings = 1 - card.minor, card.bindings + 1


def test_prepare_notices_a_rebind_that_no_rescan_has_seen(bare):
    host = bare.simulate("h100:2")
    bare.start("--rescan-interval=600")
    swap_minors(host)
    assert bare.granted(bare.prepare(bare.allocate("a", GPU[1]))) - SHARED == {"/dev/nvidia0"}


def test_a_claim_stays_on_its_card_when_minors_shift_or_a_neighbour_goes(bare):
    host = bare.simulate("h100:2")
    bare.start()
    answer = bare.prepare(claim := bare.allocate("a", GPU[1]))
    bare.agent.process.stop()
    swap_minors(host)
    with host.change() as machine:
        del machine.cards[0]
    bare.start()
    bare.wait_for_offer([GPU[1]])
    until("the spec to follow the card", lambda: bare.granted(answer) - SHARED == {"/dev/nvidia0"})
    assert bare.prepare(claim) == answer


def test_a_new_card_in_a_slot_is_recorded_as_a_replacement(bare):
    host = bare.simulate("h100")
    bare.start()
    bare.prepare(claim := bare.allocate("a", GPU[0]))
    bare.agent.process.stop()
    with host.change() as machine:
        old = dict(machine.cards[0].nvml)
        machine.cards[0].nvml |= {"serial": "1650000000002", "uuid": "GPU-new"}
    bare.start()
    message = bare.wait_for_event("GPUReplaced")
    assert message.index(old["serial"]) < message.index("1650000000002")
    assert not bare.prepare(claim).error
    assert f"had {old['uuid']} as {GPU[0]}, and now gets GPU-new" in bare.wait_for_event(
        "ClaimGotReplacement"
    )


def test_specs_follow_a_driver_upgrade(bare):
    host = bare.simulate("h100")
    bare.start()
    bare.prepare(bare.allocate("a", GPU[0]))
    with host.change() as machine:
        machine.driver_version = machine.nvml["driver_version"] = "580.105.08"
    until("the new libraries", lambda: "libcuda.so.580.105.08" in json.dumps(bare.specs()))
    assert "570.86.15" not in json.dumps(bare.specs())
    until("the new version", lambda: "580.105.8" in json.dumps(bare.devices()))


def test_a_hung_gpu_is_withdrawn_while_prepare_unprepare_and_metrics_keep_answering(bare):
    host = bare.simulate("h100:2")
    bare.start("--driver-timeout=2")
    bare.prepare(on_hung := bare.allocate("on-hung", GPU[0]))
    host.fault(SLOTS[0], "hang")
    assert not bare.prepare(bare.allocate("on-healthy", GPU[1])).error
    bare.wait_for_offer([GPU[1]])
    assert "did not answer within 2 s" in bare.wait_for_event("GPUHung")
    assert 'gpuyard_agent_gpus{state="Hung",vendor="nvidia"} 1.0' in bare.agent.get("/metrics").text
    assert "did not answer" in bare.prepare(on_hung).error
    bare.unprepare(on_hung)
    host.fault(SLOTS[0], "clear")
    bare.wait_for_offer(GPU[:2])


def test_a_checkpoint_that_cannot_be_written_fails_the_claim_and_grants_nothing(bare):
    bare.simulate("h100")
    bare.start()
    (obstacle := bare.state_dir / "checkpoint.json.spare").mkdir()
    claim = bare.allocate("a", GPU[0])
    assert "cannot update the checkpoint" in bare.prepare(claim).error
    assert bare.specs() == []
    obstacle.rmdir()
    assert not bare.prepare(claim).error


def test_only_a_hold_that_both_the_kubelet_and_the_api_server_forgot_is_swept(bare):
    bare.simulate("h100:3")
    bare.start("--rescan-interval=0.05")
    forgotten, dying, live = (
        bare.allocate(name, GPU[n]) for n, name in enumerate(("forgotten", "dying", "live"))
    )
    bare.agent.plugin(NVIDIA).prepare(forgotten, dying, live)
    known = json.dumps({"ClaimInfoStateList": [{"ClaimUID": dying["uid"]}]})
    (bare.node.kubelet_root / "dra_manager_state").write_text(json.dumps({"Data": known}))
    for name in ("dying", "forgotten"):
        bare.api.delete(f"{claims(bare.namespace)}/{name}")
    assert "forgotten" in bare.wait_for_event("StaleClaimReleased")
    assert (bare.held(), len(bare.specs())) == ({dying["uid"], live["uid"]}, 2)
