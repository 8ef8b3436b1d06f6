"""The Dockerfile's image, installed by Helm on a cluster of its own."""

import json
import time

import pytest
import yaml

from e2e.sandbox import chart, images
from e2e.sandbox.kubeapi import CLASSES, EVENTS, LEASE, POLICIES, SLICES, KubeApi, claims, pods
from e2e.sandbox.manifests import SLEEP_FOREVER
from e2e.sandbox.names import FLEX, GPU, I915, NVIDIA, NVIDIA_GPU, SLOTS
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.nodes import CONTROL_PLANE_ADDRESS
from e2e.sandbox.waiting import until
from e2e.suites.chart.release import (
    ALL_DEVICES,
    POLICY,
    WITH_INVENTORY,
    component_pods,
    host_root_flag,
    kubectl_gpu,
    leftovers,
    logged_problems,
    wait_for_policy,
    wait_ready,
)
from e2e.suites.scenario import Scenario
from gpuyard.api.errors import GpuyardError
from tests.support.otlp_gateway import OtlpGateway


@pytest.fixture(scope="class")
def installed(node):
    """The tests share one Helm release, and each leaves it in dra mode with no pod."""
    if not node.cluster.helm("list", "--short"):
        assert "kubectl wait" in node.cluster.install_chart(host_root_flag(node), *WITH_INVENTORY, "--wait")
    wait_ready(node)
    yield
    node.api.delete(pods("default"))
    until("the pods to go", lambda: not node.api.get(pods("default"))["items"])
    node.api.delete(claims("default"))


def test_the_charts_own_pods_meet_the_restricted_pod_security_level(node):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    node.api.create("/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})
    until("its account", lambda: node.api.exists("/api/v1/namespaces/strict/serviceaccounts/default"))
    items = filter(None, yaml.safe_load_all(chart.render(chart.WITH_HOOKS)))
    workloads = [item for item in items if item["kind"] in ("Deployment", "Job")]
    assert len(workloads) == 3
    for item in workloads:
        spec = item["spec"]["template"]["spec"] | {"serviceAccountName": "default"}
        node.api.create(pods("strict"), {"metadata": {"name": "trial"}, "spec": spec}, dryRun="All")


@pytest.mark.usefixtures("installed")
class TestChangingTheFleetsMode(Scenario):
    def set_mode(self, mode):
        self.node.api.patch(f"{POLICIES}/default", {"spec": {"resourceRegistration": mode}})
        wait_ready(self.node)

    def test_an_unedited_pod_gets_its_gpu_through_dra(self, node):
        self.node = node
        node.run_pod_with_limits("through-dra", {NVIDIA_GPU: 1})
        assert node.pod("through-dra")["status"]["extendedResourceClaimStatus"]

    def test_dp_mode_withholds_the_gpu_that_a_claim_still_has(self, node):
        self.set_mode("dp")
        assert until("the resource", lambda: node.allocatable().get(NVIDIA_GPU)) == 3
        assert node.devices() == {}
        assert node.api.get(CLASSES)["items"] == []
        node.run_pod_with_limits("through-dp", {NVIDIA_GPU: 2})

    def test_that_gpu_is_advertised_once_its_pod_has_ended(self, node):
        node.delete_pod("through-dra")
        node.wait_for_allocatable({NVIDIA_GPU: 4, I915: 1})

    def test_dra_mode_withholds_the_gpus_that_the_device_plugin_gave_out(self, node):
        self.set_mode("dra")
        until("both slices", lambda: len(node.api.slices(node.name)) == 2)
        assert sorted(node.devices()) == sorted([*GPU[:2], FLEX[4]])
        assert node.allocatable() == {}
        node.run_pod("again")
        assert "kubectl patch node node-0" in node.cluster.kubectl("describe", "gpupolicy")
        assert node.gpu_device_nodes("through-dp") == ["nvidia2", "nvidia3"]
        assert node.gpu_device_nodes("again") == ["nvidia0"]


@pytest.mark.usefixtures("installed")
def test_with_two_replicas_the_controller_outlives_its_leader(node):
    node.cluster.kubectl("scale", "--namespace=gpuyard", "deployment/gpuyard-controller", "--replicas=2")
    node.cluster.kubectl("rollout", "status", "--namespace=gpuyard", "deployment/gpuyard-controller")
    names = {pod["metadata"]["name"] for pod in component_pods(node, "controller")}
    leader = node.api.get(LEASE)["spec"]["holderIdentity"].partition("_")[0]
    assert len(names) == 2
    assert leader in names
    node.api.delete(f"{pods('gpuyard')}/{leader}")
    until(
        "a new leader",
        lambda: not node.api.get(LEASE)["spec"].get("holderIdentity", leader).startswith(leader),
    )
    node.api.delete(f"{CLASSES}/{NVIDIA}")
    until("it to be at work", lambda: node.api.exists(f"{CLASSES}/{NVIDIA}"))
    until("its complaint", lambda: "ReplicasNeedPostgreSQL" in node.cluster.kubectl("describe", "gpupolicy"))
    node.cluster.kubectl("scale", "--namespace=gpuyard", "deployment/gpuyard-controller", "--replicas=1")


@pytest.mark.usefixtures("installed")
class TestAgentConfinement(Scenario):
    """The chart's admission policy lets an agent write only for its own node."""

    def resource_slice(self, node_name="node-0", pool="node-0", driver=NVIDIA):
        spec = {"driver": driver, "nodeName": node_name, "pool": {"name": pool, "resourceSliceCount": 1}}
        return {"metadata": {"name": "trial"}, "spec": spec}

    def node_event(self, name):
        fields = dict.fromkeys(("action", "reason", "reportingComponent", "reportingInstance"), "trial")
        fields |= {"metadata": {"name": "trial"}, "eventTime": "2030-01-01T00:00:00.000000Z"}
        return fields | {"involvedObject": {"kind": "Node", "name": name}}

    def refusal(self, client, method, path, body=None):
        return client.send(method, path, body, {"dryRun": "All"}, allow=403).json().get("message", "")

    def test_an_agent_may_write_for_its_own_node(self, cluster, node):
        pod = wait_ready(node)
        bound_to = {"apiVersion": "v1", "kind": "Pod", "name": pod["name"], "uid": pod["uid"]}
        bindings = (bound_to, {"apiVersion": "v1", "kind": "Node", "name": node.name}, None)
        self.agent, on_host, self.unbound = (
            KubeApi(cluster.space, cluster.server, cluster.ca_file, cluster.token(bound_to=to))
            for to in bindings
        )

        assert (
            self.refusal(self.agent, "POST", SLICES, self.resource_slice())
            == self.refusal(self.agent, "POST", EVENTS, self.node_event(node.name))
            == ""
        )
        assert self.refusal(on_host, "POST", SLICES, self.resource_slice()) == ""

    def test_it_may_not_create_a_slice_for_another_node_pool_or_driver(self, node):
        for other in (
            self.resource_slice("other", "other"),
            self.resource_slice(pool="other"),
            self.resource_slice(driver="nic.example.com"),
        ):
            assert f"the agent on {node.name} may write only" in self.refusal(
                self.agent, "POST", SLICES, other
            )

    def test_it_may_not_change_another_nodes_slice(self, cluster):
        theirs = cluster.api.create(SLICES, self.resource_slice("other", "other"))
        assert "may write only" in self.refusal(self.agent, "PUT", f"{SLICES}/trial", theirs)
        assert "may write only" in self.refusal(self.agent, "DELETE", f"{SLICES}/trial")

    def test_it_may_not_create_an_event_about_another_node(self):
        assert "only Events about that node" in self.refusal(
            self.agent, "POST", EVENTS, self.node_event("other")
        )

    def test_a_token_that_is_bound_to_nothing_is_refused(self, cluster, node):
        assert "must be bound" in self.refusal(self.unbound, "POST", EVENTS, self.node_event(node.name))
        cluster.api.delete(f"{SLICES}/trial")

    def test_the_real_agents_events_are_admitted(self, node):
        node.host.fault(SLOTS[0], "lost")
        assert SLOTS[0] in node.wait_for_event("GPULost")
        node.host.fault(SLOTS[0], "clear")


@pytest.mark.usefixtures("installed")
class TestInventory(Scenario):
    def test_the_agent_records_a_pod_without_a_warning(self, cluster, node):
        wait_for_policy(node, "HistoryPersistent")
        agent = wait_ready(node)
        node.wait_for_devices(ALL_DEVICES)
        earlier = logged_problems(node, agent)
        node.run_pod("tenant")
        until(
            "its annotation",
            lambda: "dgxc.nvidia.com/devices" in node.pod("tenant")["metadata"].get("annotations", {}),
        )
        file = node.host.root / "var/lib/nvsentinel/gpu_metadata.json"
        assert until("the file", lambda: json.loads(file.read_text()))["nic_topology"]["mlx5_0"][0] == "PIX"
        assert logged_problems(node, agent) == earlier

    def test_the_history_is_read_through_a_port_forward(self, node):
        self.serial = node.host.machine.cards[0].nvml["serial"]
        until("the history", lambda: "default/tenant" in kubectl_gpu(node, "history", self.serial))

    def test_reading_the_history_needs_its_role(self, cluster, node):
        with pytest.raises(
            OSError, match="you may not read the history; ask for the Role gpuyard/gpuyard-history"
        ):
            kubectl_gpu(node, "find", self.serial, account="default")
        binding = ("on-call", "--role=gpuyard-history-reader", "--serviceaccount=gpuyard:default")
        cluster.kubectl("create", "rolebinding", "--namespace=gpuyard", *binding)
        assert SLOTS[0] in until(
            "the role", lambda: kubectl_gpu(node, "find", self.serial, account="default")
        )

    def test_a_tenants_pod_cannot_reach_the_history(self, node):
        # A replica that an earlier test has scaled away may still be terminating.
        controller, agent = (
            pod["status"]["podIP"]
            for name in ("controller", "agent")
            for pod in component_pods(node, name)
            if "deletionTimestamp" not in pod["metadata"]
        )
        bearer = '--header "Authorization: Bearer $(cat /run/secrets/kubernetes.io/serviceaccount/token)"'
        for url, answer in (
            (f"{controller}:8082/v1/find?gpu={self.serial}", "refused"),
            (f"{controller}:8081/v1/find?gpu={self.serial}", "404"),
            (f"{agent}:9400/journal", "401"),
        ):
            assert answer in node.shell("tenant", f"wget -qO- {bearer} 'http://{url}' 2>&1; true")


@pytest.mark.usefixtures("installed")
def test_an_otlp_secret_that_comes_late_reaches_the_running_agent_unseen(cluster, node):
    secrets = "/api/v1/namespaces/gpuyard/secrets"
    with cluster.space.network():
        gateway = OtlpGateway("grpc", host=CONTROL_PLANE_ADDRESS)
    header = {"name": "Authorization", "valueFrom": {"name": "otlp", "key": "token"}}
    node.api.patch(POLICY, {"spec": {"otlp": {"grpc": {"endpoint": gateway.url, "headers": [header]}}}})
    try:
        until("the complaint", lambda: "there is no Secret otlp" in str(node.api.get(POLICY)["status"]))
        agent = wait_ready(node)
        node.api.create(secrets, {"metadata": {"name": "otlp"}})
        for value in ("hunter-1", "hunter-2"):
            node.api.patch(f"{secrets}/otlp", {"stringData": {"token": value}})

            def arrived(value=value):
                # Unless the pod changes, the kubelet updates its volumes only once a minute.
                node.api.patch(
                    f"{pods('gpuyard')}/{agent['name']}",
                    {"metadata": {"annotations": {"at": str(time.time())}}},
                )
                return gateway.metrics and gateway.headers[-1]["authorization"] == value

            until(value, arrived, longest_pause=2)
        wait_for_policy(node, "OTLPConfigured")
        said = cluster.kubectl("get", "gpupolicy,events,configmaps,daemonsets,pods", "-A", "-ojson")
        for name in ("agent", "controller"):
            said += cluster.kubectl(
                "logs", "--namespace=gpuyard", component_pods(node, name)[0]["metadata"]["name"]
            )
        assert "hunter" not in said
        assert wait_ready(node)["name"] == agent["name"]
    finally:
        node.api.patch(POLICY, {"spec": {"otlp": None}})
        gateway.stop()


def exporter_pod(node, name, mode, besides=None):
    """Wait until the exporter has one running pod for that mode, and return its metadata."""

    def only_pod():
        found = [pod for pod in component_pods(node, name) if pod["metadata"]["name"] != besides]
        if len(found) != 1 or found[0]["status"]["phase"] != "Running":
            return None
        metadata = found[0]["metadata"]
        return metadata if metadata["labels"]["gpuyard.dev/mode"] == mode else None

    return until(f"{name} in {mode} mode", only_pod)


@pytest.mark.usefixtures("installed")
class TestVendorExporters(Scenario):
    def test_each_exporter_gets_its_vendors_gpus(self, node):
        write_metrics = """echo 'UTIL{gpu="0",pod="train"} 5' >/metrics"""
        script = f"{write_metrics}; httpd -p 8080; httpd -p 127.0.0.1:9401; {SLEEP_FOREVER}"
        node.sandbox.load_image(images.Image("monitor:1", entrypoint=["sh", "-c", script]))
        self.inside = NodeEnv(node.cluster, node.sandbox, "gpuyard")
        node.host.fault(SLOTS[3], "lost")
        node.wait_for_devices([*GPU[:3], FLEX[4]])
        daemons = {"xpu": {"image": "monitor:1"}, "dcgmExporter": {"image": "monitor:1"}}
        node.api.patch(POLICY, {"spec": {"resourceMonitoring": True, **daemons}})
        self.xpumd, self.dcgm = (
            exporter_pod(node, name, "dra")["name"] for name in ("xpu-manager", "dcgm-exporter")
        )
        assert self.inside.gpu_device_nodes(self.xpumd) == ["dri/card1"]
        assert len(self.inside.gpu_device_nodes(self.dcgm)) == 3
        assert (
            "intel_xpu"
            in json.loads(self.inside.shell(self.xpumd, "cat /etc/xpumd/config.yaml"))["receivers"]
        )
        until(
            "its note",
            lambda: (
                self.inside.pod(self.xpumd)["metadata"]
                .get("annotations", {})
                .get("gpu.intel.com/xpum-devices")
                == FLEX[4]
            ),
        )

    def test_only_the_metrics_reader_gets_the_names_of_pods(self, node):
        node.run_pod("tenant")
        wait_for_policy(node, "VendorDaemonsReady")
        exporter = until("its address", lambda: self.inside.pod(self.dcgm)["status"].get("podIP"))

        def scrape(port, token="$(cat /run/secrets/kubernetes.io/serviceaccount/token)"):
            bearer = f'--header "Authorization: Bearer {token}"'
            return node.shell("tenant", f"wget -qO- {bearer} http://{exporter}:{port}/metrics 2>&1; true")

        reader = node.cluster.token("gpuyard-metrics-reader")
        until("the pod's name, for the reader", lambda: 'pod="train"' in scrape(9400, reader))
        assert scrape(9400).splitlines()[0] == 'UTIL{gpu="0"} 5'
        assert "refused" in scrape(9401)
        node.delete_pod("tenant")

    def test_only_that_vendors_exporter_restarts_for_a_gpu_that_returns(self, node):
        node.host.fault(SLOTS[3], "clear")
        assert (
            len(self.inside.gpu_device_nodes(exporter_pod(node, "dcgm-exporter", "dra", self.dcgm)["name"]))
            == 4
        )
        assert exporter_pod(node, "xpu-manager", "dra")["name"] == self.xpumd

    def test_the_exporters_get_every_gpu_in_dp_mode(self, node):
        node.set_mode("dp")
        in_dp = [exporter_pod(node, name, "dp")["name"] for name in ("xpu-manager", "dcgm-exporter")]
        assert [len(self.inside.gpu_device_nodes(name)) for name in in_dp] == [1, 4]
        node.set_mode(None)
        for name in ("xpu-manager", "dcgm-exporter"):  # The uninstall test has to remove these.
            exporter_pod(node, name, "dra")


@pytest.mark.usefixtures("installed")
def test_a_rendering_that_is_applied_over_the_release_removes_nothing(cluster, node):
    jobs = "/apis/batch/v1/namespaces/gpuyard/jobs"
    agent = wait_ready(node)
    values = (host_root_flag(node), *WITH_INVENTORY)
    cluster.kubectl("apply", "--validate=false", "--filename=-", input=chart.render(*values))
    assert node.api.get(jobs)["items"] == []

    # A rendering that has asked the cluster includes the hooks. They stay, for the real uninstall to replace.
    asked = cluster.helm("template", "gpuyard", chart.CHART, *values, "--dry-run=server")
    teardown = [item for item in asked.split("\n---\n") if "gpuyard-teardown" in item]
    cluster.kubectl("apply", "--server-side", "--filename=-", input="\n---\n".join(teardown))
    until("the Job to end", lambda: node.api.get(f"{jobs}/gpuyard-teardown")["status"].get("conditions"))
    said = cluster.kubectl("logs", "--namespace=gpuyard", "job/gpuyard-teardown")
    assert "Nothing was removed: the Job gpuyard/gpuyard-teardown was applied by kubectl," in said
    assert "deletionTimestamp" not in node.api.get(POLICY)["metadata"]
    assert wait_ready(node)["uid"] == agent["uid"]


@pytest.mark.usefixtures("installed")
class TestUninstall(Scenario):
    def test_it_is_refused_while_a_pod_has_a_claim(self, cluster, node):
        node.wait_for_devices(ALL_DEVICES)
        node.run_pod("training")
        until("it to be on record", lambda: kubectl_gpu(node, "history", "--pod=training"))
        before = [name for name in leftovers(node) if "teardown" not in name]
        with pytest.raises(GpuyardError, match="could not end without the agent: default/training"):
            cluster.helm("uninstall", "gpuyard")
        assert [name for name in leftovers(node) if "teardown" not in name] == before
        assert "deletionTimestamp" not in node.api.get(f"{POLICIES}/default")["metadata"]

    def test_it_leaves_nothing_behind(self, cluster, node):
        node.delete_pod("training")
        cluster.helm("uninstall", "gpuyard", "--wait")
        assert leftovers(node) == []
        assert node.api.get(claims("gpuyard"))["items"] == []
        assert node.api.get("/api/v1/namespaces/gpuyard")["metadata"]["labels"].keys() <= {
            "kubernetes.io/metadata.name",
            "name",
        }

    def test_a_reinstall_runs_pods(self, cluster, node):
        (node.state_dir / "journal.db").unlink()
        cluster.install_chart(host_root_flag(node), *WITH_INVENTORY, "--wait")
        node.run_pod("later")
        assert node.host.machine.cards[0].nvml["uuid"] in node.shell("later", "nvidia-smi -L")

    def test_the_history_has_survived(self, node):
        assert "default/training" in until("history", lambda: kubectl_gpu(node, "history", "--pod=training"))

    def test_it_leaves_nothing_behind_in_dp_mode(self, cluster, node):
        node.delete_pod("later")
        node.set_mode("dp")
        until("the device plugin", node.allocatable)
        cluster.helm("uninstall", "gpuyard", "--wait")
        node.set_mode(None)
        assert leftovers(node) == []
