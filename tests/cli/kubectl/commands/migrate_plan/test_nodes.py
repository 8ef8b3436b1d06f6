"""What `migrate plan` says a node will offer, and when it will not say."""

import pytest

from e2e.sandbox.names import NVIDIA_GPU, SLOTS
from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate.offer import NodeOffer
from tests.cli.kubectl.commands.migrate_plan.cluster import CREATED, H100, PRODUCT, Cluster, pod_spec

both_modes = pytest.mark.parametrize("mode", [Mode.DP, Mode.DRA])


@both_modes
def test_a_time_sliced_node_is_cut_until_its_config_is_imported(mode):
    cluster = Cluster()
    cluster.add_sliced_node("sliced")
    cluster.add("notebook", pod_spec(nodeSelector={PRODUCT: f"{H100}-SHARED"}))
    plan = cluster.plan(to=mode)
    assert not plan.is_clear
    assert "sliced: nvidia.com/gpu would be cut from 20 to 2" in plan.text
    assert (plan.failure()["needs"], plan.failure()["verdict"]) == (PRODUCT, "breaks")
    assert "kubectl gpu import" in plan.failure()["cure"]

    cluster.import_time_slicing()
    plan = cluster.plan(to=mode)
    assert plan.is_clear
    assert plan.nodes["sliced"]["willOffer"] == "20 nvidia.com/gpu"
    assert plan.nodes["sliced"]["labelChanges"] == []


@both_modes
def test_a_mig_node_needs_its_strategy(mode):
    cluster = Cluster(nvidia={"migStrategy": "mixed"})
    cluster.add_mig_node("mig")
    selector = {PRODUCT: f"{H100}-MIG-1g.10gb", "nvidia.com/mig.config.state": "success"}
    cluster.add("small", pod_spec(nodeSelector=selector))
    plan = cluster.plan(to=mode)
    assert plan.verdicts() == {"small": "breaks"}
    assert plan.nodes["mig"]["willOffer"] == "14 nvidia.com/mig-1g.10gb"

    cluster.set_policy(nvidia={"migStrategy": "single"})
    assert cluster.plan(to=mode).is_clear


def test_without_the_feature_gate_the_cure_is_the_device_plugin():
    cluster = Cluster(nvidia={"migStrategy": "single"})
    cluster.inputs.has_extended_resources = False
    cluster.add_mig_node("mig")
    cluster.add("small", pod_spec(nodeSelector={PRODUCT: f"{H100}-MIG-1g.10gb"}))
    entries = cluster.plan(to=Mode.DRA).manifests
    assert [(entry["needs"], entry["served"]) for entry in entries] == [(NVIDIA_GPU, False), (PRODUCT, False)]
    assert {entry["cure"] for entry in entries} == {
        "use --to dp, or turn the feature gate DRAExtendedResource on"
    }
    assert cluster.plan(to=Mode.DP).is_clear


def test_a_foreign_class_that_holds_the_resource_is_named():
    cluster = Cluster(nvidia={"migStrategy": "single"})
    cluster.add_mig_node("mig")
    selectors = [{"cel": {"expression": "device.attributes['gpu.nvidia.com'].type == 'gpu'"}}]
    spec = {"selectors": selectors, "extendedResourceName": NVIDIA_GPU}
    cluster.inputs.device_classes = [
        {"metadata": {"name": "theirs", "creationTimestamp": CREATED}, "spec": spec}
    ]
    cluster.add("small", pod_spec())
    assert "kubectl patch deviceclass theirs" in cluster.plan(to=Mode.DRA).failure()["cure"]


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ("all-3g.40gb", "would REPARTITION a GPU from 7 of 1g.10gb to 2 of 3g.40gb"),
        ("all-disabled", "would REPARTITION a GPU from 7 of 1g.10gb to whole"),
        ("custom", "cannot be applied, now or after a reboot: custom is neither a stock name"),
    ],
)
def test_a_mig_config_that_we_read_differently_or_lack_is_a_problem(config, problem):
    cluster = Cluster(nvidia={"migStrategy": "single"})
    cluster.add_mig_node("mig", config)
    plan = cluster.plan()
    assert not plan.is_clear
    assert f"mig: nvidia.com/mig.config={config} {problem}" in plan.text


def test_a_custom_mig_config_comes_from_the_policys_config_map():
    cluster = Cluster(nvidia={"migStrategy": "single", "migConfigMap": "layouts"})
    cluster.add_mig_node("mig", "custom")
    assert "the ConfigMap layouts is missing" in cluster.plan().text
    text = (
        "version: v1\nmig-configs: {custom: [{devices: all, mig-enabled: true, mig-devices: {1g.10gb: 7}}]}"
    )
    cluster.inputs.config_maps = {"layouts": {"data": {"config.yaml": text}}}
    assert cluster.plan().is_clear


def test_a_layout_that_waited_for_the_node_is_a_problem():
    cluster = Cluster()
    cluster.add_node("whole")
    spec = {"nodeSelector": {PRODUCT: H100}, "gpus": [{"migProfiles": {"3g.40gb": 2}}]}
    metadata = {"name": "halves", "generation": 1, "creationTimestamp": CREATED}
    cluster.inputs.layouts = [{"metadata": metadata, "spec": spec}]
    assert "from whole to 2 of 3g.40gb. Cure: edit the GPUPartitionLayout halves" in cluster.plan().text


def test_an_mps_config_is_a_problem():
    cluster = Cluster()
    cluster.add_sliced_node("shared")["metadata"]["labels"]["nvidia.com/gpu.sharing-strategy"] = "mps"
    cluster.import_time_slicing(
        "version: v1\nsharing: {mps: {resources: [{name: nvidia.com/gpu, replicas: 10}]}}"
    )
    plan = cluster.plan()
    assert "has sharing.mps" in plan.text
    assert "shares the GPUs through MPS" in plan.text


def cordon(cluster):
    metadata = {"name": "one", "creationTimestamp": CREATED}
    cluster.inputs.cordons = [
        {"metadata": metadata, "spec": {"node": "node", "slot": SLOTS[0], "reason": "fan"}}
    ]


def fault(cluster):
    cluster.inputs.gpus[0].status["faults"] = [{"kind": "Xid", "since": CREATED}]


def exclusion(cluster):
    cluster.inputs.gpus[0].body["metadata"]["labels"] = {"gpuyard.dev/exclude": "true"}


@both_modes
@pytest.mark.parametrize(
    ("withhold", "cause"), [(cordon, "cordoned"), (fault, "fault"), (exclusion, "exclude")]
)
def test_a_gpu_that_we_would_withhold_cuts_the_node(mode, withhold, cause):
    cluster = Cluster()
    cluster.add_node("node")
    cluster.add("pair", pod_spec(2))
    withhold(cluster)
    plan = cluster.plan(to=mode)
    (problem,) = plan.nodes["node"]["problems"]
    assert "cut from 2 to 1" in problem
    assert cause in problem
    assert plan.verdicts() == {"pair": "breaks"}


def missing_gpu(cluster):
    cluster.inputs.gpus.pop()


def rebooted(cluster):
    cluster.inputs.nodes["node"]["status"]["nodeInfo"]["bootID"] = "later"


def no_agent(cluster):
    cluster.inputs.gpus[0].body["metadata"]["annotations"] = {}


def no_driver(cluster):
    cluster.inputs.gpus[0].status["conditions"] = [
        {"type": "DriverReady", "status": "False", "reason": "NoDriver"}
    ]


def unreadable_settings(cluster):
    cluster.inputs.can_predict = False
    cluster.inputs.gaps.append("you may not list gpucordons")


@pytest.mark.parametrize("spoil", [missing_gpu, rebooted, no_agent, no_driver, unreadable_settings])
def test_what_is_not_known_is_no_all_clear(spoil):
    cluster = Cluster()
    cluster.add_node("node")
    cluster.add("any", pod_spec())
    assert cluster.plan().is_clear
    spoil(cluster)
    plan = cluster.plan()
    assert not plan.is_clear
    assert plan.verdicts() == {"any": "unknown"}
    assert plan.nodes["node"]["willOffer"] == "unknown"
    assert "no workload needs an edit" not in plan.text


def test_a_simulated_hosts_own_boot_id_is_no_sign_of_a_reboot():
    cluster = Cluster()
    cluster.add_node("node")
    rebooted(cluster)
    written = {"type": "Present", "status": "True", "lastTransitionTime": "2026-01-02T00:00:00Z"}
    cluster.inputs.gpus[0].status["conditions"] = [written]
    assert cluster.plan().is_clear


def test_a_move_that_was_interrupted_can_go_on():
    cluster = Cluster()
    cluster.add_node("node", offers={NVIDIA_GPU: 0}, labels={"gpuyard.dev/mode": "dra"})
    cluster.add_pod("old", pod_spec(), "node")
    cluster.add("many", pod_spec(), replicas=5)
    plan = cluster.plan(to=Mode.DRA)
    assert plan.is_clear
    assert plan.verdicts() == {"old": "runs", "many": "waits"}


def test_an_offer_is_compared_with_the_one_that_was_stored():
    before = NodeOffer(
        {NVIDIA_GPU: 20, "nvidia.com/mig-1g.10gb": 1}, {PRODUCT: "A-SHARED", "nvidia.com/gpu.x": "1"}
    )
    after = NodeOffer({NVIDIA_GPU: 2, "nvidia.com/mig-1g.10gb": 3}, {PRODUCT: "A", "nvidia.com/gpu.y": "1"})
    stored = NodeOffer.from_json(before.to_json())
    assert after.missing_resources(stored) == ["nvidia.com/gpu: 20 -> 2"]
    assert after.changed_labels(stored) == [f"{PRODUCT}: A-SHARED -> A", "nvidia.com/gpu.x: 1 -> none"]


def test_a_fleet_is_summed_up_in_a_screenful():
    cluster = Cluster()
    for number in range(60):
        cluster.add_sliced_node(f"node-{number}")
        cluster.add_pod(f"pod-{number}", pod_spec(nodeSelector={PRODUCT: f"{H100}-SHARED"}), f"node-{number}")
    plan = cluster.plan()
    assert len(plan.verdicts()) == len(plan.nodes) == 60
    assert len(plan.text.splitlines()) < 20
    assert "Pod/pod-0 and 59 more" in plan.text
