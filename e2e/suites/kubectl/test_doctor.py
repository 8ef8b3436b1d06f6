"""What `doctor` and `migrate plan` find on a cluster that is not ready."""

import json

from e2e.sandbox.names import I915, NVIDIA_GPU
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario

NAMESPACE = "/api/v1/namespaces/gpuyard"
READY = {"type": "Ready", "status": "True"}
ENFORCE = "pod-security.kubernetes.io/enforce"


def workload(env, kind, name, **pod):
    main = {"name": "main", "image": pod.pop("image", "none"), "resources": {"limits": pod.pop("limits", {})}}
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [main], **pod}}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    if kind != "daemonsets":
        spec["replicas"] = 0
    path = f"/apis/apps/v1/namespaces/default/{kind}"
    env.add_object(path, name, spec=spec)
    return f"{path}/{name}"


def test_each_finding_comes_with_its_fix(env):
    node = env.add_schedulable_node("l4", "--mode=none")
    node.wait_for_management_states("Excluded")
    info = {"containerRuntimeVersion": "containerd://1.6.20", "kubeletVersion": "v1.33.5"}
    env.api.patch(f"{node.path}/status", {"status": {"nodeInfo": info}})
    volume = {"name": "plugins", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}
    path = workload(
        env, "daemonsets", "theirs", image="vendor.test/nvidia/k8s-device-plugin:1", volumes=[volume]
    )
    env.callback(env.api.delete, "/api/v1/namespaces/default/pods", gracePeriodSeconds="0")
    until("its pod", lambda: env.api.get(path)["status"]["currentNumberScheduled"])
    env.api.patch(NAMESPACE, {"metadata": {"labels": {ENFORCE: "baseline"}}})
    env.callback(env.api.patch, NAMESPACE, {"metadata": {"labels": {ENFORCE: None}}})

    def findings():
        listed = json.loads(env.kubectl_gpu("doctor", "-ojson", code=3).stdout)["findings"]
        return {finding["check"]: finding for finding in listed if finding["result"] != "ok"}

    found = until("the level to hold", lambda: "pod-security" in (seen := findings()) and seen)
    assert {check: finding["result"] for check, finding in found.items()} == {
        "kubernetes": "warning",
        "gates": "warning",
        "runtime": "failed",
        "kubelet-root": "unknown",
        "pod-security": "failed",
        "rivals": "warning",
    }
    assert all(finding["fix"] for finding in found.values())
    assert found["gates"]["fix"].startswith("Upgrade"), "the gate that is off would crash this scheduler"
    assert "default/theirs advertises GPUs on" in found["rivals"]["message"]
    assert "is not installed" in env.kubectl_gpu("doctor", "--kueue", code=3).stdout
    env.api.delete(path)


class TestGpusWithNoDriver(Scenario):
    def test_the_policy_is_not_ready(self, env):
        self.node = env.add_node("l4:2")
        self.node.remove_driver()
        self.node.launch_agent()
        env.api.patch(f"{self.node.path}/status", {"status": {"conditions": [READY]}})
        self.node.wait_for_phases("Pending", "Pending")
        ready = env.controller.wait_for_condition("Ready", "NoUsableGPUs", f"2 on {self.node.name}: ")
        assert ready["status"] == "False"
        assert "driver" in ready["message"]

    def test_doctor_says_why(self, env):
        failed = {"vendor": "nvidia", "name": "cuda", "result": "failed", "message": "words wrong"}
        note = {"gpuyard.dev/validation": json.dumps({"stages": [failed]})}
        env.api.patch(self.node.path, {"metadata": {"annotations": note}})

        listed = json.loads(env.kubectl_gpu("doctor", "-ojson", code=3).stdout)["findings"]
        found = {finding["check"]: finding["message"] for finding in listed if finding["result"] == "failed"}
        assert found.keys() == {"gpus", "gpuyard", "validation"}
        assert "driver" in found["gpus"]
        assert "words wrong" in found["validation"]

    def test_status_says_that_no_gpu_is_usable(self, env):
        assert "no GPU is usable" in env.kubectl_gpu("status", code=3).stdout


class TestMigration(Scenario):
    def test_the_plan_names_each_manifest_that_would_lose_its_gpus(self, env):
        self.node_env = env.add_schedulable_node("l4,flex170", "--mode=none")
        self.node_env.wait_for_phases("Ready", "Ready")
        advertised = {NVIDIA_GPU: "1", I915: "1"}
        env.api.patch(
            f"{self.node_env.path}/status", {"status": {"capacity": advertised, "allocatable": advertised}}
        )
        self.node_env.set_labels({"nvidia.com/gpu.product": "NVIDIA-L4", "nvidia.com/gfd.timestamp": "1"})
        workload(
            env,
            "deployments",
            "fine",
            limits={NVIDIA_GPU: 1},
            nodeSelector={"nvidia.com/gpu.product": "NVIDIA-L4"},
        )
        workload(
            env, "statefulsets", "video", limits={I915: 1}, nodeSelector={"nvidia.com/gfd.timestamp": "1"}
        )

        found = json.loads(env.kubectl_gpu("migrate", "plan", "-ojson", code=3).stdout)["manifests"]
        assert [(entry["manifest"], entry["needs"], entry["served"]) for entry in found] == [
            ("Deployment/fine", NVIDIA_GPU, True),
            ("Deployment/fine", "nvidia.com/gpu.product", True),
            ("StatefulSet/video", I915, False),
            ("StatefulSet/video", "nvidia.com/gfd.timestamp", False),
        ]

    def test_it_does_not_start_while_a_manifest_would_lose_its_gpus(self, env):
        assert "Nothing was changed" in env.kubectl_gpu("migrate", "start", self.node_env.name, code=3).stdout
        assert "gpuyard.dev/mode" not in self.node_env.labels()

    def test_a_forced_start_advertises_nothing_beside_the_vendors_plugin(self, env):
        # The vendor's plugin stays, so the agent must advertise nothing.
        self.node_env.set_labels({"nvidia.com/gpu.deploy.device-plugin": "true"})
        output = env.kubectl_gpu(
            "migrate", "start", self.node_env.name, "--force", "--timeout=0", code=3
        ).stdout
        assert "a device plugin still advertises" in output
        assert self.node_env.devices() == {}
        self.node_env.wait_for_labels(
            {"gpuyard.dev/mode": "dra", "nvidia.com/gpu.deploy.device-plugin": "false"}
        )

    def test_going_back_restores_the_node(self, env):
        env.controller.change_policy(resourceRegistration="none")
        env.kubectl_gpu("migrate", "back", self.node_env.name)
        self.node_env.wait_for_labels(
            {"gpuyard.dev/mode": None, "nvidia.com/gpu.deploy.device-plugin": "true"}
        )
        node = env.api.get(self.node_env.path)
        assert "taints" not in node["spec"]
        assert "before-migration" not in str(node["metadata"].get("annotations"))
