"""A whole-GPU node, a MIG node and a time-sliced node move from the GPU Operator to gpuyard, and back."""

import json

from e2e.sandbox.kubeapi import AGENTS, pods
from e2e.sandbox.manifests import SLEEP_FOREVER
from e2e.sandbox.names import NVIDIA_GPU
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.migration import gpu_operator
from e2e.suites.migration.operands import MigManager, Operands, OperatorNode, mig_uuids
from e2e.suites.scenario import Scenario

DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
ALL_NODES = ("--selector=nvidia.com/gpu.present=true", "--max-unavailable=3", "--timeout=150")


def nvidia_labels(text):
    return dict(f"nvidia.com/{label}".split("=") for label in text.split())


# NVIDIA's feature discovery v0.20 prints these for two L4s, by themselves and with ten replicas of each.
DRIVER = nvidia_labels(
    "cuda.driver-version.full=570.86.15 cuda.driver-version.major=570 cuda.driver.minor=86 "
    "cuda.runtime-version.full=12.8 gfd.timestamp=1798761486 gpu.mode=compute mig.strategy=single "
    "mps.capable=false vgpu.present=false"
)
WHOLE = DRIVER | nvidia_labels(
    "gpu.product=NVIDIA-L4 gpu.count=2 gpu.memory=23034 gpu.family=ada-lovelace gpu.compute.major=8 "
    "gpu.compute.minor=9 gpu.replicas=1 gpu.sharing-strategy=none mig.capable=false"
)
SLICED = WHOLE | nvidia_labels(
    "gpu.product=NVIDIA-L4-SHARED gpu.replicas=10 gpu.sharing-strategy=time-slicing"
)
# These follow its rules for the strategy `single`, on an H100 with the layout all-1g.10gb.
MIG = DRIVER | nvidia_labels(
    "gpu.product=NVIDIA-H100-80GB-HBM3-MIG-1g.10gb gpu.count=7 gpu.family=hopper gpu.slices.gi=1 "
    "gpu.slices.ci=1 gpu.replicas=1 gpu.sharing-strategy=none mig.capable=true"
)
COUNTS = {"whole": 2, "mig": 7, "sliced": 20}
SELECTORS = {
    "whole": nvidia_labels("gpu.product=NVIDIA-L4"),
    "mig": nvidia_labels("gpu.product=NVIDIA-H100-80GB-HBM3-MIG-1g.10gb mig.strategy=single"),
    "sliced": nvidia_labels("gpu.product=NVIDIA-L4-SHARED gpu.sharing-strategy=time-slicing"),
}


def add_operator_nodes(env):
    whole, mig, sliced = (env.add_node(sandbox=env.cluster.add_kubelet_node()) for _ in range(3))
    for node, gpus in ((whole, "l4:2"), (mig, "h100"), (sliced, "l4:2")):
        # The plan trusts only what an agent has seen in the boot that the kubelet reports.
        node.simulate(gpus, boot_id=env.api.get(node.path)["status"]["nodeInfo"]["bootID"])
    mig.set_labels({"nvidia.com/mig.config": "all-1g.10gb"})
    mig.set_nvml(
        0, **{f"mig_uuid.{8 * n}": f"MIG-4f9a0c1e-77d2-5b3a-9c10-00000000000{n}" for n in range(1, 8)}
    )
    MigManager(OperatorNode(mig, {}, {})).start()
    sliced.set_labels({"nvidia.com/device-plugin.config": "l4-ten"})

    def minors(node):
        return {card.nvml["uuid"]: minor for minor, card in enumerate(node.host.machine.cards)}

    shares = {f"{uuid}::{n}": minor for uuid, minor in minors(sliced).items() for n in range(10)}
    for node in (whole, mig, sliced):
        node.set_labels({"nvidia.com/gpu.present": "true"})
        gpu_operator.switch_on(node, "device-plugin", "gpu-feature-discovery")
    # A pod costs the test a second, so the others run on one node each.
    gpu_operator.switch_on(mig, "mig-manager")
    gpu_operator.switch_on(sliced, "dcgm-exporter")
    gpu_operator.switch_on(whole, "driver", "container-toolkit")
    gpu_operator.add_runtime_handler(whole)
    return {
        "whole": OperatorNode(whole, minors(whole), WHOLE),
        "mig": OperatorNode(mig, dict.fromkeys(mig_uuids(mig), 0), MIG),
        "sliced": OperatorNode(sliced, shares, SLICED),
    }


def deployment(name):
    container = {
        "name": "main",
        "image": "busybox:1.37",
        "command": ["sh", "-c", SLEEP_FOREVER],
        "resources": {"limits": {NVIDIA_GPU: 1}},
    }
    spec = {"nodeSelector": SELECTORS[name], "containers": [container], "automountServiceAccountToken": False}
    if name == "whole":
        spec["runtimeClassName"] = "nvidia"
    template = {"metadata": {"labels": {"app": name}}, "spec": spec}
    return {
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    }


def containers(env, namespace="default"):
    """Return the ID of each pod's container, or None if that does not run."""
    found = {}
    for pod in env.api.get(pods(namespace))["items"]:
        status = next(iter(pod["status"].get("containerStatuses", ())), {"state": {}})
        is_running = "running" in status["state"] and "deletionTimestamp" not in pod["metadata"]
        found[pod["metadata"]["name"]] = status["containerID"] if is_running else None
    return found


def wait_for_containers(env, count, namespace="default"):
    until_equal(lambda: [bool(id_) for id_ in containers(env, namespace).values()], [True] * count)
    return containers(env, namespace)


def scale(env, **replicas):
    for name, count in replicas.items():
        env.api.patch(f"{DEPLOYMENTS}/{name}", {"spec": {"replicas": count}})


def launch_agents(env):
    """Run the agents as processes, with the settings and the ConfigMap that their DaemonSet has."""
    spec = until("the agents' DaemonSet", lambda: env.api.get(AGENTS))["spec"]["template"]["spec"]
    (name,) = (volume["configMap"]["name"] for volume in spec["volumes"] if "configMap" in volume)
    folder = env.folder / "plugin-configs"
    folder.mkdir()
    for key, text in env.api.get(f"/api/v1/namespaces/gpuyard/configmaps/{name}")["data"].items():
        (folder / key).write_text(text)
    settings = [flag for flag in spec["containers"][0]["args"] if flag.startswith("--policy-config=")]
    for node in env.nodes:
        node.launch_agent(*settings, f"--device-plugin-configs={folder}", "--rescan-interval=2")


def operator_labels(node):
    """Return the labels that `migrate` may change."""
    prefixes = (gpu_operator.SWITCH_PREFIX, "gpuyard.dev/mode", "gpuyard.dev/observed-for")
    return {key: value for key, value in node.labels().items() if key.startswith(prefixes)}


def has_saved_state(node):
    return "gpuyard.dev/before-migration" in node.api.get(node.path)["metadata"].get("annotations", {})


class TestGpuOperator(Scenario):
    def check_that_nothing_was_disturbed(self, env):
        assert containers(env).items() >= self.workloads.items()
        assert mig_uuids(self.nodes["mig"].env) == list(self.nodes["mig"].minors)
        assert self.operands.repartitions == 0
        for name, node in self.nodes.items():
            assert node.env.allocatable() == {NVIDIA_GPU: COUNTS[name]}
            assert node.env.is_in_service()

    def test_the_operator_serves_three_nodes(self, env):
        self.nodes = add_operator_nodes(env)
        self.operands = env.enter_context(Operands(list(self.nodes.values())))
        gpu_operator.install(env)
        env.controller.launch()
        for name in self.nodes:
            env.api.create(DEPLOYMENTS, deployment(name))
        self.workloads = wait_for_containers(env, 3)
        self.operator_pods = wait_for_containers(env, 10, gpu_operator.NAMESPACE)
        self.check_that_nothing_was_disturbed(env)

    def test_the_imported_settings_only_observe_the_operators_nodes(self, env):
        imported = json.loads(env.kubectl_gpu("import", "-ojson").stdout)
        (policy,) = (item for item in imported["items"] if item["kind"] == "ClusterPolicy")
        assert policy["spec"]["resourceRegistration"] == "dp"
        # The agents run as processes, so their DaemonSet must make no pod.
        policy["spec"]["nodeSelector"] = {"no": "node"}
        env.cluster.kubectl("apply", "--validate=false", "--filename=-", input=json.dumps(imported))
        for node in env.nodes:
            node.wait_for_labels({"gpuyard.dev/mode": "none"})
        launch_agents(env)
        for node in env.nodes:
            node.wait_for_phases(*["Ready"] * len(node.host.machine.cards))
        self.labels_before = [operator_labels(node) for node in env.nodes]
        self.check_that_nothing_was_disturbed(env)

    def test_the_plan_passes_every_manifest_and_a_dry_run_changes_nothing(self, env):
        manifests = json.loads(env.kubectl_gpu("migrate", "plan", "-ojson").stdout)["manifests"]
        assert {(entry["manifest"], entry["served"]) for entry in manifests} == {
            (f"Deployment/{name}", True) for name in self.nodes
        }
        output = env.kubectl_gpu("migrate", "start", *ALL_NODES, "--dry-run").stdout
        assert "stop the operator's MIG manager, device plugin, feature discovery" in output
        assert [operator_labels(node) for node in env.nodes] == self.labels_before
        assert not any(map(has_saved_state, env.nodes))

    def test_the_nodes_move_over_and_offer_what_they_did(self, env):
        done = env.kubectl_gpu("migrate", "start", *ALL_NODES)
        assert done.stdout.count("served by gpuyard's device plugin") == 3
        self.check_that_nothing_was_disturbed(env)
        for node in self.nodes.values():
            node.env.wait_for_labels(
                {**node.labels, "nvidia.com/gfd.timestamp": None, "gpuyard.dev/mode": "dp"}
            )
        staying = ("nvidia-driver-", "nvidia-container-toolkit-")
        assert containers(env, gpu_operator.NAMESPACE) == {
            name: id_ for name, id_ in self.operator_pods.items() if name.startswith(staying)
        }
        whole = self.nodes["whole"].env.name
        hand_over = done.stdout.index(f"{whole} --overwrite nvidia.com/gpu.deploy.driver=gpuyard")
        assert done.stdout.index(f"kubectl drain {whole}") < hand_over
        assert hand_over < done.stdout.index("helm uninstall nvidia-stack --namespace gpu-operator")

    def test_each_manifest_runs_unedited_on_gpus_that_are_free(self, env):
        scale(env, whole=2, mig=2, sliced=2)
        self.workloads = wait_for_containers(env, 6)
        node = self.nodes["whole"].env
        given = [node.gpu_device_nodes(pod) for pod in self.workloads if pod.startswith("whole")]
        assert sorted(given) == [["nvidia0"], ["nvidia1"]]

    def test_the_nodes_go_back_with_the_pods_of_both_stacks_running(self, env):
        env.kubectl_gpu("migrate", "back", *ALL_NODES)
        assert [operator_labels(node) for node in env.nodes] == self.labels_before
        assert not any(map(has_saved_state, env.nodes))
        wait_for_containers(env, 10, gpu_operator.NAMESPACE)
        scale(env, sliced=3)
        (new,) = wait_for_containers(env, 7).keys() - self.workloads.keys()
        assert self.nodes["sliced"].env.shell(new, "echo $NVIDIA_VISIBLE_DEVICES").startswith("GPU-")
        self.check_that_nothing_was_disturbed(env)
        for node in self.nodes.values():
            node.env.wait_for_labels(node.labels)

    def test_a_manifest_with_the_runtime_class_still_runs_once_the_operator_is_removed(self, env):
        scale(env, whole=0)
        env.kubectl_gpu("migrate", "start", *ALL_NODES)
        status = json.loads(env.kubectl_gpu("migrate", "status", "-ojson").stdout)
        assert [(entry["mode"], entry["step"]) for entry in status["nodes"]] == [("dp", "done")] * 3
        assert status["nextSteps"][0]["name"] == "driver"

        env.api.delete(gpu_operator.POLICY)  # The driver's stand-in loads nothing, so it needs no hand-over.
        path = f"{gpu_operator.RUNTIME_CLASSES}/nvidia"
        until("our RuntimeClass", lambda: env.api.get(path)["handler"] == "runc")
        scale(env, whole=1)
        self.workloads = {name: id_ for name, id_ in self.workloads.items() if not name.startswith("whole")}
        (new,) = (name for name in wait_for_containers(env, 6) if name.startswith("whole"))
        assert len(self.nodes["whole"].env.gpu_device_nodes(new)) == 1
        self.check_that_nothing_was_disturbed(env)
