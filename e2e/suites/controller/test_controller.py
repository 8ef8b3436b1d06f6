"""The controller as a process with the chart's account, on a cluster that has no kubelet."""

import pytest

from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.kubeapi import AGENTS, CLASSES, GPU_CLASSES, POLICIES, SLICES, claims
from e2e.sandbox.manifests import policy
from e2e.sandbox.names import INTEL, NEUTRAL, NVIDIA
from e2e.sandbox.peer_crds import NFD_CRDS, PROMETHEUS_CRDS
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario
from gpuyard.api.errors import GpuyardError
from gpuyard.domain.agent_config import AgentConfig
from tests.support.policies import INTEL_POLICY_SPEC, node_affinity

NAMESPACE = "/api/v1/namespaces/gpuyard"
SERVICE = f"{NAMESPACE}/services/gpuyard-agent"
MONITOR = "/apis/monitoring.coreos.com/v1/namespaces/gpuyard/servicemonitors/gpuyard-agent"
RULE = "/apis/nfd.k8s-sigs.io/v1alpha1/nodefeaturerules/gpuyard"
CRD = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/clusterpolicies.gpuyard.dev"
LINUX = {"kubernetes.io/os": "linux"}
FOUND = {"gpuyard.feature.node.kubernetes.io/gpu-pci": "true"}
POD_SECURITY = "pod-security.kubernetes.io/enforce"


class TestIntelsPolicy(Scenario):
    def test_it_deploys_the_agent(self, env):
        env.controller.start(
            "--agent-image=mine:1", "--kubelet-root=/var/lib/k0s/kubelet", "--pull-secrets=ours"
        )
        self.status = env.controller.create_policy(**INTEL_POLICY_SPEC)
        pod = env.controller.agent_pod_spec()
        (self.container,) = pod["containers"]
        assert self.container["image"] == "mine:1"
        assert pod["imagePullSecrets"] == [{"name": "ours"}, {"name": "mine"}]
        assert "/var/lib/k0s/kubelet" in [mount["mountPath"] for mount in self.container["volumeMounts"]]
        assert "livenessProbe" not in self.container
        assert pod["nodeSelector"] == LINUX | {"pool": "gpu"}
        assert pod["tolerations"] == [
            {"operator": "Exists", "effect": "NoExecute"},
            *INTEL_POLICY_SPEC["tolerations"],
            {"key": "gpuyard.dev/migrating", "operator": "Exists"},
        ]

    def test_its_settings_reach_the_agent(self):
        flags = dict(argument.partition("=")[::2] for argument in self.container["args"])
        assert flags["--log-level"] == "debug"
        config = AgentConfig.from_json(flags["--policy-config"])
        assert config.deny_ids == {"intel": ("0x4626",)}
        assert config.by_path == {"intel": "all"}
        assert config.core_temperature_threshold == 88

    def test_it_deploys_xpu_manager(self, env):
        assert env.names(AGENTS.rpartition("/")[0]) == ["gpuyard-agent", "gpuyard-xpu-manager-dra"]

    def test_it_creates_the_device_classes(self, env):
        assert env.names(CLASSES) == [
            "gpu-vfio.intel.com",
            NEUTRAL,
            INTEL,
            NVIDIA,
            "mig.nvidia.com",
            "vfio.gpu.nvidia.com",
        ]

    def test_every_field_with_no_effect_is_named(self, env):
        named = {entry["field"].removeprefix("spec.") for entry in self.status["ignoredFields"]}
        assert {"dp.plugin", "dra.image", "xpu.monitoringResource"} < named
        assert {name.partition(".")[0] for name in named} == {
            "dp",
            "dra",
            "xpu",
            "kueue",
        }
        assert "spec.dra.image" in env.controller.wait_for_event("FieldsIgnored")["message"]

    def test_it_becomes_ready(self, env):
        env.cluster.kubectl("wait", "--for=condition=Ready", "gpupolicy/default", "--timeout=180s")
        assert env.cluster.kubectl("get", "gpupolicy").split()[8:15] == [
            "default",
            "dra",
            "True",
            "Ready",
            "0/0",
            "N/A",
            "0",
        ]
        assert {c["observedGeneration"] for c in env.controller.conditions().values()} == {1}
        assert "DRAExtendedResource is off" in env.controller.conditions()["DeviceClassesReady"]["message"]


class TestDrift(Scenario):
    def test_our_fields_are_repaired(self, env):
        env.controller.start()
        env.controller.create_policy(resourceMonitoring=True, prometheusIntegration=True)
        pod = env.controller.agent_pod_spec()
        selectors = env.api.get(f"{CLASSES}/{INTEL}")["spec"]

        env.api.patch(AGENTS, {"spec": {"template": {"spec": {"nodeSelector": {"added": "x"}}}}})
        env.api.patch(f"{CLASSES}/{INTEL}", {"metadata": {"labels": None}, "spec": {"selectors": []}})
        env.api.patch(SERVICE, {"metadata": {"labels": {"theirs": "x"}}, "spec": {"selector": {"a": "b"}}})
        env.api.delete(f"{CLASSES}/{NVIDIA}")
        until("the pod", lambda: env.controller.agent_pod_spec() == pod)
        until("the classes", lambda: env.api.get(f"{CLASSES}/{INTEL}")["spec"] == selectors)
        until("the deleted class", lambda: env.api.exists(f"{CLASSES}/{NVIDIA}"))
        until("the Service", lambda: "a" not in env.api.get(SERVICE)["spec"]["selector"])

    def test_what_others_add_stays(self, env):
        assert env.api.get(SERVICE)["metadata"]["labels"]["theirs"] == "x"

    def test_a_rollout_restart_is_not_undone(self, env):
        env.cluster.kubectl("rollout", "restart", "--namespace=gpuyard", "daemonset/gpuyard-agent")
        restarted = env.api.get(AGENTS)["spec"]["template"]["metadata"]
        env.controller.change_policy(logLevel=4)
        assert env.api.get(AGENTS)["spec"]["template"]["metadata"] == restarted


class TestObjectsOfOtherOwners(Scenario):
    def test_another_owners_class_is_reported(self, env):
        env.controller.start()
        env.add_object(CLASSES, NVIDIA, {"app.kubernetes.io/managed-by": "Helm"}, spec={})
        self.theirs = env.api.get(f"{CLASSES}/{NVIDIA}")
        env.controller.create_policy(resourceMonitoring=True, prometheusIntegration=True)
        env.controller.wait_for_condition(
            "DeviceClassesReady", "Applied", f"did not make it: DeviceClass {NVIDIA}"
        )

    def test_only_our_objects_go_when_they_are_switched_off(self, env):
        ours = env.api.get(f"{CLASSES}/{INTEL}")
        copied = {key: ours["metadata"][key] for key in ("labels", "annotations")} | {"name": "copy"}
        env.api.create(CLASSES, ours | {"metadata": copied})
        env.callback(env.api.delete, f"{CLASSES}/copy")

        status = env.controller.change_policy(
            resourceRegistration="dp", prometheusIntegration=False, prometheus={"interval": "1m"}
        )
        assert env.names(CLASSES) == ["copy", NVIDIA]
        assert env.api.get(f"{CLASSES}/{NVIDIA}") == self.theirs
        assert not env.api.exists(SERVICE)
        assert [entry["field"] for entry in status["ignoredFields"]] == ["spec.prometheus.interval"]
        assert (
            env.controller.conditions()
            .keys()
            .isdisjoint({"DeviceClassesReady", "MonitoringReady", "ExportReady"})
        )

    def test_one_node_in_dra_mode_brings_the_classes_back(self, env):
        env.controller.change_policy(vendors=["nvidia"])
        env.api.delete(f"{CLASSES}/{NVIDIA}")
        env.add_node_object("moved", {"gpuyard.dev/mode": "dra"})
        wanted = ["copy", NEUTRAL, NVIDIA, "mig.nvidia.com", f"vfio.{NVIDIA}"]
        until("a node's label to bring the classes", lambda: env.names(CLASSES) == wanted)


class TestPeerLifecycle(Scenario):
    def test_their_absence_is_reported(self, env):
        env.controller.start()
        env.add_node_object("working", LINUX)
        env.add_slice("working", 1)
        switches = dict.fromkeys(("useNFDLabeling", "resourceMonitoring", "prometheusIntegration"), True)
        by_driver = {"intel.feature.node.kubernetes.io/gpu": "true"}
        status = env.controller.create_policy(
            **switches, nodeSelector=by_driver, prometheus={"labels": {"release": "prom"}}
        )
        assert len(status["errors"]) == 2
        assert env.controller.agent_pod_spec()["nodeSelector"] == LINUX
        assert "depends on a loaded driver" in status["ignoredFields"][0]["reason"]

    def test_their_objects_are_created_once_their_crds_exist(self, env):
        self.files = env.install_peer_crds(*NFD_CRDS) + env.install_peer_crds(*PROMETHEUS_CRDS)
        for condition in ("NodeFeatureRuleReady", "MonitoringReady"):
            env.controller.wait_for_condition(condition, "Applied")
        alerts = "/apis/monitoring.coreos.com/v1/namespaces/gpuyard/prometheusrules/gpuyard"
        assert until("the alerts", lambda: env.api.get(alerts))["metadata"]["labels"]["release"] == "prom"
        for path in (RULE, MONITOR, alerts):  # The server would have dropped a misspelt field.
            assert env.api.get(path)["metadata"]["generation"] == 1
        rules = {rule["name"]: rule for rule in env.api.get(RULE)["spec"]["rules"]}
        vendors = [way["matchFeatures"] for way in rules["gpuyard.pci"]["matchAny"]]
        assert {(m["feature"], *m["matchExpressions"]["vendor"]["value"]) for (m,) in vendors} == {
            ("pci.device", "10de"),
            ("pci.device", "8086"),
        }
        assert rules["intel.Arc_Pro_B60"]["labels"]["gpu.intel.com/architecture"] == "Xe2"
        selected = env.api.get(MONITOR)["spec"]["selector"]["matchLabels"]
        assert (selected | {"release": "prom"}).items() < env.api.get(SERVICE)["metadata"]["labels"].items()

    def test_the_agent_follows_nfds_label_once_its_nodes_have_it(self, env):
        assert env.controller.agent_pod_spec()["nodeSelector"] == LINUX
        env.api.patch("/api/v1/nodes/working", {"metadata": {"labels": FOUND}})
        until(
            "the agent to follow NFD",
            lambda: env.controller.agent_pod_spec()["nodeSelector"] == LINUX | FOUND,
        )

    def test_the_service_monitor_is_kept_up_to_date(self, env):
        env.controller.change_policy(prometheus={"labels": {"release": None, "team": "gpu"}})
        assert {"release", "team"} & env.api.get(MONITOR)["metadata"]["labels"].keys() == {"team"}
        env.api.delete(MONITOR)
        until("the monitor to be back", lambda: env.api.exists(MONITOR))

    def test_the_removal_of_their_crds_is_noticed(self, env):
        env.cluster.kubectl("delete", *self.files)
        env.controller.wait_for_condition("NodeFeatureRuleReady", "NotInstalled")
        assert env.controller.agent_pod_spec()["nodeSelector"] == LINUX
        env.controller.daemon.wait_ready()


class TestSecondPolicy(Scenario):
    def test_it_is_told_that_it_is_ignored(self, env):
        env.controller.start()
        env.controller.create_policy("first")
        self.uid = env.api.get(AGENTS)["metadata"]["uid"]
        env.add_reserved_claim("training", "node")
        env.controller.create_policy("another", logLevel=4)
        env.controller.wait_for_condition("Ready", "Ignored", "first is in force", name="another")
        assert env.controller.wait_for_event("Ignored")["involvedObject"]["name"] == "another"
        assert "--log-level=info" in env.controller.agent_pod_spec()["containers"][0]["args"]

    def test_it_takes_over_with_no_teardown(self, env):
        env.api.delete(f"{POLICIES}/first")
        env.controller.wait_for_condition("Ready", "Ready", name="another")
        assert "--log-level=debug" in env.controller.agent_pod_spec()["containers"][0]["args"]
        assert env.names(POLICIES) == ["another"]
        assert env.api.get(AGENTS)["metadata"]["uid"] == self.uid


class TestPolicyDeletion(Scenario):
    def test_teardown_is_refused_under_a_claim(self, env):
        env.add_slice("no-gpus", 0, ours=False)
        env.api.patch(NAMESPACE, {"metadata": {"labels": {"theirs": "kept"}}})
        self.before = env.api.get(NAMESPACE)["metadata"]
        env.controller.start(f"--namespace-labels={POD_SECURITY}=privileged,theirs=changed")
        env.controller.create_policy(resourceMonitoring=True, prometheusIntegration=True)
        assert env.api.get(NAMESPACE)["metadata"]["labels"] == self.before["labels"] | {
            POD_SECURITY: "privileged"
        }
        for node, ours in (("ours", True), ("vendors", False)):
            env.add_node_object(node)
            env.add_slice(node, 1, ours=ours)
            env.add_reserved_claim(f"on-{node}", node)

        with pytest.raises(GpuyardError, match=r"without the agent: default/on-ours\. Nothing was removed"):
            env.cluster.space.run(GPUYARD, "teardown", f"--kubeconfig={env.cluster.kubeconfig}")
        assert "deletionTimestamp" not in env.api.get(f"{POLICIES}/default")["metadata"]

    def test_the_deletion_waits_for_our_claims(self, env):
        env.api.delete(f"{POLICIES}/default", propagationPolicy="Foreground")
        assert env.controller.wait_for_condition("Ready", "ClaimsInUse")["message"].endswith(
            "claims: default/on-ours"
        )
        assert env.api.exists(AGENTS)
        assert len(env.names(CLASSES)) == 6

    def test_a_gpu_class_gets_its_device_class_while_the_deletion_waits(self, env):
        env.add_object(GPU_CLASSES, "gold", apiVersion="gpuyard.dev/v1alpha1", kind="GPUClass")
        env.controller.wait_for_condition("GPUClassesReady", "Applied")
        assert "gold.class.gpuyard.dev" in env.names(CLASSES)

    def test_the_deletion_then_leaves_nothing(self, env):
        env.api.delete(f"{claims('default')}/on-ours")
        until("the policy to go", lambda: not env.names(POLICIES))
        assert env.names(CLASSES) == []
        assert env.names(SLICES) == [f"no-gpus-{NVIDIA}", f"vendors-{NVIDIA}"]
        assert not env.api.exists(AGENTS)
        assert not env.api.exists(SERVICE)
        after = env.api.get(NAMESPACE)["metadata"]
        assert after["labels"] == self.before["labels"]
        assert after.get("annotations") == self.before.get("annotations")

    def test_the_gpu_class_then_says_that_it_needs_a_policy(self, env):
        def ready():
            return env.api.get(f"{GPU_CLASSES}/gold")["status"]["conditions"][0]

        until("the GPUClass to fail", lambda: ready()["reason"] == "Failed")
        assert "ClusterPolicy" in ready()["message"]
        assert env.names(CLASSES) == []


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("nodeSelector", {"nodeSelector": {"pool": "new"}}),
        ("tolerations", {"tolerations": [{"key": "other", "operator": "Exists"}]}),
        ("affinity", {"dra": {"affinity": node_affinity({"key": "pool", "operator": "Exists"})}}),
    ],
    ids=["selector", "tolerations", "affinity"],
)
def test_a_narrower_choice_of_nodes_waits_for_the_pods_that_it_would_strand(env, field, change):
    env.controller.start()
    env.controller.create_policy()
    before = env.controller.agent_pod_spec()[field]
    env.add_node_object("busy", LINUX)
    env.api.patch("/api/v1/nodes/busy", {"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}})
    env.add_slice("busy", 1)
    env.controller.wait_for_condition("Ready", "RollingOut", "0 of 1")
    env.add_reserved_claim("training", "busy")
    env.controller.change_policy(**change, logLevel=4)
    env.controller.wait_for_condition("Ready", "ClaimsInUse", "default/training")
    pod = env.controller.agent_pod_spec()
    assert pod[field] == before
    assert "--log-level=debug" in pod["containers"][0]["args"]
    env.api.delete(claims("default"))
    until("the change", lambda: env.controller.agent_pod_spec()[field] != before)


def test_a_refusal_by_the_server_or_by_pod_security_is_a_condition(env):
    env.callback(env.api.patch, NAMESPACE, {"metadata": {"labels": {POD_SECURITY: None}}})
    env.api.patch(NAMESPACE, {"metadata": {"labels": {POD_SECURITY: "baseline"}}})
    env.add_node_object("node", LINUX)
    env.controller.start(f"--namespace-labels={POD_SECURITY}=privileged")
    env.controller.create_policy()
    env.controller.wait_for_condition("Ready", "PodSecurity", f"has {POD_SECURITY}=baseline")
    term = {"labelSelector": {}, "topologyKey": ""}
    env.controller.change_policy(
        dra={"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    )
    env.controller.wait_for_condition("Ready", "ApplyFailed", "topologyKey")


class TestOlderCrd(Scenario):
    def test_it_is_one_condition(self, env):
        self.apply = (GPUYARD, "crds", "--apply", f"--kubeconfig={env.cluster.kubeconfig}")
        env.callback(env.cluster.space.run, *self.apply)
        older = env.api.get(CRD)
        parts = older["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
        del parts["spec"]["properties"]["nvidia"], parts["status"]["properties"]["gpus"]
        del parts["spec"]["properties"]["logLevel"]["maximum"]
        env.api.send("PUT", CRD, older)
        env.controller.start()
        env.controller.create_policy()
        env.controller.wait_for_condition("Ready", "Ready")
        failing = {name for name, c in env.controller.conditions().items() if c["status"] != "True"}
        assert failing == {"CRDCurrent", "HistoryPersistent"}
        env.controller.wait_for_condition("CRDCurrent", "CRDOutdated", "lacks spec.nvidia; run `gpuyard crds")

    def test_a_value_that_it_lets_through_is_reported(self, env):
        env.controller.change_policy(logLevel=9)
        env.controller.wait_for_condition("Ready", "Invalid", "spec.logLevel")
        assert env.api.exists(AGENTS)

    def test_applying_ours_cures_it(self, env):
        env.controller.change_policy(logLevel=1)
        env.cluster.space.run(*self.apply)
        env.controller.wait_for_condition("CRDCurrent", "Current")
        body = policy("trial", nvidia={"denyIDs": ["0x27b8"]})
        until("the new field", lambda: "nvidia" in env.api.create(POLICIES, body, dryRun="All")["spec"])


def test_a_controller_that_starts_before_its_crd_waits_for_it(env):
    env.cluster.kubectl("delete", "crd", "clusterpolicies.gpuyard.dev")
    try:
        controller = env.controller.launch()
        until("it to say so", lambda: "is not installed; run `gpuyard crds" in controller.get("/readyz").text)
    finally:
        env.cluster.space.run(GPUYARD, "crds", "--apply", f"--kubeconfig={env.cluster.kubeconfig}")
        until("the CRD", lambda: env.api.exists(POLICIES))
    controller.wait_ready()
    env.controller.create_policy()
    env.controller.wait_for_condition("Ready", "Ready")


def test_only_an_observing_agent_gets_the_driver_through_a_claim(env):
    labels = "--namespace-labels=resource.kubernetes.io/admin-access=true"
    env.controller.start(labels, '--driver-access={"gpuDraEnabled": true, "runtimeClassName": "nvidia"}')
    templates = "/apis/resource.k8s.io/v1/namespaces/gpuyard/resourceclaimtemplates"
    env.controller.create_policy(resourceRegistration="none")
    pod = env.controller.agent_pod_spec()
    (template,) = env.api.get(templates)["items"]
    assert template["spec"]["spec"]["devices"]["requests"] == [
        {"name": "gpus", "exactly": {"deviceClassName": NVIDIA, "allocationMode": "All", "adminAccess": True}}
    ]
    assert pod["resourceClaims"][0]["resourceClaimTemplateName"] == "gpuyard-admin-gpus"
    assert pod.get("runtimeClassName") is None
    assert pod["containers"][0]["resources"]["claims"] == [{"name": pod["resourceClaims"][0]["name"]}]
    env.controller.change_policy(resourceRegistration="dra")
    assert "resourceClaims" not in env.controller.agent_pod_spec()
    assert env.names(templates) == []
