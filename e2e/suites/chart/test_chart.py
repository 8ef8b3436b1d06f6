"""The Dockerfile's image, installed by Helm and by Kustomize on a cluster of its own."""

import json
import os
import re
import time

import pytest
import yaml

from e2e.sandbox import chart, images, product_image, programs
from e2e.sandbox.kubeapi import AGENTS, CLASSES, LEASE, POLICIES, SLICES, KubeApi, claims, pods
from e2e.sandbox.names import FLEX, GPU, I915, NVIDIA, NVIDIA_GPU, SLOTS
from e2e.sandbox.node_env import SLEEP_FOREVER, NodeEnv
from e2e.sandbox.nodes import CONTROL_PLANE_ADDRESS
from e2e.sandbox.waiting import until
from e2e.suites.chart.release import POLICY, WITH_INVENTORY, complaints, kubectl_gpu, running, wait_ready
from gpuyard.api.errors import GpuyardError
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost
from tests.support.otlp_gateway import OtlpGateway

EVENTS = "/api/v1/namespaces/kube-system/events"
OFFER = [*GPU[:4], FLEX[4]]


@pytest.fixture
def installed(node):
    """Tests share a release, and leave it in dra mode with no pod."""
    if not node.cluster.helm("list", "--short"):
        assert "kubectl wait" in node.cluster.install_chart(node.simulated, *WITH_INVENTORY, "--wait")
    wait_ready(node)
    yield node
    node.api.delete(pods("default"))
    until("the pods to go", lambda: not node.api.get(pods("default"))["items"])
    node.api.delete(claims("default"))


def leftovers(rig):
    """On the node, and in the cluster."""
    folders = ("plugins", "plugins_registry", "device-plugins")
    sockets = [path for name in folders for path in (rig.node.kubelet_root / name).rglob("*.sock")]
    files = [path.name for path in (*sockets, *rig.node.cdi_dir.iterdir()) if path.name != "kubelet.sock"]
    kinds = "gpupolicy,pgpu,resourceslices,deviceclasses,daemonsets,validatingadmissionpolicies"
    objects = rig.cluster.kubectl("get", kinds, "--all-namespaces", "--output=name").split()
    named = rig.cluster.kubectl("get", "clusterroles,roles,leases,jobs", "--all-namespaces", "--output=name")
    labels = rig.api.get(f"/api/v1/nodes/{rig.node.name}")["metadata"]["labels"]
    objects += [key for key in labels if "kubernetes.io/" not in key or "intel" in key]
    return files + objects + [name for name in named.split() if "gpuyard" in name]


def test_the_controller_and_the_hooks_meet_the_strictest_level_of_pod_security(node):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    node.api.create("/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})
    until("its account", lambda: node.api.exists("/api/v1/namespaces/strict/serviceaccounts/default"))
    items = filter(None, yaml.safe_load_all(chart.render(chart.WITH_HOOKS)))
    workloads = [item for item in items if item["kind"] in ("Deployment", "Job")]
    assert len(workloads) == 3
    for item in workloads:
        spec = item["spec"]["template"]["spec"] | {"serviceAccountName": "default"}
        node.api.create(pods("strict"), {"metadata": {"name": "trial"}, "spec": spec}, dryRun="All")


def test_an_unedited_pod_runs_under_dra_and_the_fleet_moves_to_dp_and_back(installed):
    rig = installed

    def set_mode(mode):
        rig.api.patch(f"{POLICIES}/default", {"spec": {"resourceRegistration": mode}})
        wait_ready(rig)

    rig.run_plain_pod("through-dra", {NVIDIA_GPU: 1})
    assert rig.pod("through-dra")["status"]["extendedResourceClaimStatus"]
    set_mode("dp")
    assert (until("the resource", lambda: rig.allocatable().get(NVIDIA_GPU)), rig.devices()) == (3, {})
    assert rig.api.get(CLASSES)["items"] == []
    rig.run_plain_pod("through-dp", {NVIDIA_GPU: 2})
    rig.delete_pod("through-dra")
    rig.wait_for_allocatable({NVIDIA_GPU: 4, I915: 1})

    set_mode("dra")
    until("both slices", lambda: len(rig.api.slices(rig.node.name)) == 2)
    assert (sorted(rig.devices()), rig.allocatable()) == (sorted([*GPU[:2], FLEX[4]]), {})
    rig.run_pod("again")
    assert "kubectl patch node node-0" in rig.cluster.kubectl("describe", "gpupolicy")
    assert (rig.gpu_nodes("through-dp"), rig.gpu_nodes("again")) == (["nvidia2", "nvidia3"], ["nvidia0"])


def test_with_two_replicas_the_controller_outlives_its_leader(installed):
    rig = installed
    rig.cluster.kubectl("scale", "--namespace=gpuyard", "deployment/gpuyard-controller", "--replicas=2")
    rig.cluster.kubectl("rollout", "status", "--namespace=gpuyard", "deployment/gpuyard-controller")
    names = {pod["metadata"]["name"] for pod in running(rig, "controller")}
    leader = rig.api.get(LEASE)["spec"]["holderIdentity"].partition("_")[0]
    assert (len(names), leader in names) == (2, True)
    rig.api.delete(f"{pods('gpuyard')}/{leader}")
    until(
        "a new leader",
        lambda: not rig.api.get(LEASE)["spec"].get("holderIdentity", leader).startswith(leader),
    )
    rig.api.delete(f"{CLASSES}/{NVIDIA}")
    until("it to be at work", lambda: rig.api.exists(f"{CLASSES}/{NVIDIA}"))
    until("its complaint", lambda: "ReplicasNeedPostgreSQL" in rig.cluster.kubectl("describe", "gpupolicy"))
    rig.cluster.kubectl("scale", "--namespace=gpuyard", "deployment/gpuyard-controller", "--replicas=1")


def test_an_agent_can_write_only_for_its_own_node(installed):
    cluster, node = installed.cluster, installed.node.name
    pod = wait_ready(installed)
    bound_to = {"apiVersion": "v1", "kind": "Pod", "name": pod["name"], "uid": pod["uid"]}
    bindings = (bound_to, {"apiVersion": "v1", "kind": "Node", "name": node}, None)
    agent, on_host, unbound = (
        KubeApi(cluster.space, cluster.server, cluster.ca_file, cluster.token(bound_to=to)) for to in bindings
    )

    def slice_(node_name=node, pool=node, driver=NVIDIA):
        spec = {"driver": driver, "nodeName": node_name, "pool": {"name": pool, "resourceSliceCount": 1}}
        return {"metadata": {"name": "trial"}, "spec": spec}

    def event(name):
        fields = dict.fromkeys(("action", "reason", "reportingComponent", "reportingInstance"), "trial")
        fields |= {"metadata": {"name": "trial"}, "eventTime": "2030-01-01T00:00:00.000000Z"}
        return fields | {"involvedObject": {"kind": "Node", "name": name}}

    def refusal(client, method, path, body=None):
        return client.send(method, path, body, {"dryRun": "All"}, allow=403).json().get("message", "")

    assert refusal(agent, "POST", SLICES, slice_()) == refusal(agent, "POST", EVENTS, event(node)) == ""
    assert refusal(on_host, "POST", SLICES, slice_()) == ""
    for other in (slice_("other", "other"), slice_(pool="other"), slice_(driver="nic.example.com")):
        assert f"the agent on {node} may write only" in refusal(agent, "POST", SLICES, other)
    theirs = cluster.api.create(SLICES, slice_("other", "other"))
    assert "may write only" in refusal(agent, "PUT", f"{SLICES}/trial", theirs)
    assert "may write only" in refusal(agent, "DELETE", f"{SLICES}/trial")
    assert "only Events about that node" in refusal(agent, "POST", EVENTS, event("other"))
    assert "must be bound" in refusal(unbound, "POST", EVENTS, event(node))
    cluster.api.delete(f"{SLICES}/trial")

    installed.host.fault(SLOTS[0], "lost")
    assert SLOTS[0] in installed.wait_for_event("GPULost")
    installed.host.fault(SLOTS[0], "clear")


def test_the_history_is_read_through_a_port_forward_and_by_no_tenant(installed):
    rig, cluster = installed, installed.cluster
    cluster.kubectl("wait", "--for=condition=HistoryPersistent", "gpupolicy/default", "--timeout=180s")
    agent = wait_ready(rig)
    rig.wait_for_offer(OFFER)
    earlier = complaints(rig, agent)
    rig.run_pod("tenant")
    until(
        "its annotation",
        lambda: "dgxc.nvidia.com/devices" in rig.pod("tenant")["metadata"].get("annotations", {}),
    )
    file = rig.host.root / "var/lib/nvsentinel/gpu_metadata.json"
    assert until("the file", lambda: json.loads(file.read_text()))["nic_topology"]["mlx5_0"][0] == "PIX"
    assert complaints(rig, agent) == earlier

    serial = rig.host.machine.cards[0].nvml["serial"]
    until("the history", lambda: "default/tenant" in kubectl_gpu(rig, "history", serial))
    with pytest.raises(
        OSError, match="you may not read the history; ask for the Role gpuyard/gpuyard-history"
    ):
        kubectl_gpu(rig, "find", serial, account="default")
    binding = ("on-call", "--role=gpuyard-history-reader", "--serviceaccount=gpuyard:default")
    cluster.kubectl("create", "rolebinding", "--namespace=gpuyard", *binding)
    assert SLOTS[0] in until("the role", lambda: kubectl_gpu(rig, "find", serial, account="default"))

    controller, agent = (running(rig, name)[0]["status"]["podIP"] for name in ("controller", "agent"))
    bearer = '--header "Authorization: Bearer $(cat /run/secrets/kubernetes.io/serviceaccount/token)"'
    for url, answer in (
        (f"{controller}:8082/v1/find?gpu={serial}", "refused"),
        (f"{controller}:8081/v1/find?gpu={serial}", "404"),
        (f"{agent}:9400/journal", "401"),
    ):
        assert answer in rig.shell("tenant", f"wget -qO- {bearer} 'http://{url}' 2>&1; true")


def test_otlp_secrets_reach_the_agent_by_a_volume_and_a_missing_one_stops_nothing(installed):
    rig, cluster, secrets = installed, installed.cluster, "/api/v1/namespaces/gpuyard/secrets"
    with cluster.space.network():
        gateway = OtlpGateway("grpc", host=CONTROL_PLANE_ADDRESS)
    header = {"name": "Authorization", "valueFrom": {"name": "otlp", "key": "token"}}
    rig.api.patch(POLICY, {"spec": {"otlp": {"grpc": {"endpoint": gateway.url, "headers": [header]}}}})
    try:
        until("the complaint", lambda: "there is no Secret otlp" in str(rig.api.get(POLICY)["status"]))
        agent = wait_ready(rig)
        rig.api.create(secrets, {"metadata": {"name": "otlp"}})
        for value in ("hunter-1", "hunter-2"):
            rig.api.patch(f"{secrets}/otlp", {"stringData": {"token": value}})

            def arrived(value=value):
                # Or the kubelet would look at its volumes only each minute.
                rig.api.patch(
                    f"{pods('gpuyard')}/{agent['name']}",
                    {"metadata": {"annotations": {"at": str(time.time())}}},
                )
                return gateway.metrics and gateway.headers[-1]["authorization"] == value

            until(value, arrived, longest_pause=2)
        cluster.kubectl("wait", "--for=condition=OTLPConfigured", "gpupolicy/default", "--timeout=180s")
        said = cluster.kubectl("get", "gpupolicy,events,configmaps,daemonsets,pods", "-A", "-ojson")
        for name in ("agent", "controller"):
            said += cluster.kubectl("logs", "--namespace=gpuyard", running(rig, name)[0]["metadata"]["name"])
        assert ("hunter" in said, wait_ready(rig)["name"]) == (False, agent["name"])
    finally:
        rig.api.patch(POLICY, {"spec": {"otlp": None}})
        gateway.stop()


def monitor(rig, name, mode, besides=None):
    """Its one pod, once that runs."""

    def found():
        own = [pod for pod in running(rig, name) if pod["metadata"]["name"] != besides]
        ready = len(own) == 1 and own[0]["status"]["phase"] == "Running"
        return ready and own[0]["metadata"]["labels"]["gpuyard.dev/mode"] == mode and own[0]["metadata"]

    return until(f"{name} in {mode} mode", found)


def test_the_vendors_daemons_see_every_gpu_in_both_modes_and_restart_for_one_that_returns(installed):
    rig = installed
    script = f"""echo 'UTIL{{gpu="0",pod="train"}} 5' >/metrics; httpd -p 8080; httpd -p 127.0.0.1:9401; {SLEEP_FOREVER}"""
    rig.node.load_image(images.Image("monitor:1", entrypoint=["sh", "-c", script]))
    inside = NodeEnv(rig.cluster, rig.node, "gpuyard", None)
    rig.host.fault(SLOTS[3], "lost")
    rig.wait_for_offer([*GPU[:3], FLEX[4]])
    daemons = {"xpu": {"image": "monitor:1"}, "dcgmExporter": {"image": "monitor:1"}}
    rig.api.patch(POLICY, {"spec": {"resourceMonitoring": True, **daemons}})
    xpumd, short = (monitor(rig, name, "dra")["name"] for name in ("xpu-manager", "dcgm-exporter"))
    assert (inside.gpu_nodes(xpumd), len(inside.gpu_nodes(short))) == (["dri/card1"], 3)
    assert "intel_xpu" in json.loads(inside.shell(xpumd, "cat /etc/xpumd/config.yaml"))["receivers"]
    until(
        "its note",
        lambda: (
            inside.pod(xpumd)["metadata"].get("annotations", {}).get("gpu.intel.com/xpum-devices") == FLEX[4]
        ),
    )
    rig.run_pod("tenant")
    rig.cluster.kubectl("wait", "--for=condition=VendorDaemonsReady", "gpupolicy/default", "--timeout=180s")
    exporter = until("its address", lambda: inside.pod(short)["status"].get("podIP"))

    def scrape(port, token="$(cat /run/secrets/kubernetes.io/serviceaccount/token)"):
        bearer = f'--header "Authorization: Bearer {token}"'
        return rig.shell("tenant", f"wget -qO- {bearer} http://{exporter}:{port}/metrics 2>&1; true")

    reader = rig.cluster.token("gpuyard-metrics-reader")
    until("the pod's name, for the reader", lambda: 'pod="train"' in scrape(9400, reader))
    assert (scrape(9400).splitlines()[0], "refused" in scrape(9401)) == ('UTIL{gpu="0"} 5', True)
    rig.delete_pod("tenant")

    rig.host.fault(SLOTS[3], "clear")
    assert len(inside.gpu_nodes(monitor(rig, "dcgm-exporter", "dra", short)["name"])) == 4
    assert monitor(rig, "xpu-manager", "dra")["name"] == xpumd

    rig.set_mode("dp")
    in_dp = [monitor(rig, name, "dp")["name"] for name in ("xpu-manager", "dcgm-exporter")]
    assert [len(inside.gpu_nodes(name)) for name in in_dp] == [1, 4]
    rig.set_mode(None)
    for name in ("xpu-manager", "dcgm-exporter"):  # Left running, for the uninstall to remove in time.
        monitor(rig, name, "dra")


def test_a_rendering_that_is_applied_over_the_release_removes_nothing(installed):
    rig, cluster, jobs = installed, installed.cluster, "/apis/batch/v1/namespaces/gpuyard/jobs"
    agent, values = wait_ready(rig), (rig.simulated, *WITH_INVENTORY)
    cluster.kubectl("apply", "--validate=false", "--filename=-", input=chart.render(*values))
    assert rig.api.get(jobs)["items"] == []

    # One that has asked the cluster has the hooks. They are left there, for the real uninstall to replace.
    asked = cluster.helm("template", "gpuyard", chart.CHART, *values, "--dry-run=server")
    teardown = [item for item in asked.split("\n---\n") if "gpuyard-teardown" in item]
    cluster.kubectl("apply", "--server-side", "--filename=-", input="\n---\n".join(teardown))
    until("the Job to end", lambda: rig.api.get(f"{jobs}/gpuyard-teardown")["status"].get("conditions"))
    said = cluster.kubectl("logs", "--namespace=gpuyard", "job/gpuyard-teardown")
    assert "Nothing was removed: the Job gpuyard/gpuyard-teardown was applied by kubectl," in said
    assert "deletionTimestamp" not in rig.api.get(POLICY)["metadata"]
    assert wait_ready(rig)["uid"] == agent["uid"]


def test_uninstall_is_refused_under_a_claim_then_leaves_nothing_and_a_reinstall_works(installed):
    rig, cluster = installed, installed.cluster
    rig.wait_for_offer(OFFER)
    rig.run_pod("training")
    until("it to be on record", lambda: kubectl_gpu(rig, "history", "--pod=training"))
    before = [name for name in leftovers(rig) if "teardown" not in name]
    with pytest.raises(GpuyardError, match="could not end without the agent: default/training"):
        cluster.helm("uninstall", "gpuyard")
    assert [name for name in leftovers(rig) if "teardown" not in name] == before
    assert "deletionTimestamp" not in rig.api.get(f"{POLICIES}/default")["metadata"]

    rig.delete_pod("training")
    cluster.helm("uninstall", "gpuyard", "--wait")
    assert (leftovers(rig), rig.api.get(claims("gpuyard"))["items"]) == ([], [])
    assert rig.api.get("/api/v1/namespaces/gpuyard")["metadata"]["labels"].keys() <= {
        "kubernetes.io/metadata.name",
        "name",
    }

    (rig.state_dir / "journal.db").unlink()
    cluster.install_chart(rig.simulated, *WITH_INVENTORY, "--wait")
    rig.run_pod("later")
    assert rig.host.machine.cards[0].nvml["uuid"] in rig.shell("later", "nvidia-smi -L")
    assert "default/training" in until("history", lambda: kubectl_gpu(rig, "history", "--pod=training"))

    rig.delete_pod("later")
    rig.set_mode("dp")
    until("the device plugin", rig.allocatable)
    cluster.helm("uninstall", "gpuyard", "--wait")
    rig.set_mode(None)
    assert leftovers(rig) == []


@pytest.fixture
def uninstalled(node):
    if node.cluster.helm("list", "--short"):
        node.cluster.helm("uninstall", "gpuyard", "--wait")
    node.cluster.kubectl("delete", "--ignore-not-found", "crd", "clusterpolicies.gpuyard.dev")
    return node


def follow(rig, heading, folder, values):
    """Run the commands under that heading of docs/getting-started/install.md as they stand, beside the chart."""
    page = (programs.PROJECT / "docs/getting-started/install.md").read_text()
    commands = re.search(f"# {heading}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    if not (folder / "charts").exists():
        (folder / "charts").symlink_to(programs.PROJECT / "charts")
    (folder / "values.yaml").write_text(json.dumps(values))
    cache = rig.cluster.folder / "kubectl"
    environment = (f"KUBECONFIG={rig.cluster.kubeconfig}", f"KUBECACHEDIR={cache}")
    rig.cluster.space.run(
        "env", f"--chdir={folder}", *environment, "bash", "-ec", f"set -o pipefail\n{commands}"
    )


def test_the_recipes_for_plain_manifests_install_upgrade_and_remove_it(uninstalled, tmp_path):
    rig, cluster = uninstalled, uninstalled.cluster
    values = {"agent": {"hostRoot": str(rig.host.root)}}
    follow(rig, "Install or upgrade", tmp_path, values)
    wait_ready(rig)
    rig.wait_for_offer(OFFER)

    field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/nvidia"
    removal = json.dumps([{"op": "remove", "path": field}])
    cluster.kubectl("patch", "crd", "clusterpolicies.gpuyard.dev", "--type=json", f"--patch={removal}")
    cluster.kubectl("wait", "--for=condition=CRDCurrent=False", "gpupolicy/default", "--timeout=180s")

    # Beside NVIDIA's stack, with the driver mounted by hand where the host's root does not show one.
    host = SimulatedHost.create(rig.node.folder / "observed", models.machine("h100:4,flex170", "image"))
    with host.change() as machine:
        machine.driver_root, machine.nvml["driver_version"] = "/opt/driver", "590.1"
    (libraries,) = host.root.glob("opt/driver/usr/lib/*")
    access = {
        "additionalHostVolumes": [{"name": "driver", "hostPath": {"path": str(host.root)}}],
        "additionalVolumeMounts": [{"name": "driver", "mountPath": "/nvidia", "readOnly": True}],
        "extraEnv": [{"name": "LD_LIBRARY_PATH", "value": f"/nvidia/{libraries.relative_to(host.root)}"}],
    }
    values = {
        "agent": {"hostRoot": str(host.root)},
        "policy": {"spec": {"resourceRegistration": "none", "nvidia": {"denyIDs": ["0x27b8"]}}},
        "driverAccess": access,
    }
    follow(rig, "Install or upgrade", tmp_path, values)
    cluster.kubectl("wait", "--for=condition=CRDCurrent", "gpupolicy/default", "--timeout=180s")
    until("the new driver", lambda: cluster.kubectl("get", "pgpu", "-owide").count(" 590.1") == 4)

    claim = "/api/v1/namespaces/gpuyard/persistentvolumeclaims/gpuyard-history"
    if not rig.api.exists(claim):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}}
        rig.api.create(claim.rpartition("/")[0], {"metadata": {"name": "gpuyard-history"}, "spec": spec})
    follow(rig, "Remove", tmp_path, values | {"history": {"persistence": {"enabled": True}}})
    vendors = ("nvidia.com/", "gpu.intel.com/", "intel.feature.")  # An observer leaves these labels.
    until("nothing else to be left", lambda: all(name.startswith(vendors) for name in leftovers(rig)))
    assert "deletionTimestamp" not in rig.api.get(claim)["metadata"]


def test_kustomize_installs_it_too(uninstalled, tmp_path):
    rig, cluster = uninstalled, uninstalled.cluster
    (stored,) = (name for name in rig.node.ctr("images", "ls", "-q").split() if product_image.IMAGE in name)
    rig.node.ctr("images", "tag", stored, "registry.example/gpuyard:1")
    flag = {
        "op": "add",
        "path": "/spec/template/spec/containers/0/args/-",
        "value": f"--host-root={rig.host.root}",
    }
    overlay = {
        "resources": [os.path.relpath(programs.PROJECT / "deploy", tmp_path)],
        "images": [{"name": "gpuyard", "newName": "registry.example/gpuyard", "newTag": "1"}],
        "patches": [{"target": {"kind": "Deployment"}, "patch": json.dumps([flag])}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    cluster.kubectl("apply", "--server-side", "--force-conflicts", "--kustomize", tmp_path)
    cluster.wait_for_crds("crd/clusterpolicies.gpuyard.dev")
    cluster.kubectl("apply", f"--filename={programs.PROJECT}/examples/policies/dra.yaml")
    wait_ready(rig)
    rig.wait_for_offer(OFFER)
    assert (
        rig.api.get(AGENTS)["spec"]["template"]["spec"]["containers"][0]["image"]
        == "registry.example/gpuyard:1"
    )

    cluster.kubectl("delete", "gpupolicy", "--all")
    cluster.kubectl("delete", "--ignore-not-found", f"--filename={programs.PROJECT}/deploy/gpuyard.yaml")
    until("nothing to be left", lambda: not leftovers(rig))


def test_the_collectors_overlay_runs_from_the_image(node, tmp_path):
    overlay = {
        "resources": [os.path.relpath(programs.PROJECT / "deploy/collect/stdout", tmp_path)],
        "configMapGenerator": [{"name": "gpuid", "behavior": "merge", "literals": ["CLUSTER_NAME=east"]}],
        "replicas": [{"name": "gpuid", "count": 1}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    node.cluster.kubectl("apply", "--kustomize", tmp_path)
    lease = "/apis/coordination.k8s.io/v1/namespaces/gpuid/leases/gpuid-leader"
    holder = until("a leader", lambda: node.api.get(lease))["spec"]["holderIdentity"]
    assert holder.startswith(f"{node.api.get(pods('gpuid'))['items'][0]['metadata']['name']}_")
    # The upgrade tests use this cluster next.
    node.api.delete("/apis/apps/v1/namespaces/gpuid/deployments/gpuid")
