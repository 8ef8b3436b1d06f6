"""What `doctor` and `migrate plan` find on a cluster that is not ready."""

import json

from e2e.sandbox.names import I915, NVIDIA_GPU
from e2e.sandbox.waiting import until

NAMESPACE = "/api/v1/namespaces/gpuyard"
READY = {"type": "Ready", "status": "True"}
ENFORCE = "pod-security.kubernetes.io/enforce"


def workload(site, kind, name, **pod):
    main = {"name": "main", "image": pod.pop("image", "none"), "resources": {"limits": pod.pop("limits", {})}}
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [main], **pod}}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template} | (
        {"replicas": 0} if kind != "daemonsets" else {}
    )
    site.add(path := f"/apis/apps/v1/namespaces/default/{kind}", name, spec=spec)
    return f"{path}/{name}"


def test_each_finding_comes_with_its_fix(site):
    rig = site.bare("l4", "--mode=none")
    site.wait_for_phases(rig, "Excluded", key="managementState")
    info = {"containerRuntimeVersion": "containerd://1.6.20", "kubeletVersion": "v1.33.5"}
    site.api.patch(f"/api/v1/nodes/{rig.node.name}/status", {"status": {"nodeInfo": info}})
    volume = {"name": "plugins", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}
    path = workload(
        site, "daemonsets", "theirs", image="vendor.test/nvidia/k8s-device-plugin:1", volumes=[volume]
    )
    site.callback(site.api.delete, "/api/v1/namespaces/default/pods", gracePeriodSeconds="0")
    until("its pod", lambda: site.api.get(path)["status"]["currentNumberScheduled"])
    site.api.patch(NAMESPACE, {"metadata": {"labels": {ENFORCE: "baseline"}}})
    site.callback(site.api.patch, NAMESPACE, {"metadata": {"labels": {ENFORCE: None}}})

    def findings():
        listed = json.loads(site.kubectl_gpu("doctor", "-ojson", code=3).stdout)["findings"]
        return {own["check"]: own for own in listed if own["result"] != "ok"}

    found = until("the level to hold", lambda: "pod-security" in (seen := findings()) and seen)
    assert {check: own["result"] for check, own in found.items()} == {
        "kubernetes": "warning",
        "gates": "warning",
        "runtime": "failed",
        "kubelet-root": "unknown",
        "pod-security": "failed",
        "rivals": "warning",
    }
    assert all(own["fix"] for own in found.values())
    assert found["gates"]["fix"].startswith("Upgrade"), "the gate that is off would crash this scheduler"
    assert "default/theirs offers GPUs on" in found["rivals"]["message"]
    assert "is not installed" in site.kubectl_gpu("doctor", "--kueue", code=3).stdout
    site.api.delete(path)


def test_gpus_with_no_driver_keep_the_policy_from_being_ready_and_doctor_says_why(site):
    rig = site.node("l4:2")
    rig.remove_driver()
    rig.launch()
    site.api.patch(f"/api/v1/nodes/{rig.node.name}/status", {"status": {"conditions": [READY]}})
    site.wait_for_phases(rig, "Pending", "Pending")
    ready = site.wait_for("Ready", "NoUsableGPUs", f"2 on {rig.node.name}: ")
    assert (ready["status"], "driver" in ready["message"]) == ("False", True)
    failed = {"vendor": "nvidia", "name": "cuda", "result": "failed", "message": "words wrong"}
    note = {"gpuyard.dev/validation": json.dumps({"stages": [failed]})}
    site.api.patch(f"/api/v1/nodes/{rig.node.name}", {"metadata": {"annotations": note}})

    listed = json.loads(site.kubectl_gpu("doctor", "-ojson", code=3).stdout)["findings"]
    found = {finding["check"]: finding["message"] for finding in listed if finding["result"] == "failed"}
    assert found.keys() == {"gpus", "gpuyard", "validation"}
    assert ("driver" in found["gpus"], "words wrong" in found["validation"]) == (True, True)
    assert "no GPU is usable" in site.kubectl_gpu("status", code=3).stdout


def test_a_migration_does_not_start_while_a_manifest_would_lose_its_gpus(site):
    rig = site.bare("l4,flex170", "--mode=none")
    site.wait_for_phases(rig, "Ready", "Ready")
    offered = {NVIDIA_GPU: "1", I915: "1"}
    site.api.patch(
        f"/api/v1/nodes/{rig.node.name}/status", {"status": {"capacity": offered, "allocatable": offered}}
    )
    rig.label({"nvidia.com/gpu.product": "NVIDIA-L4", "nvidia.com/gfd.timestamp": "1"})
    workload(
        site,
        "deployments",
        "fine",
        limits={NVIDIA_GPU: 1},
        nodeSelector={"nvidia.com/gpu.product": "NVIDIA-L4"},
    )
    workload(site, "statefulsets", "video", limits={I915: 1}, nodeSelector={"nvidia.com/gfd.timestamp": "1"})

    found = json.loads(site.kubectl_gpu("migrate", "plan", "-ojson", code=3).stdout)["manifests"]
    assert [(own["manifest"], own["needs"], own["served"]) for own in found] == [
        ("Deployment/fine", NVIDIA_GPU, True),
        ("Deployment/fine", "nvidia.com/gpu.product", True),
        ("StatefulSet/video", I915, False),
        ("StatefulSet/video", "nvidia.com/gfd.timestamp", False),
    ]
    assert "Nothing was changed" in site.kubectl_gpu("migrate", "start", rig.node.name, code=3).stdout
    assert "gpuyard.dev/mode" not in site.labels(rig)

    # The vendor's plugin stays, so the agent must offer nothing, and the way back restores the labels.
    rig.label({"nvidia.com/gpu.deploy.device-plugin": "true"})
    said = site.kubectl_gpu("migrate", "start", rig.node.name, "--force", "--timeout=0", code=3).stdout
    assert ("a plugin still offers" in said, rig.devices()) == (True, {})
    site.wait_for_labels(rig, **{"gpuyard.dev/mode": "dra", "nvidia.com/gpu.deploy.device-plugin": "false"})
    site.change(resourceRegistration="none")
    site.kubectl_gpu("migrate", "back", rig.node.name)
    site.wait_for_labels(rig, **{"gpuyard.dev/mode": None, "nvidia.com/gpu.deploy.device-plugin": "true"})
    node = site.api.get(f"/api/v1/nodes/{rig.node.name}")
    assert ("taints" in node["spec"], "before-migration" in str(node["metadata"].get("annotations"))) == (
        False,
        False,
    )
