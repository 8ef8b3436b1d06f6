"""GPUCordons, drains, and evictions from unhealthy GPUs."""

import json
import signal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from e2e.sandbox.cluster_env import serials
from e2e.sandbox.kubeapi import CORDONS, Refused, pods
from e2e.sandbox.names import GPU, NVIDIA_GPU, SLOTS
from e2e.sandbox.node_env import samples
from e2e.sandbox.waiting import until, until_equal

CORDONED = {"gpuyard.dev/cordoned": "true"}
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
LEDGER = "/api/v1/namespaces/gpuyard/configmaps/gpuyard-disruptions"


def living(site):
    items = site.api.get(pods("default"))["items"]
    return sorted(pod["metadata"]["name"] for pod in items if "deletionTimestamp" not in pod["metadata"])


def places(site):
    return (
        list(json.loads(site.api.get(LEDGER)["data"]["ledger.json"])["nodes"])
        if site.api.exists(LEDGER)
        else []
    )


def test_a_cordon_takes_a_whole_board_and_follows_it_to_another_node(site):
    site.open()
    first, second = site.node("gb200:4"), site.node("l4")
    first.start()
    second.start()
    site.wait_for_phases(first, *["Ready"] * 4)
    serial, uuid = serials(first)[0], first.host.machine.cards[2].nvml["uuid"]
    assert "give a --reason" in site.kubectl_gpu("cordon", serial, code=1).stderr
    site.wait_for_phases(second, "Ready")
    assert "more than one GPU" in site.kubectl_gpu("cordon", "165", "--reason=x", code=1).stderr
    assert site.kubectl_gpu("drain", serial, "--reason=x", "--dry-run").stdout.count("would cordon") == 2
    assert site.names(CORDONS) == []

    assert "that is 2 GPUs" in site.kubectl_gpu("cordon", f"--serial={serial}", "--reason=RMA-882").stderr
    done = site.kubectl_gpu("cordon", "gpu", uuid[:12].upper(), "--reason=noisy", "-ojson")
    assert [gpu["uuid"] for gpu in json.loads(done.stdout)["gpus"]] == [uuid]
    first.wait_for_taints(dict.fromkeys(GPU[:3], CORDONED))
    assert "RMA-882" in site.cluster.kubectl("get", "gpucordons")
    until_equal(lambda: first.values("gpuyard_gpu_cordoned"), [1, 1, 1, 0])
    site.kubectl_gpu("uncordon", f"{first.node.name}/{SLOTS[2]}")
    first.wait_for_taints(dict.fromkeys(GPU[:2], CORDONED))

    site.controller.process.stop()
    second.agent.process.stop()
    second.delete_slices()
    with first.host.change() as source, second.host.change() as target:
        target.cards[0].nvml = source.cards.pop(0).nvml
    second.start()
    (published,) = until("its slice", lambda: second.api.slices(second.node.name))
    assert (published["metadata"]["generation"], second.taints()) == (1, {GPU[0]: CORDONED})
    site.kubectl_gpu("uncordon", f"--serial={serial}")
    second.wait_for_taints({})


def test_a_cordon_says_when_it_has_no_effect_and_a_bad_one_is_refused(site):
    site.open()
    rig = site.node("l4")
    rig.start("--mode=none")
    site.wait_for_phases(rig, "Ready")
    place = (f"--node={rig.node.name}", "--slot=18:00.0", "--reason=test")
    assert "mode is none" in site.kubectl_gpu("drain", *place, code=1).stderr
    assert "wherever it appears" in site.kubectl_gpu("cordon", "--serial=A/b c", "--reason=test").stderr
    assert "nothing to drain" in site.kubectl_gpu("drain", "--serial=typo", "--reason=test", code=1).stderr
    until("its status", lambda: "NoMatch" in json.dumps(site.api.get(CORDONS)))
    for spec, complaint in (
        ({"serial": "1", "uuid": "2", "reason": "x"}, "exactly one of"),
        ({"node": "a", "reason": "x"}, "go together"),
        ({"serial": "1"}, "spec.reason: Required"),
    ):
        body = {"apiVersion": "gpuyard.dev/v1alpha1", "kind": "GPUCordon", "metadata": {"name": "bad"}}
        with pytest.raises(Refused, match=complaint):
            site.api.create(CORDONS, body | {"spec": spec})


@pytest.mark.parametrize("mode", ["dra", "dp"])
def test_a_drain_evicts_only_that_gpus_pods_and_waits_for_their_budget(site, real, mode):
    site.open(mode)
    real.simulate("h100:2")
    real.start(f"--mode={mode}", "--no-pod-annotation")
    if mode == "dp":
        real.wait_for_allocatable({NVIDIA_GPU: 2})
    for name in ("guarded", "neighbour"):
        real.run_pod(name) if mode == "dra" else real.run_plain_pod(name, {NVIDIA_GPU: 1})
    serial = serials(real)[int(real.gpu_nodes("guarded")[0][-1])]
    site.api.patch(f"{pods('default')}/guarded", {"metadata": {"labels": {"app": "guarded"}}})
    site.add(
        BUDGETS, "keep-training", spec={"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}}
    )
    until("the budget", lambda: site.api.get(f"{BUDGETS}/keep-training")["status"]["currentHealthy"])
    site.wait_for_phases(real, "Ready", "Ready")

    drain = ("drain", serial, "--reason=INC-1")
    refusal = "no controller would replace (give --force to allow it): default/guarded"
    port = site.controller.url("history").rpartition(":")[2]
    until(
        "a preview", lambda: refusal in site.kubectl_gpu(*drain, "--dry-run", f"--local-port={port}").stderr
    )
    assert refusal in site.kubectl_gpu(*drain, code=1).stderr
    assert real.wait_for_event("GPUEvictionBlocked") == (
        "default/guarded is not evicted (drain): no controller would replace it, and spec.force is off"
    )
    assert "The request stands" in site.kubectl_gpu(*drain, "--force", "--timeout=0.1", code=1).stderr
    cordon = f"{CORDONS}/serial-{serial}"
    until("the blocker", lambda: "keep-training" in str(site.api.get(cordon).get("status")))
    (left,) = site.api.get(cordon)["status"]["pods"]
    assert (left["name"], "keep-training" in left["state"]) == ("default/guarded", True)
    assert living(site) == ["guarded", "neighbour"]
    assert places(site) == []

    site.api.delete(f"{BUDGETS}/keep-training")
    assert "is drained" in site.kubectl_gpu("drain", serial, "--force").stdout
    assert living(site) == ["neighbour"]
    assert real.wait_for_event("GPUPodEvicted").startswith("evicted default/guarded from")


def occupy(site, rig, name, volumes=(), **more):
    """A pod on a node with no kubelet. With no grace period, it is gone once it is evicted."""
    spec = {"nodeName": rig.node.name, "containers": [{"name": "main", "image": "none"}]}
    spec |= {"terminationGracePeriodSeconds": 0, "volumes": list(volumes)}
    pod = site.add(pods("default"), name, spec=spec)
    rig.allocate(name, rig.result(GPU[more.pop("gpu", 0)], **more))
    user = {"resource": "pods", "name": name, "uid": pod["metadata"]["uid"]}
    path = f"/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/{name}/status"
    site.api.patch(path, {"status": {"reservedFor": [user]}})


def test_evictions_are_opt_in_and_capped_until_somebody_looks_even_across_a_restart(site):
    site.open()
    rigs = [site.node("l4:2") for _ in range(3)]
    for number, rig in enumerate(rigs):
        rig.host.fault(SLOTS[0], "overheat")
        rig.launch()
        occupy(site, rig, f"on-{number}", [{"name": "scratch", "emptyDir": {}}])
    occupy(site, rigs[0], "diagnosis", tolerations=[{"key": "gpuyard.dev/unhealthy", "operator": "Exists"}])
    occupy(site, rigs[0], "neighbour", gpu=1)
    for rig in rigs:
        site.wait_for_phases(rig, "Failed", "Ready")
    assert len(living(site)) == 5

    site.change(health={"evictPods": True}, disruption={"maxUnavailable": "30%", "cooldownSeconds": 0})
    site.wait_for("EvictionReady", "Blocked", "default/on-2: no controller would replace it")
    site.change(disruption={"podDeletion": {"force": True}})
    site.wait_for("EvictionReady", "Blocked", "default/on-2: it would lose an emptyDir on disk")
    assert (len(living(site)), places(site)) == (5, [])

    site.change(disruption={"podDeletion": {"deleteEmptyDir": True}})
    site.wait_for("EvictionReady", "BudgetUsedUp", "1 of 1 places")
    (taken,) = places(site)
    (first,) = (rig for rig in rigs if rig.node.name == taken)
    until("one eviction", lambda: len(living(site)) == 4)
    site.controller.process.stop(signal.SIGKILL)
    site.start()

    def waiting():
        found = samples(site.controller.get("/metrics").text, "gpuyard_controller_disruption_waiting_nodes")
        return [sample.value for sample in found]

    until("the new leader to look", lambda: waiting() and waiting()[0] >= 2)
    assert len(living(site)) == 4

    first.agent.process.stop()
    site.kubectl_gpu("cordon", serials(first)[0], "--reason=seen", "--timeout=0")
    until("the next", lambda: len(living(site)) == 3)
    site.change(disruption={"maxUnavailable": 3})
    site.wait_for("EvictionReady", "Watching")
    until("the last", lambda: living(site) == ["diagnosis", "neighbour"])


def test_an_agent_that_lies_gets_no_pod_of_another_node_evicted(site):
    class Liar(BaseHTTPRequestHandler):
        def do_GET(self):
            lie = {"slot": SLOTS[0], "resource": NVIDIA_GPU, "device": "any"}
            body = json.dumps({"holders": [lie | {"pod": f"default/{name}"} for name in ("own", "victim")]})
            self.send_response(200 if self.path.startswith("/holders") else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    site.open()
    rig, other = site.node("l4"), site.node()
    port = int(rig.start().url().rpartition(":")[2])
    site.wait_for_phases(rig, "Ready")
    site.kubectl_gpu("cordon", serials(rig)[0], "--reason=test")
    rig.agent.process.stop(signal.SIGKILL)
    for name, own in (("own", rig), ("victim", other)):
        spec = {"nodeName": own.node.name, "containers": [{"name": "main", "image": "none"}]}
        site.add(pods("default"), name, spec=spec | {"terminationGracePeriodSeconds": 0})
    server = site.enter_context(ThreadingHTTPServer(("127.0.0.1", port), Liar))
    Thread(target=server.serve_forever, daemon=True).start()
    site.callback(server.shutdown)
    site.api.patch(cordon := f"{CORDONS}/serial-{serials(rig)[0]}", {"spec": {"drain": True, "force": True}})
    until("it to have been believed", lambda: "default/victim" in str(site.api.get(cordon)["status"]))
    assert living(site) == ["victim"]
