"""The history, from real journals."""

import json
import signal
import time

import pytest

from e2e.sandbox.chart import NAMESPACE
from e2e.sandbox.cluster_env import ANNOTATION, of_kind, serials, wait_for_annotation
from e2e.sandbox.fork_server import EntryPoint
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.names import FLEX, GPU, I915, INTEL, NVIDIA, NVIDIA_GPU, SLOTS
from e2e.sandbox.node_env import request
from e2e.sandbox.waiting import until, until_equal
from gpuyard.inventory.serial_records import rfc3339


def stop_for_a_gap(*rigs, how=signal.SIGTERM):
    """An agent that is back within a second has handed over, and records no gap."""
    for rig in rigs:
        rig.agent.process.stop(how)
    stopped = time.monotonic()
    until("a second to have passed", lambda: time.monotonic() > stopped + 1)


def test_a_card_moved_between_two_nodes_reads_correctly_and_outlives_both(site):
    site.open()
    first, second = site.node("h100:2", "aws:///us-east-1a/i-0abc"), site.node("h100:2")
    (moved, _), (displaced, _) = serials(first), serials(second)
    for rig in (first, second):
        rig.start()
        site.history(gpu=serials(rig)[0])

    # Both are off, and the first stays off, so it cannot say that its card has gone.
    stop_for_a_gap(first, second)
    with first.host.change() as source, second.host.change() as target:
        target.cards[0].nvml = source.cards.pop(0).nvml
    uuid = second.host.machine.cards[0].nvml["uuid"]
    second.start()
    entries = site.history(lambda found: len(of_kind(found, "placement")) == 2, gpu=moved)
    before, after = of_kind(entries, "placement", "cluster", "node", "machine", "slot", "start", "end")
    assert (before[:4], after[:4]) == (
        ("east", first.node.name, "i-0abc", SLOTS[0]),
        ("east", second.node.name, None, SLOTS[0]),
    )
    assert (before[5], after[5]) == (after[4], None)
    assert f"replaced: {displaced} -> {moved}" in site.ask("history", displaced, "--since=1h").stdout

    first.start()
    entries = site.history(lambda found: (first.node.name,) in of_kind(found, "gap", "node"), gpu=moved)
    (gap,) = (entry for entry in entries if (entry["kind"], entry["node"]) == ("gap", first.node.name))
    assert (gap["reason"], gap["start"]) == ("the agent was not running", entries[0]["end"])
    assert not of_kind(entries, "fault")
    (found,) = json.loads(site.ask("find", uuid[:12].upper(), "-o", "json").stdout)["gpus"]
    assert (found["node"], found["serial"], found["present"]) == (second.node.name, moved, True)

    for rig in (first, second):
        rig.agent.process.stop()
    site.controller.process.stop(signal.SIGKILL)
    for rig in (first, second):
        site.api.delete(f"/api/v1/nodes/{rig.node.name}")
    site.start()
    site.history(lambda found: all(entry["end"] for entry in found), gpu=moved)
    header, row = site.ask("find", moved).stdout.splitlines()
    assert header.split() == ["SERIAL", "UUID", "NODE", "MACHINE", "CHASSIS", "SLOT", "STATE"]
    assert row.split()[:8] == [moved, uuid, second.node.name, "-", "-", SLOTS[0], "last", "seen"]


def test_the_commands_take_a_chassis_a_shared_serial_or_a_slot_and_say_what_is_wrong(site):
    site.open()
    rig = site.node("gb200:4,flex170")
    rig.start(command=[EntryPoint("e2e.suites.inventory.agent_fast_clock:main")])
    chassis = rig.host.machine.cards[0].nvml["chassis_serial"]
    # The times are the controller's, though this node's clock is hours ahead.
    site.history(lambda found: found and found[-1]["start"] <= rfc3339(time.time()), chassis=chassis)
    assert "carries 2 GPUs" in site.ask("find", serials(rig)[0]).stdout
    assert site.ask("history", "--chassis", chassis).stdout.count("NVIDIA GB200") == 4
    assert "Flex 170" in site.ask("history", f"{rig.node.name}/{SLOTS[4]}").stdout
    for arguments, code, complaint in (
        (("find", "GPU-"), 1, "is the start of more than one GPU"),
        (("find", "'; DROP TABLE x; --%"), 1, "the history has no GPU '; DROP"),
        (("history", "--pod=train"), 1, "no GPU use by the pod default/train"),
        (("history", "x", "--since=soon"), 2, "is not like 30d"),
        (("history",), 2, "give one of"),
    ):
        done = site.ask(*arguments)
        assert (done.returncode, complaint in done.stderr, done.stdout) == (code, True, "")


def test_a_journal_is_read_only_with_a_token_for_that_node_and_the_permission(site):
    rig = site.node("l4")
    agent = rig.start()

    def status(account, audience):
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token"
        token = site.api.create(path, {"spec": {"audiences": audience}})["status"]["token"]
        return agent.get("/journal", headers={"Authorization": f"Bearer {token}"}).status_code

    here = [f"gpuyard.dev/journal/{rig.node.name}"]
    assert agent.get("/journal").status_code == 401
    assert (
        status("gpuyard-controller", []) == status("gpuyard-controller", ["gpuyard.dev/journal/other"]) == 401
    )
    assert status("default", here) == status("gpuyard-agent", here) == 403
    assert status("gpuyard-controller", here) == 200


@pytest.fixture
def real(site, kubelet_node):
    site.open()
    rig = site.node("h100:2,flex170", real=kubelet_node)
    rig.uuids = [card.nvml.get("uuid") for card in rig.host.machine.cards]
    # So seldom that what is seen of short jobs is not the poll's doing.
    rig.start("--rescan-interval=60")
    yield rig
    rig.set_mode(None)


def test_pods_of_both_vendors_and_both_modes_are_annotated_and_remembered_by_uid(site, real):
    rig, uuids = real, real.uuids
    site.cluster.kubectl("label", "namespace", "default", "resource.kubernetes.io/admin-access=true")
    rig.run_pod("monitor", request(allocationMode="All", adminAccess=True))
    rig.run_pod("train", request(count=2), request(INTEL, "media"))
    wait_for_annotation(rig, "train", {INTEL: [FLEX[2]], NVIDIA: sorted(uuids[:2])})
    uids = [rig.pod("train")["metadata"]["uid"]]
    rig.delete_pod("train")

    rig.set_mode("dp")
    rig.wait_for_allocatable({NVIDIA_GPU: 2, I915: 1})
    for _ in range(2):
        rig.run_plain_pod("train", {NVIDIA_GPU: 2, I915: 1})
        wait_for_annotation(rig, "train", {I915: ["card1-0"], NVIDIA_GPU: sorted(uuids[:2])})
        site.wait_for_phases(rig, *["Managed"] * 3, key="managementState")
        uids.append(rig.pod("train")["metadata"]["uid"])
        rig.delete_pod("train")
    entries = site.history(lambda found: len(of_kind(found, "hold")) >= 3 and found[-1]["end"], gpu=uuids[0])
    assert of_kind(entries, "hold", "pod", "podUID", "resource") == [
        ("default/train", uid, resource)
        for uid, resource in zip(uids, (NVIDIA, NVIDIA_GPU, NVIDIA_GPU), strict=True)
    ]
    until_equal(lambda: len(of_kind(site.history(pod="default/train"), "hold")), 9)
    assert ANNOTATION not in rig.pod("monitor")["metadata"].get("annotations", {})


def test_short_jobs_that_end_while_the_controller_is_down_are_there_with_their_workload(site, real):
    rig = real
    site.history(gpu=rig.uuids[0])
    site.controller.process.stop(signal.SIGKILL)
    for name in ("brief", "warm-up"):
        site.api.create(
            claims("default"), {"metadata": {"name": name}, "spec": {"devices": {"requests": [request()]}}}
        )

    def pod(name, script, *, init):
        plain = {"name": "main", "image": "busybox:1.37", "command": ["sh", "-c", script]}
        holder = plain | {"name": "gpu", "resources": {"claims": [{"name": "gpu"}]}}
        containers = {"initContainers": [holder], "containers": [plain]} if init else {"containers": [holder]}
        return containers | {
            "restartPolicy": "Never",
            "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
        }

    jobs = "/apis/batch/v1/namespaces/default/jobs"
    site.add(jobs, "brief", spec={"template": {"spec": pod("brief", "sleep 1", init=False)}})
    site.api.create(
        pods("default"), {"metadata": {"name": "warm-up"}, "spec": pod("warm-up", "true", init=True)}
    )
    until(
        "both",
        lambda: [p["status"]["phase"] for p in site.api.get(pods("default"))["items"]] == ["Succeeded"] * 2,
    )
    brief = site.api.get(pods("default"))["items"][0]["metadata"]
    wait_for_annotation(rig, brief["name"], None)
    site.api.delete(pods("default"))

    site.start()
    entries = site.history(lambda found: found[0]["end"], pod=f"default/{brief['name']}")
    assert of_kind(entries, "hold", "podUID", "workload") == [(brief["uid"], "Job/brief")]
    assert len(of_kind(site.history(pod="default/warm-up"), "hold")) == 1

    rig.run_pod("unlucky")
    (slot,) = of_kind(site.history(pod="default/unlucky"), "hold", "slot")[0]
    rig.host.fault(slot, "lost")
    stop_for_a_gap(rig, how=signal.SIGKILL)
    rig.start()
    site.history(lambda found: of_kind(found, "fault") and of_kind(found, "gap"), pod="default/unlucky")
    rows = site.ask("history", "--pod=unlucky").stdout.splitlines()[1:]
    assert {row.split()[2] for row in rows} == {"hold", "gap", "fault"}


def test_an_idle_agent_sends_only_its_watches(site, real):
    """All its intervals are short, and so is its trust in the controller's token."""
    impatient = EntryPoint("e2e.suites.inventory.agent_no_token_cache:main")
    flags = "--pod-mapper-interval=0.05", "--rescan-interval=0.1", "--api-timeout=2"
    real.restart(*flags, command=[impatient])
    real.run_pod("train")
    site.history(pod="default/train")

    def is_quiet_while_its_journal_is_read():
        site.cluster.audit.news()
        asked, seen = [], len(site.history(pod="default/train"))
        real.host.fault(SLOTS[0], f"xid={xids.pop()}")  # One that is only recorded.
        site.history(lambda found: len(found) > seen, pod="default/train")
        until(
            "every watch to be renewed",
            lambda: asked.extend(site.cluster.audit.news()) or verbs(asked).count("watch") > 6,
        )
        return set(verbs(asked)) == {"watch"}

    def verbs(asked):
        return [own.verb for own in asked if own.account == "gpuyard-agent"]

    xids = [13, 31, 43, 45]
    assert any(is_quiet_while_its_journal_is_read() for _ in range(len(xids)))


def test_a_pod_that_is_deleted_by_force_as_it_starts_is_remembered(site, real):
    """The kubelet never lists it, and its claim has gone before the agent could ask."""
    real.wait_for_offer([*GPU[:2], FLEX[2]])
    spec = {"schedulingGates": [{"name": "test"}], "containers": [{"name": "main", "image": "none"}]}
    uid = site.add(pods("default"), "brief", spec=spec)["metadata"]["uid"]
    claim, path = real.allocate("brief", GPU[0]), f"{claims('default')}/brief"
    reserved = {"reservedFor": [{"resource": "pods", "name": "brief", "uid": uid}]}
    site.api.patch(f"{path}/status", {"status": reserved})
    assert not real.prepare(claim).error
    site.api.delete(path)
    site.history(
        lambda found: of_kind(found, "hold", "pod", "end") == [("default/brief", None)], gpu=real.uuids[0]
    )
    real.unprepare(claim)
    site.history(lambda found: found and all(entry["end"] for entry in found), pod="default/brief")
