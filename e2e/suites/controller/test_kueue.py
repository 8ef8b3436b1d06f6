"""The queues that the controller makes for Kueue. Only Kueue's CRDs are installed."""

import pytest
import yaml

from e2e.sandbox.kubeapi import GPU_CLASSES, PHYSICAL_GPUS, SLICES
from e2e.sandbox.names import I915, INTEL, NVIDIA, NVIDIA_GPU
from e2e.sandbox.peer_crds import KUEUE_CRDS
from e2e.sandbox.programs import PROJECT
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario
from gpuyard.domain.gpuclass_membership import membership_token
from gpuyard.kube.quantities import parse_amount
from tests.support.policies import queues

KUEUE = "/apis/kueue.x-k8s.io/v1beta2"
QUEUES = f"{KUEUE}/clusterqueues"
FLAVORS = f"{KUEUE}/resourceflavors"
LOCAL = f"{KUEUE}/localqueues"
CONFIGS = "/api/v1/namespaces/kube-system/configmaps"
GPUS = "gpuyard.dev/gpu"
FLAG = "--kueue-config=kube-system/kueue-manager-config"


def shares(env, resource):
    groups = [queue["spec"]["resourceGroups"][0] for queue in env.api.get(QUEUES)["items"]]
    for group in groups:  # Kueue's webhook insists on this.
        assert group["coveredResources"] == [entry["name"] for entry in group["flavors"][0]["resources"]]
    quotas = [
        {entry["name"]: entry["nominalQuota"] for entry in g["flavors"][0]["resources"]} for g in groups
    ]
    return [parse_amount(quota.get(resource, "0")) for quota in quotas]


def wait_for_shares(env, resource, wanted):
    until(f"{resource} to be shared as {wanted}", lambda: shares(env, resource) == wanted)


class TestQuotas(Scenario):
    def test_kueue_is_noticed_when_it_comes_later(self, env):
        env.controller.start()
        env.controller.create_policy(**queues(a=["default/one"], b=["default/two"], c=[]))
        env.controller.wait_for_condition("KueueReady", "NotInstalled")
        env.install_peer_crds(*KUEUE_CRDS)
        env.controller.wait_for_condition("KueueReady", "NoGPUs")
        assert env.names(QUEUES) == []

    def test_the_queues_share_the_gpus(self, env):
        for name, count in (("one", 4), ("two", 3)):
            env.add_node_object(name)
            env.add_slice(name, count, generation=2)
        env.add_slice("one", 1, INTEL)
        env.add_slice("one", 8, name="outdated")
        env.add_slice("no-such-node", 8)
        env.add_node_object("no-gpu", cpu="64")
        wait_for_shares(env, GPUS, [3, 3, 2])
        assert shares(env, "cpu") == [1, 1, 1]
        assert sum(shares(env, "memory")) == 2 * 2**30
        assert env.api.get(f"{QUEUES}/a")["spec"]["namespaceSelector"] == {}

    def test_the_quotas_follow_the_gpus(self, env):
        env.add_node_object("plugin", **{NVIDIA_GPU: "5", I915: "1"})
        env.api.delete(f"{SLICES}/two-{NVIDIA}")
        wait_for_shares(env, GPUS, [1, 2, 2])
        wait_for_shares(env, NVIDIA_GPU, [2, 2, 1])
        env.api.delete("/api/v1/nodes/one")
        wait_for_shares(env, GPUS, [0, 0, 0])

    def test_too_few_gpus_leave_the_queues_as_they_are(self, env):
        before = shares(env, NVIDIA_GPU)
        env.api.patch("/api/v1/nodes/plugin/status", {"status": {"allocatable": {NVIDIA_GPU: "1"}}})
        env.controller.wait_for_condition("KueueReady", "TooFewGPUs", "3 queues cannot share 2 GPUs")
        env.controller.change_policy(**queues(x=[], y=[], z=[]))
        assert shares(env, NVIDIA_GPU) == before
        assert sum(before) == 5


@pytest.fixture(scope="class")
def kueue(env):
    env.install_peer_crds(*KUEUE_CRDS)
    env.add_node_object("node")
    env.add_slice("node", 4)
    env.add_slice("node", 2, INTEL)
    env.controller.start(FLAG)


@pytest.mark.usefixtures("kueue")
class TestQueues(Scenario):
    def test_a_queue_that_we_did_not_make_is_reported(self, env):
        api = {"apiVersion": "kueue.x-k8s.io/v1beta2"}
        env.add_object(QUEUES, "theirs", **api, kind="ClusterQueue", spec={"cohortName": "x"})
        self.here = f"{KUEUE}/namespaces/default/localqueues"
        env.add_object(self.here, "theirs", **api, kind="LocalQueue", spec={"clusterQueue": "theirs"})
        self.before = [env.api.get(path)["items"] for path in (QUEUES, LOCAL)]
        env.controller.create_policy(**queues(a=["default/q", "default/theirs"], theirs=[]))
        env.controller.wait_for_condition(
            "KueueReady", "NameTaken", "ClusterQueue theirs, LocalQueue default/theirs"
        )

    def test_only_our_own_fields_are_repaired(self, env):
        env.api.patch(f"{QUEUES}/a", {"spec": {"stopPolicy": "Hold", "namespaceSelector": None}})
        until("our field to be back", lambda: "namespaceSelector" in env.api.get(f"{QUEUES}/a")["spec"])
        assert env.api.get(f"{QUEUES}/a")["spec"]["stopPolicy"] == "Hold"

    def test_a_local_queue_can_move(self, env):
        env.controller.change_policy(**queues(b=["default/q", "later/q"]))
        env.controller.wait_for_condition("KueueReady", "ApplyFailed", 'namespaces "later" not found')
        assert env.api.get(f"{self.here}/q")["spec"]["clusterQueue"] == "b"
        env.add_object("/api/v1/namespaces", "later")
        until("the last queue", lambda: env.names(LOCAL) == ["q", "q", "theirs"])

    def test_only_our_queues_go_when_kueue_is_switched_off(self, env):
        env.controller.change_policy(enableKueue=False)
        assert [env.api.get(path)["items"] for path in (QUEUES, LOCAL)] == self.before
        assert env.names(FLAVORS) == []


@pytest.mark.usefixtures("kueue")
class TestKueueConfiguration(Scenario):
    def configure(self, text):
        self.env.api.patch(
            f"{CONFIGS}/kueue-manager-config", {"data": {"controller_manager_config.yaml": text}}
        )

    def test_the_status_gives_the_lines_that_it_lacks(self, env):
        self.env = env
        env.controller.create_policy(**queues(a=[]))
        env.controller.wait_for_condition("KueueReady", "ConfigurationUnread", "it does not exist")
        env.add_object(CONFIGS, "kueue-manager-config")
        self.configure("kind: Configuration\n")
        message = env.controller.wait_for_condition("KueueReady", "ClassUnmapped", "never admitted")[
            "message"
        ]
        assert message in env.controller.policy_status()["errors"]
        self.lines = message.partition("restart it:\n")[2]
        self.configure(self.lines)
        env.controller.wait_for_condition("KueueReady", "Applied", f"share 6 of {GPUS}")

    def test_the_shipped_values_have_those_lines(self):
        values = yaml.safe_load((PROJECT / "charts/peers/kueue.yaml").read_text())
        shipped = yaml.safe_load(values["managerConfig"]["controllerManagerConfigYaml"])
        assert shipped["resources"] == yaml.safe_load(self.lines)["resources"]

    def test_the_quotas_take_its_resource_names(self, env):
        self.configure(
            f"resources: {{deviceClassMappings: [{{name: gpus, deviceClassNames: [{NVIDIA}, {INTEL}]}}]}}"
        )
        env.controller.wait_for_condition(
            "KueueReady", "ClassUnmapped", "does not count gpu.gpuyard.dev. Replace"
        )
        assert shares(env, "gpus") == [6]
        assert shares(env, GPUS) == [0]


@pytest.mark.usefixtures("kueue")
class TestNewGpuClass(Scenario):
    def configure(self, text):
        self.env.api.patch(
            f"{CONFIGS}/kueue-manager-config", {"data": {"controller_manager_config.yaml": text}}
        )

    def test_it_is_reported_as_unmapped(self, env):
        self.env = env
        env.add_object(CONFIGS, "kueue-manager-config")
        usual = f"{NVIDIA}, {INTEL}, gpu.gpuyard.dev"
        self.configure("resources: {deviceClassMappings: [{name: gpus, deviceClassNames: [" + usual + "]}]}")
        env.controller.create_policy(**queues(a=[]))
        env.controller.wait_for_condition("KueueReady", "Applied")
        head = {"apiVersion": "gpuyard.dev/v1alpha1"}
        env.add_object(GPU_CLASSES, "gold", **head, kind="GPUClass")
        env.add_object(PHYSICAL_GPUS, "gold", **head, kind="PhysicalGPU", spec={})
        env.add_node_object("gold")
        env.add_slice(
            "gold",
            3,
            attributes={
                "gpuyard.dev/classes": {"string": membership_token(["gold"])},
                "gpuyard.dev/shared": {"bool": False},
            },
        )
        self.message = env.controller.wait_for_condition(
            "KueueReady", "ClassUnmapped", "does not count gold.class.gpuyard.dev"
        )["message"]

    def test_it_then_shares_the_quota_of_its_gpus(self, env):
        self.configure(self.message.partition("restart it:\n")[2])
        env.controller.wait_for_condition("KueueReady", "Applied", "the queues share 9 of gpus")
        assert shares(env, "gpus") == [9]
        assert shares(env, "class.gpuyard.dev/gold") == [0]
