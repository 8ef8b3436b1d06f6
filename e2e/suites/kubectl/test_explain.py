"""`kubectl gpu explain` names each cause for which the real scheduler or kubelet keeps a pod from running."""

import json

from e2e.sandbox.kubeapi import CORDONS
from e2e.sandbox.manifests import mig_request, opaque, request
from e2e.sandbox.names import GPU, INTEL, NVIDIA, NVIDIA_GPU, SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.kubectl.pods import is_held, remove, submit, wait_placed
from e2e.suites.scenario import Scenario
from tests.support.claim_configs import nvidia_config


def explain(env, name, code=3, **variables):
    return json.loads(env.kubectl_gpu("explain", name, "-ojson", code=code, **variables).stdout)


def explain_unschedulable(env, *requests, **fields):
    submit(env, "pending", *requests, **fields)
    assert is_held(env, "pending")
    found = explain(env, "pod/pending")
    remove(env, "pending")
    return found["cause"], found["message"]


def in_slot(slot):
    return f"device.attributes['resource.kubernetes.io'].pciBusID == '{slot}'"


class TestMistakesInThePod(Scenario):
    def test_a_missing_class_is_named(self, env):
        self.node = env.add_schedulable_node("h100:2,l4:2")
        self.node.wait_for_devices(GPU[:4])
        assert explain_unschedulable(env, request("gpu.nvidia.con")) == (
            "MissingClass",
            f"There is no DeviceClass gpu.nvidia.con; did you mean {NVIDIA}?",
        )
        assert explain_unschedulable(env, limits={"nvidia.com/gpus": 1})[0] == "MissingClass"

    def test_a_missing_claim_is_named(self, env):
        submit(env, "unclaimed", resourceClaims=[{"name": "gpu", "resourceClaimName": "typo"}])
        assert explain(env, "unclaimed")["cause"] == "MissingClaim"

    def test_a_cel_error_is_shown(self, env):
        cause, message = explain_unschedulable(
            env, request(cel=f"device.attributes['{NVIDIA}'].product == 'H100'")
        )
        assert cause == "CELError"
        assert message.endswith('the device has no "product".')

    def test_a_selector_can_match_no_gpu(self, env):
        large = f"device.capacity['{NVIDIA}'].memory.compareTo(quantity('100Gi')) >= 0"
        assert (
            explain_unschedulable(env, request(cel=large))[0]
            == explain_unschedulable(env, request(INTEL))[0]
            == "NoMatch"
        )

    def test_a_request_can_exceed_every_node(self, env):
        assert (
            explain_unschedulable(env, request(count=5))[0]
            == explain_unschedulable(env, limits={NVIDIA_GPU: 5})[0]
            == "TooFewOnOneNode"
        )

    def test_a_constraint_can_be_unmet(self, env):
        alike = [{"matchAttribute": "gpuyard.dev/model"}]
        assert explain_unschedulable(env, request(count=3), constraints=alike)[0] == "UnmetConstraint"

    def test_a_node_selector_can_match_no_node(self, env):
        assert explain_unschedulable(env, request(), nodeSelector={"pool": "none"})[0] == "NodeSelector"

    def test_the_cause_can_be_other_than_gpus(self, env):
        assert explain_unschedulable(env, request(), limits={"cpu": 64})[0] == "NotTheGPUs"

    def test_what_cannot_be_evaluated_is_unknown(self, env):
        cause, message = explain_unschedulable(
            env, request(cel="url('https://example.com/').getHost() == device.driver")
        )
        assert cause == "Unknown"
        assert "cannot be evaluated here" in message
        submit(env, "ignored", request(), schedulerName="absent")
        assert "the reason is unknown" in explain(env, "ignored")["message"]

    def test_a_node_taint_is_named(self, env):
        env.api.patch(
            self.node.path,
            {"spec": {"taints": [{"key": "a", "value": "b", "effect": "NoSchedule"}]}},
        )
        until("the scheduler to know", lambda: is_probe_unschedulable(env))
        cause, message = explain_unschedulable(env, request())
        assert cause == "NodeTaints"
        assert "a=b:NoSchedule" in message


def is_probe_unschedulable(env):
    submit(env, "probe", request())
    found = is_held(env, "probe")
    remove(env, "probe")
    return found


class ShortagesInTheFleetSteps(Scenario):
    def on(self, node, slot):
        return {"nodeSelector": {"kubernetes.io/hostname": node.name}}, request(cel=in_slot(slot))

    def test_a_gpu_that_is_out_of_service_is_named_as_such(self, env):
        self.first = env.add_schedulable_node("h100:4", *self.flags)
        self.second = env.add_schedulable_node("h100:2", *self.flags)
        self.first.wait_for_phases(*["Ready"] * 4)
        self.first.host.fault(SLOTS[0], "xid=79")
        env.put_resource(
            CORDONS, "GPUCordon", "test", {"node": self.first.name, "slot": SLOTS[3], "reason": "test"}
        )
        until(
            "both to be out",
            lambda: set(self.first.devices()) - set(self.first.device_taints()) == set(GPU[1:3]),
        )
        self.second.wait_for_devices(GPU[:2])
        until(
            "the table",
            lambda: "4 0 2 2" in " ".join(env.kubectl_gpu("free", f"--class={NVIDIA}").stdout.split()),
        )

        for slot, cause in ((SLOTS[0], "Unhealthy"), (SLOTS[3], "Cordoned")):
            fields, asked = self.on(self.first, slot)
            assert explain_unschedulable(env, asked, **fields)[0] == cause

    def test_free_gpus_can_be_spread_over_nodes(self, env):
        for node, slot in ((self.first, SLOTS[1]), (self.second, SLOTS[0])):
            fields, asked = self.on(node, slot)
            submit(env, node.name, asked, **fields)
            wait_placed(env, node.name)
        assert explain_unschedulable(env, request(count=2)) == (
            "TooFewOnOneNode",
            f"The pod needs 2 devices of {NVIDIA} on one node. "
            "6 devices match: 2 in use, 1 cordoned, 1 unhealthy, 2 free (at most 1 on any node).",
        )

    def test_every_gpu_can_be_in_use(self, env):
        for name in ("third", "fourth"):
            submit(env, name, request())
            wait_placed(env, name)
        assert (
            explain_unschedulable(env, request())[0]
            == explain_unschedulable(env, limits={NVIDIA_GPU: 1})[0]
            == "AllInUse"
        )
        assert env.kubectl_gpu("free", f"--class={NVIDIA}", code=3).stdout.splitlines()[1].split()[-5:] == [
            "0",
            "4",
            "2",
            "0",
            "-",
        ]


class TestShortagesInTheFleetWithTaints(ShortagesInTheFleetSteps):
    flags = ()


class TestShortagesInTheFleetWithoutTaints(ShortagesInTheFleetSteps):
    flags = ("--no-device-taints",)


def test_free_memory_that_other_partitions_split_up_is_fragmented(env):
    node = env.add_schedulable_node("h100", "--mig-on-demand")
    names = until("the placements", lambda: [name for name in node.devices() if "-1g10gb-19-" in name])
    for start in (0, 4):
        (name,) = (device for device in names if device.endswith(f"-{start}-{start}"))
        node.allocate(f"small-{start}", name)
    until("the scheduler to know", lambda: is_probe_unschedulable(env))
    cause, message = explain_unschedulable(env, mig_request("3g.40gb"))
    assert cause == "Fragmented"
    assert "other partitions split it up" in message
    assert explain_unschedulable(env, mig_request("7g.80gb"))[0] == "AllInUse"
    rows = json.loads(env.kubectl_gpu("free", "--class=mig.nvidia.com", "-ojson").stdout)["classes"]
    assert {row["model"].split()[-1]: row["free"] for row in rows if row["free"]} == {
        "1g.10gb": 5,
        "1g.10gb+me": 1,
        "1g.20gb": 2,
        "2g.20gb": 1,
    }


class TestKueue(Scenario):
    """The Workload's CRD is a stand-in."""

    def test_a_gated_pod_shows_its_workloads_message(self, env):
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        env.add_object(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            "workloads.kueue.x-k8s.io",
            spec={
                "group": "kueue.x-k8s.io",
                "scope": "Namespaced",
                "names": {"kind": "Workload", "plural": "workloads"},
                "versions": [{"name": "v1beta2", "served": True, "storage": True, "schema": schema}],
            },
        )
        self.labels = {"kueue.x-k8s.io/queue-name": "media"}
        pod = submit(
            env,
            "gated",
            request(),
            labels=self.labels,
            schedulingGates=[{"name": "kueue.x-k8s.io/admission"}],
        )
        owner = {"apiVersion": "v1", "kind": "Pod", "name": "gated", "uid": pod["metadata"]["uid"]}
        short = {
            "type": "QuotaReserved",
            "status": "False",
            "message": "insufficient unused quota for gpu, 1 more needed",
        }
        workload = {
            "apiVersion": "kueue.x-k8s.io/v1beta2",
            "kind": "Workload",
            "status": {"conditions": [short]},
        }
        workload["metadata"] = {"name": "pod-gated", "ownerReferences": [owner]}
        until(
            "the CRD",
            lambda: env.api.create("/apis/kueue.x-k8s.io/v1beta2/namespaces/default/workloads", workload),
        )
        assert is_held(env, "gated")
        found = explain(env, "gated")
        assert found["cause"] == "KueueQuota"
        assert found["message"].endswith(f"media: {short['message']}")

    def test_a_suspended_job_is_explained(self, env):
        template = {"spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": "none"}]}}
        env.add_object(
            "/apis/batch/v1/namespaces/default/jobs",
            "queued",
            self.labels,
            spec={"suspend": True, "template": template},
        )
        assert explain(env, "job/queued")["cause"] == "KueueQuota"

    def test_the_listing_shows_the_gated_pod(self, env):
        assert env.kubectl_gpu("-A", "explain", code=3).stdout.splitlines()[1].split()[:3] == [
            "default",
            "gated",
            "KueueQuota",
        ]


class TestOnARealKubelet(Scenario):
    def test_a_failed_prepare_is_the_cause(self, env, shared_kubelet):
        self.node = env.add_node("l4", sandbox=shared_kubelet)
        env.callback(self.node.delete_slices)
        self.node.start_agent()
        self.node.create_pod("odd", config=[opaque(nvidia_config(sharing={"strategy": "Telepathy"}))])
        until("the cause", lambda: explain(env, "odd")["cause"] == "PrepareFailed")
        assert "sharing.strategy" in explain(env, "odd")["message"]
        self.node.delete_pod("odd")

    def test_a_running_pod_is_output_to_run(self, env):
        self.node.set_mode("dp")
        self.node.wait_for_allocatable({NVIDIA_GPU: 1})
        self.node.run_pod_with_limits("first", {NVIDIA_GPU: 1})
        assert explain(env, "first", code=0)["message"] == "The pod is Running on node-0."

    def test_the_device_plugins_pods_count_as_use(self, env, shared_kubelet):
        until(
            "the table",
            lambda: self.node.physical_gpus()[0]["status"]["driverBinding"]["managementState"] == "Managed",
        )
        assert explain_unschedulable(env, limits={NVIDIA_GPU: 1})[0] == "AllInUse"
        self.node.delete_pod("first")
        self.node.stop_agents()
        shared_kubelet.kubelet.stop()
        env.api.delete(self.node.path)


def test_a_tenant_with_no_role_is_told_which_to_ask_for(env):
    env.add_schedulable_node("l4")
    env.cluster.kubectl(
        "create", "rolebinding", "view", "--clusterrole=view", "--serviceaccount=gpuyard:default"
    )
    env.callback(env.cluster.kubectl, "delete", "rolebinding", "view")
    tenant = str(env.cluster.write_kubeconfig("tenant", env.cluster.token("default")))
    submit(env, "mine", request(count=2))
    assert is_held(env, "mine")
    output = env.kubectl_gpu("explain", "mine", code=3, KUBECONFIG=tenant).stdout
    assert "gpuyard-tenant" in output
    assert "The scheduler says: 0/" in output
    (line,) = env.kubectl_gpu("status", code=1, KUBECONFIG=tenant).stderr.splitlines()
    assert "is forbidden" in line
    assert "gpuyard-on-call" in line
