"""The verdict of `migrate plan` on each workload."""

import pytest

from e2e.sandbox.names import NVIDIA, NVIDIA_GPU
from gpuyard.api.modes import Mode
from tests.cli.kubectl.commands.migrate_plan.cluster import (
    CREATED,
    H100,
    PRODUCT,
    SLICED,
    Cluster,
    owned_by,
    pod_spec,
)

SHARED = f"{H100}-SHARED"
REPLICAS = "nvidia.com/gpu.replicas"
TIMESTAMP = "nvidia.com/gfd.timestamp"
BROKEN = pod_spec(nodeSelector={PRODUCT: SHARED})
VISIBLE = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}


@pytest.fixture
def cluster():
    """Its one node goes from 20 replicas to 2 whole GPUs."""
    cluster = Cluster()
    cluster.add_sliced_node("sliced")
    return cluster


@pytest.mark.parametrize(
    ("terms", "verdict"),
    [
        ([[(PRODUCT, "In", SHARED)]], "breaks"),
        ([[(PRODUCT, "In", SHARED, H100)]], "runs"),
        ([[(PRODUCT, "NotIn", H100)]], "breaks"),
        ([[(TIMESTAMP, "Exists")]], "breaks"),
        ([[("nvidia.com/gpu.memory", "DoesNotExist")]], "breaks"),
        ([[(REPLICAS, "Gt", "1")]], "breaks"),
        ([[(REPLICAS, "Lt", "11")]], "runs"),
        ([[(PRODUCT, "In", SHARED)], [("host", "Exists")]], "runs"),
        ([[(PRODUCT, "In", H100)]], "runs"),
        ([[(PRODUCT, "In", SHARED), ("host", "DoesNotExist")]], "cannot-run-today"),
        ([[(TIMESTAMP, "DoesNotExist")]], "cannot-run-today"),  # The label may linger.
        ([[("nvidia.com/device-plugin.config", "In", "sliced")]], "runs"),
    ],
)
def test_an_affinity_is_judged_by_value(cluster, terms, verdict):
    cluster.add("job", pod_spec(terms=terms))
    assert cluster.plan().verdicts() == {"job": verdict}


def test_labels_of_people_stay_and_the_operators_switches_do_not():
    cluster = Cluster()
    nfd, switch = "feature.node.kubernetes.io/pci-10de.present", "nvidia.com/gpu.deploy.device-plugin"
    cluster.add_node("node", labels=dict.fromkeys(["nvidia.com/team", nfd, switch], "true"))
    for name, key in {"team": "nvidia.com/team", "nfd": nfd, "switch": switch}.items():
        cluster.add(name, pod_spec(0, nodeSelector={key: "true"}), "DaemonSet")
    plan = cluster.plan()
    assert plan.verdicts() == {"nfd": "runs", "switch": "breaks"}
    assert "while Node Feature Discovery does" in plan.text


def test_the_resource_and_the_labels_must_be_on_one_node(cluster):
    cluster.add_node("large", gpus=4)
    cluster.add("four", pod_spec(4, nodeSelector={"host": "sliced"}))
    failure = cluster.plan().failure()
    assert (failure["verdict"], failure["outlook"]) == ("breaks", "2 offered and 4 needed, on sliced")


def test_init_containers_and_sidecars_count(cluster):
    (one,), (three,) = pod_spec(1)["containers"], pod_spec(3)["containers"]
    cluster.add("init", pod_spec(0, initContainers=[three]))
    cluster.add("sidecar", pod_spec(2, initContainers=[one | {"restartPolicy": "Always"}]))
    cluster.add("in-turn", pod_spec(2, initContainers=[one]))
    assert cluster.plan().verdicts() == {"init": "breaks", "sidecar": "breaks", "in-turn": "runs"}


def test_fleeing_to_an_unmoved_node_is_no_pass(cluster):
    cluster.add_sliced_node("later")
    cluster.add("selects", BROKEN)
    cluster.add("ten", pod_spec(), replicas=10)
    cluster.add("elsewhere", pod_spec(nodeSelector={"host": "later"}))
    plan = cluster.plan("sliced")
    assert plan.verdicts() == {"selects": "loses-nodes", "ten": "lacks-room"}
    assert "it would fit only on 1 unmoved node" in plan.text
    assert "it may find room only on unmoved nodes" in plan.text


def test_workloads_that_each_fit_may_not_fit_together(cluster):
    cluster.add("first", pod_spec(), replicas=2)
    assert cluster.plan().verdicts() == {"first": "runs"}
    cluster.add("second", pod_spec(), replicas=1)
    assert cluster.plan().verdicts() == {"first": "lacks-room", "second": "lacks-room"}


def test_running_pods_that_would_not_fit_again_lack_room(cluster):
    for number in range(3):
        cluster.add_pod(f"worker-{number}", pod_spec(), "sliced", owned_by("RayCluster", "ray"))
    failure = cluster.plan().failure()
    assert (failure["manifest"], failure["verdict"]) == ("RayCluster/ray", "lacks-room")


def test_what_is_stuck_today_is_not_put_down_to_the_move():
    cluster = Cluster()
    cluster.add_node("node")
    cluster.add_node("reserved", gpus=4, taints=[{"key": "team", "effect": "NoSchedule"}])
    cluster.add_pod("busy", pod_spec(2), "node")
    cluster.add("queued", pod_spec(), "Job")
    cluster.add("too-large", pod_spec(8))
    cluster.add("intolerant", pod_spec(4))
    cluster.add(
        "tolerant", pod_spec(4, tolerations=[{"operator": "Exists"}], nodeSelector={"host": "reserved"})
    )
    cluster.add("hungry", pod_spec(resources={"requests": {"cpu": "9"}}))
    plan = cluster.plan()
    assert plan.is_clear
    stuck = dict.fromkeys(["too-large", "intolerant", "hungry"], "cannot-run-today")
    assert plan.verdicts() == {"busy": "runs", "queued": "waits", "tolerant": "runs", **stuck}


def test_free_gpus_are_no_use_without_free_cpu_on_the_same_node():
    cluster = Cluster()
    cluster.add_node("no-cpu")
    cluster.add_node("no-gpu")
    cluster.add_pod("compiler", pod_spec(8, "cpu"), "no-cpu")
    cluster.add_pod("trainer", pod_spec(2), "no-gpu")
    cluster.add("both", pod_spec(resources={"requests": {"cpu": "1"}}))
    assert cluster.plan().verdicts() == {"trainer": "runs", "both": "waits"}


def test_the_schedulers_own_refusal_is_believed(cluster):
    refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no volume"}
    cluster.add_pod("pending", pod_spec())["status"]["conditions"] = [refusal]
    assert cluster.plan().failure()["outlook"] == "it is Pending today: no volume"


@pytest.mark.parametrize(
    "spec", [{"unschedulable": True}, {"taints": [{"key": NVIDIA_GPU, "effect": "NoSchedule"}]}]
)
def test_a_cordon_or_a_taint_that_admission_tolerates_hides_no_loss(cluster, spec):
    cluster.inputs.nodes["sliced"]["spec"] = spec
    cluster.add("broken", BROKEN)
    cluster.add("fine", pod_spec())
    assert cluster.plan().verdicts() == {"broken": "breaks", "fine": "cannot-run-today"}


@pytest.mark.parametrize(
    ("key", "verdict"), [(TIMESTAMP, "breaks"), (PRODUCT, "loses-nodes"), ("host", "runs")]
)
def test_a_topology_key_must_group_the_nodes_as_it_did(cluster, key, verdict):
    cluster.add_node("whole")
    spread = [{"topologyKey": key, "whenUnsatisfiable": "DoNotSchedule", "maxSkew": 1}]
    cluster.add("spread", pod_spec(topologySpreadConstraints=spread))
    assert cluster.plan().verdicts() == {"spread": verdict}


def test_each_workload_is_reported_once_under_what_someone_would_edit(cluster):
    cluster.add("web", BROKEN, replicas=1)
    cluster.add("web-1", BROKEN, "ReplicaSet", owners=owned_by("Deployment", "web"))
    cluster.add_pod("web-1-a", BROKEN, "sliced", owned_by("ReplicaSet", "web-1"))
    cluster.add("nightly", BROKEN, "CronJob")
    cluster.add("nightly-1", BROKEN, "Job", owners=owned_by("CronJob", "nightly"))
    cluster.add("ended", BROKEN, "Job")["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
    cluster.add("canary-old", BROKEN, "ReplicaSet", owners=owned_by("Rollout", "canary"))
    cluster.add("canary-new", BROKEN, "ReplicaSet", owners=owned_by("Rollout", "canary"))
    cluster.add_pod("master", BROKEN, None, owned_by("PyTorchJob", "train"))
    cluster.add_pod("bare", BROKEN)
    switch = {"nvidia.com/gpu.deploy.dcgm-exporter": "true"}
    cluster.inputs.nodes["sliced"]["metadata"]["labels"] |= switch
    cluster.add("nvidia-dcgm-exporter", pod_spec(0, nodeSelector=switch), "DaemonSet")
    assert [entry["manifest"] for entry in cluster.plan().manifests if entry["needs"] != NVIDIA_GPU] == [
        "Deployment/web",
        "ReplicaSet/canary-new",
        "CronJob/nightly",
        "PyTorchJob/train",
        "Pod/bare",
    ]


def test_what_admission_adds_to_a_pod_is_judged(cluster):
    cluster.add("mutated", pod_spec(), "StatefulSet", replicas=1)
    cluster.add_pod("mutated-0", BROKEN, "sliced", owned_by("StatefulSet", "mutated"))
    assert cluster.plan().verdicts() == {"mutated": "breaks"}


def test_under_dra_new_pods_wait_for_the_plugins_pods_on_a_shared_gpu(cluster):
    cluster.import_time_slicing()
    cluster.add_pod("old", pod_spec(), "sliced")
    cluster.add("new", pod_spec())
    cluster.add("huge", pod_spec(19))
    assert cluster.plan().verdicts() == {"old": "runs", "new": "runs", "huge": "runs"}
    assert cluster.plan(to=Mode.DRA).verdicts() == {"old": "runs", "new": "waits", "huge": "waits"}


def test_a_config_that_gives_a_container_one_replica_refuses_two(cluster):
    cluster.import_time_slicing(SLICED.replace("{resources", "{failRequestsGreaterThanOne: true, resources"))
    cluster.add("one", pod_spec(1))
    cluster.add("two", pod_spec(2))
    assert cluster.plan().verdicts() == {"one": "runs", "two": "cannot-run-today"}
    cluster.add_pod("running", pod_spec(2), "sliced")
    assert cluster.plan().verdicts()["running"] == "breaks"


def runtime_class(name):
    owner = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "name": "cluster-policy"}
    return {"metadata": {"name": name, "ownerReferences": [owner]}, "handler": name}


def test_runtime_classes_and_gpus_that_were_never_requested():
    cluster = Cluster()
    cluster.add_node("node")
    cluster.set_runtime_classes(runtime_class("nvidia"), runtime_class("kata-nvidia"), has_operator=True)
    cluster.add("requests", pod_spec(runtimeClassName="nvidia", env=[VISIBLE]))
    cluster.add("kata", pod_spec(runtimeClassName="kata-nvidia"))
    cluster.add("misspelled", pod_spec(runtimeClassName="nvida"))
    cluster.add("variable", pod_spec(0, env=[VISIBLE]))
    cluster.add("image", pod_spec(0, runtimeClassName="nvidia"))
    cluster.add("void", pod_spec(0, runtimeClassName="nvidia", env=[VISIBLE | {"value": "void"}]))
    assert cluster.plan().verdicts() == {
        "requests": "runs",
        "kata": "breaks",
        "misspelled": "cannot-run-today",
        "variable": "breaks",
        "image": "breaks",
        "void": "runs",
    }


@pytest.fixture
def dra_cluster():
    """NVIDIA's DRA driver serves its one node."""
    cluster = Cluster()
    cluster.add_node("node", gpus=1, offers={})
    strings = {"type": "gpu", "uuid": "GPU-node-0", "brand": "Nvidia", "onlyTheirs": "yes"}
    gpu = {"name": "gpu-0", "attributes": {name: {"string": value} for name, value in strings.items()}}
    cluster.inputs.device_classes = []
    for driver, device in ((NVIDIA, gpu), ("compute-domain.nvidia.com", {"name": "channel-0"})):
        spec = {"driver": driver, "nodeName": "node", "pool": {"name": "node"}, "devices": [device]}
        cluster.inputs.slices.append({"metadata": {}, "spec": spec})
        selectors = [{"cel": {"expression": f"device.driver == '{driver}'"}}]
        metadata = {"name": driver, "creationTimestamp": CREATED}
        cluster.inputs.device_classes.append({"metadata": metadata, "spec": {"selectors": selectors}})
    return cluster


def add_claimant(cluster, device_class=NVIDIA, selector=None, parameters=None, replicas=0):
    selectors = [{"cel": {"expression": f"device.attributes['{NVIDIA}'].{selector}"}}] if selector else []
    devices = {
        "requests": [{"name": "gpu", "exactly": {"deviceClassName": device_class, "selectors": selectors}}]
    }
    if parameters:
        parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", **parameters}
        devices["config"] = [{"opaque": {"driver": NVIDIA, "parameters": parameters}}]
    metadata = {"name": "one", "namespace": "team"}
    cluster.inputs.claim_templates = [{"metadata": metadata, "spec": {"spec": {"devices": devices}}}]
    claims = [{"name": "gpu", "resourceClaimTemplateName": "one"}]
    cluster.add("claimant", pod_spec(0, resourceClaims=claims), replicas=replicas)


@pytest.mark.parametrize(
    ("claim", "verdict", "outlook"),
    [
        ({"selector": "brand == 'Nvidia'"}, "runs", "served by gpuyard's DRA driver"),
        ({"replicas": 2}, "waits", "too little free"),
        ({"selector": "onlyTheirs == 'yes'"}, "breaks", 'the device has no "onlyTheirs"'),
        ({"selector": "unheardOf()"}, "unknown", "cannot be evaluated here"),
        ({"device_class": "compute-domain.nvidia.com"}, "breaks", "no driver compute-domain.nvidia.com"),
        ({"device_class": "absent"}, "cannot-run-today", "there is no DeviceClass absent"),
        ({"parameters": {"novel": 1}}, "breaks", "may not have the field 'novel'"),
        ({"parameters": {"sharing": {"strategy": "MPS"}}}, "breaks", "asks for MPS"),
    ],
)
def test_claims_on_the_vendors_dra_driver(dra_cluster, claim, verdict, outlook):
    add_claimant(dra_cluster, **claim)
    (entry,) = dra_cluster.plan(to=Mode.DRA).manifests
    assert entry["verdict"] == verdict
    assert outlook in entry["outlook"]


def test_a_claim_breaks_on_a_node_that_goes_to_the_device_plugin(dra_cluster):
    add_claimant(dra_cluster)
    failure = dra_cluster.plan(to=Mode.DP).failure()
    assert (failure["verdict"], failure["cure"]) == ("breaks", "use --to dra")
