"""The real containerd, checked and configured."""

import json
from contextlib import contextmanager
from threading import Event, Thread

from e2e.sandbox.kubeapi import POLICIES
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.maintenance import images
from e2e.suites.maintenance.node_pods import add_gpu_node, start_controller

CLASSES = "/apis/node.k8s.io/v1/runtimeclasses"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
OPERATOR_POLICIES = "/apis/nvidia.com/v1/clusterpolicies"
NODES = "/api/v1/nodes"
CONFIG = "/run/containerd.toml"
SOCKET = "/run/containerd/containerd.sock"


@contextmanager
def supervised(node):
    """Restart containerd as an init system would. Yield a list with an entry for each restart."""
    stop = Event()
    restarts = []

    def watch():
        while not stop.wait(0.1):
            if not node.containerd.running():
                restarts.append(node.start_containerd())

    thread = Thread(target=watch)
    thread.start()
    try:
        yield restarts
    finally:
        stop.set()
        thread.join()


@contextmanager
def without_cdi(node, *, first_line=""):
    """Turn CDI off. Yield the text of the node's file, and a list with an entry for each later restart."""
    config = node.folder / "containerd.toml"
    usual = config.read_text()
    config.write_text(first_line + usual.replace("enable_cdi = true", "enable_cdi = false  # Ours."))
    # Each node has its own /run, so the policy can name one path for both files.
    node.space.run("ln", "-sfn", config, CONFIG)

    def restart():
        restarts.clear()
        node.containerd.stop()
        until("containerd", lambda: restarts)
        restarts.clear()

    with supervised(node) as restarts:
        try:
            restart()
            yield config.read_text(), restarts
        finally:
            config.write_text(usual)
            restart()


def test_a_pod_of_the_class_nvidia_runs_with_no_toolkit_once_the_operator_has_gone(env, shared_kubelets):
    def handlers():
        return {item["metadata"]["name"]: item["handler"] for item in env.api.get(CLASSES)["items"]}

    start_controller(env, validation={"enabled": False})
    node = add_gpu_node(env, shared_kubelets[0], "l4")
    ours = dict.fromkeys(["nvidia", "nvidia-cdi", "nvidia-legacy"], "runc")
    until_equal(handlers, ours)

    # The operator could not create its classes while ours have their names.
    schema = {"openAPIV3Schema": {"type": "object"}}
    crd = {
        "group": "nvidia.com",
        "scope": "Cluster",
        "names": {"kind": "ClusterPolicy", "plural": "clusterpolicies"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    env.add_object(CRDS, "clusterpolicies.nvidia.com", spec=crd)
    env.cluster.wait_for_crds("crd/clusterpolicies.nvidia.com")
    env.add_object(OPERATOR_POLICIES, "cluster-policy", apiVersion="nvidia.com/v1", kind="ClusterPolicy")
    until_equal(handlers, {})
    theirs = env.add_object(CLASSES, "nvidia", handler="nvidia")

    env.api.delete(f"{OPERATOR_POLICIES}/cluster-policy")
    until_equal(handlers, ours | {"nvidia": "nvidia"})
    assert env.api.get(f"{CLASSES}/nvidia") == theirs
    until("its label", lambda: "gpuyard.dev/nvidia.count" in env.api.get(node.path)["metadata"]["labels"])
    findings = json.loads(env.kubectl_gpu("doctor", "-ojson").stdout)["findings"]
    (finding,) = (finding for finding in findings if finding["check"] == "toolkit")
    assert finding["message"].startswith("the RuntimeClass nvidia ")

    env.api.delete(f"{CLASSES}/nvidia")
    until_equal(handlers, ours)
    node.create_pod_with_template("job", runtimeClassName="nvidia")
    node.wait_running("job")
    assert node.gpu_device_nodes("job") == ["nvidia0"]
    node.delete_pod("job")


def test_runtimes_are_restarted_one_at_a_time_only_while_that_is_safe(env, shared_kubelets):
    other, node = shared_kubelets
    config = node.folder / "containerd.toml"
    toolkit = node.folder / "nvidia"
    node.load_image(images.TOOLKIT)
    drop_in = other.folder / "drop-in.toml"
    drop_in.write_text("version = 2")
    labels = {"gpuyard.dev/gpu.present": "true", "gpuyard.dev/intel.count": "1"}

    def label(wanted):
        env.api.patch(f"{NODES}/{other.name}", {"metadata": {"labels": wanted}})

    with (
        without_cdi(node) as (original, restarts),
        without_cdi(other, first_line='imports = ["drop-in.toml"]') as (other_original, other_restarts),
    ):
        start_controller(env, "--host-root=/", disruption={"paused": True})
        node_env = add_gpu_node(env, node, "l4", f"--runtime-socket={SOCKET}")
        env.callback(label, dict.fromkeys(labels))
        label(labels)
        env.controller.wait_for_condition("NodesCapable", "CDIDisabled", "set enable_cdi = true")

        drop_in.write_text('version = 2\n[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = false')
        paths = {"toolkitDir": str(toolkit), "containerd": {"config": CONFIG}}
        wanted = {"configure": ["containerd", "crio", "docker"], "toolkitImage": images.TOOLKIT.name}
        env.controller.change_policy(runtime=wanted | paths)
        env.controller.wait_for_condition(
            "RuntimeReady", "RollingOut", f"{other.name} waits, as all maintenance is paused"
        )
        assert config.read_text() == original
        assert restarts == []
        assert other_restarts == []

        env.controller.change_policy(disruption={"paused": False})
        env.controller.wait_for_condition("RuntimeReady", "NodeFailed", "drop-in.toml overrides it")
        assert (other.folder / "containerd.toml").read_text() == other_original
        assert other_restarts == []
        assert config.read_text() == original
        assert restarts == []

        label(dict.fromkeys(labels))
        env.controller.wait_for_condition("RuntimeReady", "Configured")
        assert "# Ours." in config.read_text()
        assert len(restarts) == 1
        assert node_env.is_in_service()
        node_env.create_pod_with_template("job", runtimeClassName="nvidia")
        node_env.wait_running("job")
        assert node_env.gpu_device_nodes("job") == ["nvidia0"]
        assert [path.name for path in toolkit.glob("*/*.called")] == ["nvidia-container-runtime.called"]

        env.controller.change_policy(runtime={"nodeSelector": {"no": "node"}})
        env.controller.wait_for_condition(
            "RuntimeReady", "Restoring", "these pods use the toolkit's handlers: default/job"
        )
        assert len(restarts) == 1
        assert env.live_pods() == ["job"]
        env.api.delete(f"{POLICIES}/default")
        node_env.delete_pod("job")
        until("the policy to go", lambda: not env.names(POLICIES))
        assert env.names(CLASSES) == []
        assert config.read_text() == original
        assert len(restarts) == 2
        assert other_restarts == []


def test_a_wrong_kubelet_root_is_reported_with_the_value_to_set(env):
    start_controller(env)
    node = env.add_node("l4")
    process = node.host.root / "proc/812"
    process.mkdir()
    (process / "comm").write_text("kubelet\n")
    (process / "cmdline").write_text("kubelet\0--root-dir=/var/lib/k0s/kubelet\0--v=1\0")
    node.launch_agent()
    env.controller.wait_for_condition(
        "NodesCapable", "WrongKubeletRoot", "agent.kubeletRoot=/var/lib/k0s/kubelet"
    )
