"""The queues, against Kueue's real CRDs. Kueue itself does not run."""

import pytest
import yaml

from e2e.sandbox.kubeapi import GPU_CLASSES, PHYSICAL_GPUS, SLICES
from e2e.sandbox.names import I915, INTEL, NVIDIA, NVIDIA_GPU
from e2e.sandbox.programs import PROJECT
from e2e.sandbox.waiting import until
from gpuyard.domain.gpuclass_membership import membership_token
from gpuyard.kube.quantities import parse_amount
from tests.support.policies import queues

KUEUE = "/apis/kueue.x-k8s.io/v1beta2"
QUEUES, FLAVORS, LOCAL = f"{KUEUE}/clusterqueues", f"{KUEUE}/resourceflavors", f"{KUEUE}/localqueues"
CONFIGS = "/api/v1/namespaces/kube-system/configmaps"
GPUS = "gpuyard.dev/gpu"
FLAG = "--kueue-config=kube-system/kueue-manager-config"


def shares(fleet, resource):
    groups = [queue["spec"]["resourceGroups"][0] for queue in fleet.api.get(QUEUES)["items"]]
    for group in groups:  # Kueue's webhook insists on this.
        assert group["coveredResources"] == [entry["name"] for entry in group["flavors"][0]["resources"]]
    quotas = [
        {entry["name"]: entry["nominalQuota"] for entry in g["flavors"][0]["resources"]} for g in groups
    ]
    return [parse_amount(quota.get(resource, "0")) for quota in quotas]


def wait_for_shares(fleet, resource, wanted):
    until(f"{resource} to be shared as {wanted}", lambda: shares(fleet, resource) == wanted)


def test_kueue_is_noticed_later_and_quotas_follow_the_gpus(fleet):
    fleet.start()
    fleet.create(**queues(a=["default/one"], b=["default/two"], c=[]))
    fleet.wait_for("KueueReady", "NotInstalled")
    fleet.install_crds("kueue*")
    fleet.wait_for("KueueReady", "NoGPUs")
    assert fleet.names(QUEUES) == []

    for name, count in (("one", 4), ("two", 3)):
        fleet.add_node(name)
        fleet.add_slice(name, count, generation=2)
    fleet.add_slice("one", 1, INTEL)
    fleet.add_slice("one", 8, name="outdated")
    fleet.add_slice("no-such-node", 8)
    fleet.add_node("no-gpu", cpu="64")
    wait_for_shares(fleet, GPUS, [3, 3, 2])
    assert shares(fleet, "cpu") == [1, 1, 1]
    assert sum(shares(fleet, "memory")) == 2 * 2**30
    assert fleet.api.get(f"{QUEUES}/a")["spec"]["namespaceSelector"] == {}

    fleet.add_node("plugin", **{NVIDIA_GPU: "5", I915: "1"})
    fleet.api.delete(f"{SLICES}/two-{NVIDIA}")
    wait_for_shares(fleet, GPUS, [1, 2, 2])
    wait_for_shares(fleet, NVIDIA_GPU, [2, 2, 1])
    fleet.api.delete("/api/v1/nodes/one")
    wait_for_shares(fleet, GPUS, [0, 0, 0])
    before = shares(fleet, NVIDIA_GPU)
    fleet.api.patch("/api/v1/nodes/plugin/status", {"status": {"allocatable": {NVIDIA_GPU: "1"}}})
    fleet.wait_for("KueueReady", "TooFewGPUs", "3 queues cannot share 2 GPUs")
    fleet.change(**queues(x=[], y=[], z=[]))
    assert (shares(fleet, NVIDIA_GPU), sum(before)) == (before, 5)


@pytest.fixture
def kueue(fleet):
    fleet.install_crds("kueue*")
    fleet.add_node("node")
    fleet.add_slice("node", 4)
    fleet.add_slice("node", 2, INTEL)
    fleet.start(FLAG)
    return fleet


def test_queues_move_and_go_and_one_that_we_did_not_make_is_never_touched(kueue):
    api = {"apiVersion": "kueue.x-k8s.io/v1beta2"}
    kueue.add(QUEUES, "theirs", **api, kind="ClusterQueue", spec={"cohortName": "x"})
    here = f"{KUEUE}/namespaces/default/localqueues"
    kueue.add(here, "theirs", **api, kind="LocalQueue", spec={"clusterQueue": "theirs"})
    before = [kueue.api.get(path)["items"] for path in (QUEUES, LOCAL)]
    kueue.create(**queues(a=["default/q", "default/theirs"], theirs=[]))
    kueue.wait_for("KueueReady", "NameTaken", "ClusterQueue theirs, LocalQueue default/theirs")

    kueue.api.patch(f"{QUEUES}/a", {"spec": {"stopPolicy": "Hold", "namespaceSelector": None}})
    until("our field to be back", lambda: "namespaceSelector" in kueue.api.get(f"{QUEUES}/a")["spec"])
    assert kueue.api.get(f"{QUEUES}/a")["spec"]["stopPolicy"] == "Hold"

    kueue.change(**queues(b=["default/q", "later/q"]))
    kueue.wait_for("KueueReady", "ApplyFailed", 'namespaces "later" not found')
    assert kueue.api.get(f"{here}/q")["spec"]["clusterQueue"] == "b"
    kueue.add("/api/v1/namespaces", "later")
    until("the last queue", lambda: kueue.names(LOCAL) == ["q", "q", "theirs"])

    kueue.change(enableKueue=False)
    assert ([kueue.api.get(path)["items"] for path in (QUEUES, LOCAL)], kueue.names(FLAVORS)) == (before, [])


def test_status_gives_the_lines_that_kueue_lacks_and_quotas_take_its_names(kueue):
    def configure(text):
        kueue.api.patch(f"{CONFIGS}/kueue-manager-config", {"data": {"controller_manager_config.yaml": text}})

    kueue.create(**queues(a=[]))
    kueue.wait_for("KueueReady", "ConfigurationUnread", "it does not exist")
    kueue.add(CONFIGS, "kueue-manager-config")
    configure("kind: Configuration\n")
    message = kueue.wait_for("KueueReady", "ClassUnmapped", "never admitted")["message"]
    assert message in kueue.settled()["errors"]
    lines = message.partition("restart it:\n")[2]
    configure(lines)
    kueue.wait_for("KueueReady", "Applied", f"share 6 of {GPUS}")

    values = yaml.safe_load((PROJECT / "charts/peers/kueue.yaml").read_text())
    shipped = yaml.safe_load(values["managerConfig"]["controllerManagerConfigYaml"])
    assert shipped["resources"] == yaml.safe_load(lines)["resources"]
    configure(f"resources: {{deviceClassMappings: [{{name: gpus, deviceClassNames: [{NVIDIA}, {INTEL}]}}]}}")
    kueue.wait_for("KueueReady", "ClassUnmapped", "does not count gpu.gpuyard.dev. Replace")
    assert (shares(kueue, "gpus"), shares(kueue, GPUS)) == ([6], [0])


def test_a_new_gpu_class_is_reported_unmapped_and_then_shares_the_quota_of_its_gpus(kueue):
    def configure(text):
        kueue.api.patch(f"{CONFIGS}/kueue-manager-config", {"data": {"controller_manager_config.yaml": text}})

    kueue.add(CONFIGS, "kueue-manager-config")
    usual = f"{NVIDIA}, {INTEL}, gpu.gpuyard.dev"
    configure("resources: {deviceClassMappings: [{name: gpus, deviceClassNames: [" + usual + "]}]}")
    kueue.create(**queues(a=[]))
    kueue.wait_for("KueueReady", "Applied")
    head = {"apiVersion": "gpuyard.dev/v1alpha1"}
    kueue.add(GPU_CLASSES, "gold", **head, kind="GPUClass")
    kueue.add(PHYSICAL_GPUS, "gold", **head, kind="PhysicalGPU", spec={})
    kueue.add_node("gold")
    kueue.add_slice(
        "gold",
        3,
        attributes={
            "gpuyard.dev/classes": {"string": membership_token(["gold"])},
            "gpuyard.dev/shared": {"bool": False},
        },
    )
    message = kueue.wait_for("KueueReady", "ClassUnmapped", "does not count gold.class.gpuyard.dev")[
        "message"
    ]
    configure(message.partition("restart it:\n")[2])
    kueue.wait_for("KueueReady", "Applied", "the queues share 9 of gpus")
    assert (shares(kueue, "gpus"), shares(kueue, "class.gpuyard.dev/gold")) == ([9], [0])
