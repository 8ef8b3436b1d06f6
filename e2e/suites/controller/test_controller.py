"""The controller as a process with the chart's account, on a cluster that has no kubelet."""

import pytest

from e2e.sandbox.controller_env import policy
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.kubeapi import AGENTS, CLASSES, POLICIES, SLICES, claims
from e2e.sandbox.names import INTEL, NEUTRAL, NVIDIA
from e2e.sandbox.waiting import until
from gpuyard.api.errors import GpuyardError
from tests.support.policies import INTEL_POLICY_SPEC, node_affinity

NAMESPACE = "/api/v1/namespaces/gpuyard"
SERVICE = f"{NAMESPACE}/services/gpuyard-agent"
MONITOR = "/apis/monitoring.coreos.com/v1/namespaces/gpuyard/servicemonitors/gpuyard-agent"
RULE = "/apis/nfd.k8s-sigs.io/v1alpha1/nodefeaturerules/gpuyard"
CRD = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/clusterpolicies.gpuyard.dev"
LINUX, FOUND = {"kubernetes.io/os": "linux"}, {"gpuyard.feature.node.kubernetes.io/gpu-pci": "true"}
POD_SECURITY = "pod-security.kubernetes.io/enforce"


def test_intels_policy_deploys_the_agent_and_every_field_with_no_effect_is_named(fleet):
    fleet.start("--agent-image=mine:1", "--kubelet-root=/var/lib/k0s/kubelet", "--pull-secrets=ours")
    status = fleet.create(**INTEL_POLICY_SPEC)
    pod = fleet.agent_pod()
    (container,) = pod["containers"]
    assert (container["image"], pod["imagePullSecrets"]) == ("mine:1", [{"name": "ours"}, {"name": "mine"}])
    assert {"--deny-ids=intel:0x4626", "--by-path=intel:all", "--log-level=debug"} < set(container["args"])
    assert "/var/lib/k0s/kubelet" in [mount["mountPath"] for mount in container["volumeMounts"]]
    assert ("livenessProbe" in container, pod["nodeSelector"]) == (False, LINUX | {"pool": "gpu"})
    assert pod["tolerations"] == [
        {"operator": "Exists", "effect": "NoExecute"},
        *INTEL_POLICY_SPEC["tolerations"],
    ]
    assert fleet.names(CLASSES) == [
        "gpu-vfio.intel.com",
        NEUTRAL,
        INTEL,
        NVIDIA,
        "mig.nvidia.com",
        "vfio.gpu.nvidia.com",
    ]

    named = {entry["field"].removeprefix("spec.") for entry in status["ignoredFields"]}
    assert {"dp.plugin", "dra.image", "xpu.monitoringResource"} < named
    assert "--core-temperature-threshold=88" in container["args"]
    assert fleet.names(AGENTS.rpartition("/")[0]) == ["gpuyard-agent", "gpuyard-xpu-manager-dra"]
    assert {name.partition(".")[0] for name in named} == {
        "dp",
        "dra",
        "xpu",
        "kueue",
    }
    assert "spec.dra.image" in fleet.wait_for_event("FieldsIgnored")["message"]
    fleet.cluster.kubectl("wait", "--for=condition=Ready", "gpupolicy/default", "--timeout=180s")
    assert fleet.cluster.kubectl("get", "gpupolicy").split()[8:15] == [
        "default",
        "dra",
        "True",
        "Ready",
        "0/0",
        "N/A",
        "0",
    ]
    assert {c["observedGeneration"] for c in fleet.conditions().values()} == {1}
    assert "DRAExtendedResource is off" in fleet.conditions()["DeviceClassesReady"]["message"]


def test_drift_is_repaired_and_what_others_add_beside_ours_stays(fleet):
    fleet.start()
    fleet.create(resourceMonitoring=True, prometheusIntegration=True)
    pod, selectors = fleet.agent_pod(), fleet.api.get(f"{CLASSES}/{INTEL}")["spec"]

    fleet.api.patch(AGENTS, {"spec": {"template": {"spec": {"nodeSelector": {"added": "x"}}}}})
    fleet.api.patch(f"{CLASSES}/{INTEL}", {"metadata": {"labels": None}, "spec": {"selectors": []}})
    fleet.api.patch(SERVICE, {"metadata": {"labels": {"theirs": "x"}}, "spec": {"selector": {"a": "b"}}})
    fleet.api.delete(f"{CLASSES}/{NVIDIA}")
    until("the pod", lambda: fleet.agent_pod() == pod)
    until("the classes", lambda: fleet.api.get(f"{CLASSES}/{INTEL}")["spec"] == selectors)
    until("the deleted class", lambda: fleet.api.exists(f"{CLASSES}/{NVIDIA}"))
    until("the Service", lambda: "a" not in fleet.api.get(SERVICE)["spec"]["selector"])
    assert fleet.api.get(SERVICE)["metadata"]["labels"]["theirs"] == "x"

    fleet.cluster.kubectl("rollout", "restart", "--namespace=gpuyard", "daemonset/gpuyard-agent")
    restarted = fleet.api.get(AGENTS)["spec"]["template"]["metadata"]
    fleet.change(logLevel=4)
    assert fleet.api.get(AGENTS)["spec"]["template"]["metadata"] == restarted


def test_what_is_switched_off_goes_and_another_owners_class_is_never_touched(fleet):
    fleet.start()
    fleet.add(CLASSES, NVIDIA, {"app.kubernetes.io/managed-by": "Helm"}, spec={})
    theirs = fleet.api.get(f"{CLASSES}/{NVIDIA}")
    fleet.create(resourceMonitoring=True, prometheusIntegration=True)
    fleet.wait_for("DeviceClassesReady", "Applied", f"did not make it: DeviceClass {NVIDIA}")
    ours = fleet.api.get(f"{CLASSES}/{INTEL}")
    copied = {key: ours["metadata"][key] for key in ("labels", "annotations")} | {"name": "copy"}
    fleet.api.create(CLASSES, ours | {"metadata": copied})
    fleet.callback(fleet.api.delete, f"{CLASSES}/copy")

    status = fleet.change(resourceRegistration="dp", resourceMonitoring=False)
    assert (fleet.names(CLASSES), fleet.api.get(f"{CLASSES}/{NVIDIA}")) == (["copy", NVIDIA], theirs)
    assert not fleet.api.exists(SERVICE)
    assert [entry["field"] for entry in status["ignoredFields"]] == ["spec.prometheusIntegration"]
    assert fleet.conditions().keys().isdisjoint({"DeviceClassesReady", "MonitoringReady", "ExportReady"})

    fleet.change(vendors=["nvidia"])
    fleet.api.delete(f"{CLASSES}/{NVIDIA}")
    fleet.add_node("moved", {"gpuyard.dev/mode": "dra"})
    wanted = ["copy", NEUTRAL, NVIDIA, "mig.nvidia.com", f"vfio.{NVIDIA}"]
    until("a node's label to bring the classes", lambda: fleet.names(CLASSES) == wanted)


def test_nfd_and_prometheus_are_noticed_when_they_come_and_go(fleet):
    fleet.start()
    fleet.add_node("working", LINUX)
    fleet.add_slice("working", 1)
    switches = dict.fromkeys(("useNFDLabeling", "resourceMonitoring", "prometheusIntegration"), True)
    by_driver = {"intel.feature.node.kubernetes.io/gpu": "true"}
    status = fleet.create(**switches, nodeSelector=by_driver, prometheus={"labels": {"release": "prom"}})
    assert (len(status["errors"]), fleet.agent_pod()["nodeSelector"]) == (2, LINUX)
    assert "depends on a loaded driver" in status["ignoredFields"][0]["reason"]

    files = fleet.install_crds("nfd*") + fleet.install_crds("monitoring*")
    for condition in ("NodeFeatureRuleReady", "MonitoringReady"):
        fleet.wait_for(condition, "Applied")
    alerts = "/apis/monitoring.coreos.com/v1/namespaces/gpuyard/prometheusrules/gpuyard"
    assert until("the alerts", lambda: fleet.api.get(alerts))["metadata"]["labels"]["release"] == "prom"
    for path in (RULE, MONITOR, alerts):  # The server would have dropped a misspelt field.
        assert fleet.api.get(path)["metadata"]["generation"] == 1
    rules = {rule["name"]: rule for rule in fleet.api.get(RULE)["spec"]["rules"]}
    vendors = [way["matchFeatures"] for way in rules["gpuyard.pci"]["matchAny"]]
    assert {(m["feature"], *m["matchExpressions"]["vendor"]["value"]) for (m,) in vendors} == {
        ("pci.device", "10de"),
        ("pci.device", "8086"),
    }
    assert rules["intel.Arc_Pro_B60"]["labels"]["gpu.intel.com/architecture"] == "Xe2"
    selected = fleet.api.get(MONITOR)["spec"]["selector"]["matchLabels"]
    assert (selected | {"release": "prom"}).items() < fleet.api.get(SERVICE)["metadata"]["labels"].items()

    assert fleet.agent_pod()["nodeSelector"] == LINUX
    fleet.api.patch("/api/v1/nodes/working", {"metadata": {"labels": FOUND}})
    until("the agent to follow NFD", lambda: fleet.agent_pod()["nodeSelector"] == LINUX | FOUND)
    fleet.change(prometheus={"labels": {"release": None, "team": "gpu"}})
    assert {"release", "team"} & fleet.api.get(MONITOR)["metadata"]["labels"].keys() == {"team"}
    fleet.api.delete(MONITOR)
    until("the monitor to be back", lambda: fleet.api.exists(MONITOR))

    fleet.cluster.kubectl("delete", *files)
    fleet.wait_for("NodeFeatureRuleReady", "NotInstalled")
    assert fleet.agent_pod()["nodeSelector"] == LINUX
    fleet.controller.wait_ready()


def test_a_second_policy_is_told_that_it_is_ignored_and_takes_over_with_no_teardown(fleet):
    fleet.start()
    fleet.create("first")
    uid = fleet.api.get(AGENTS)["metadata"]["uid"]
    fleet.reserve("training", "node")
    fleet.create("another", logLevel=4)
    fleet.wait_for("Ready", "Ignored", "first is in force", name="another")
    assert fleet.wait_for_event("Ignored")["involvedObject"]["name"] == "another"
    assert "--log-level=info" in fleet.agent_pod()["containers"][0]["args"]

    fleet.api.delete(f"{POLICIES}/first")
    fleet.wait_for("Ready", "Ready", name="another")
    assert "--log-level=debug" in fleet.agent_pod()["containers"][0]["args"]
    assert (fleet.names(POLICIES), fleet.api.get(AGENTS)["metadata"]["uid"]) == (["another"], uid)


def test_deleting_the_policy_waits_for_claims_and_then_leaves_nothing(fleet):
    fleet.add_slice("no-gpus", 0, ours=False)
    fleet.api.patch(NAMESPACE, {"metadata": {"labels": {"theirs": "kept"}}})
    before = fleet.api.get(NAMESPACE)["metadata"]
    fleet.start(f"--namespace-labels={POD_SECURITY}=privileged,theirs=changed")
    fleet.create(resourceMonitoring=True, prometheusIntegration=True)
    assert fleet.api.get(NAMESPACE)["metadata"]["labels"] == before["labels"] | {POD_SECURITY: "privileged"}
    for node, ours in (("ours", True), ("vendors", False)):
        fleet.add_node(node)
        fleet.add_slice(node, 1, ours=ours)
        fleet.reserve(f"on-{node}", node)

    with pytest.raises(GpuyardError, match=r"without the agent: default/on-ours\. Nothing was removed"):
        fleet.cluster.space.run(GPUYARD, "teardown", f"--kubeconfig={fleet.cluster.kubeconfig}")
    assert "deletionTimestamp" not in fleet.api.get(f"{POLICIES}/default")["metadata"]
    fleet.api.delete(f"{POLICIES}/default", propagationPolicy="Foreground")
    assert fleet.wait_for("Ready", "ClaimsInUse")["message"].endswith("claims: default/on-ours")
    assert (fleet.api.exists(AGENTS), len(fleet.names(CLASSES))) == (True, 6)

    fleet.api.delete(f"{claims('default')}/on-ours")
    until("the policy to go", lambda: not fleet.names(POLICIES))
    assert (fleet.names(CLASSES), fleet.names(SLICES)) == ([], [f"no-gpus-{NVIDIA}", f"vendors-{NVIDIA}"])
    assert (fleet.api.exists(AGENTS), fleet.api.exists(SERVICE)) == (False, False)
    after = fleet.api.get(NAMESPACE)["metadata"]
    assert (after["labels"], after.get("annotations")) == (before["labels"], before.get("annotations"))


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("nodeSelector", {"nodeSelector": {"pool": "new"}}),
        ("tolerations", {"tolerations": [{"key": "other", "operator": "Exists"}]}),
        ("affinity", {"dra": {"affinity": node_affinity({"key": "pool", "operator": "Exists"})}}),
    ],
    ids=["selector", "tolerations", "affinity"],
)
def test_a_narrower_choice_of_nodes_waits_for_the_pods_that_it_would_strand(fleet, field, change):
    fleet.start()
    fleet.create()
    before = fleet.agent_pod()[field]
    fleet.add_node("busy", LINUX)
    fleet.api.patch("/api/v1/nodes/busy", {"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}})
    fleet.add_slice("busy", 1)
    fleet.wait_for("Ready", "RollingOut", "0 of 1")
    fleet.reserve("training", "busy")
    fleet.change(**change, logLevel=4)
    fleet.wait_for("Ready", "ClaimsInUse", "default/training")
    pod = fleet.agent_pod()
    assert (pod[field], "--log-level=debug" in pod["containers"][0]["args"]) == (before, True)
    fleet.api.delete(claims("default"))
    until("the change", lambda: fleet.agent_pod()[field] != before)


def test_a_refusal_by_the_server_or_by_pod_security_is_a_condition(fleet):
    fleet.callback(fleet.api.patch, NAMESPACE, {"metadata": {"labels": {POD_SECURITY: None}}})
    fleet.api.patch(NAMESPACE, {"metadata": {"labels": {POD_SECURITY: "baseline"}}})
    fleet.add_node("node", LINUX)
    fleet.start(f"--namespace-labels={POD_SECURITY}=privileged")
    fleet.create()
    fleet.wait_for("Ready", "PodSecurity", f"has {POD_SECURITY}=baseline")
    term = {"labelSelector": {}, "topologyKey": ""}
    fleet.change(
        dra={"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    )
    fleet.wait_for("Ready", "ApplyFailed", "topologyKey")


def test_an_older_crd_is_one_condition_and_applying_ours_cures_it(fleet):
    apply = (GPUYARD, "crds", "--apply", f"--kubeconfig={fleet.cluster.kubeconfig}")
    fleet.callback(fleet.cluster.space.run, *apply)
    older = fleet.api.get(CRD)
    parts = older["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    del parts["spec"]["properties"]["nvidia"], parts["status"]["properties"]["gpus"]
    del parts["spec"]["properties"]["logLevel"]["maximum"]
    fleet.api.send("PUT", CRD, older)
    fleet.start()
    fleet.create()
    fleet.wait_for("Ready", "Ready")
    failing = {name for name, c in fleet.conditions().items() if c["status"] != "True"}
    assert failing == {"CRDCurrent", "HistoryPersistent"}
    fleet.wait_for("CRDCurrent", "CRDOutdated", "lacks spec.nvidia; run `gpuyard crds")

    fleet.change(logLevel=9)
    fleet.wait_for("Ready", "Invalid", "spec.logLevel")
    assert fleet.api.exists(AGENTS)
    fleet.change(logLevel=1)
    fleet.cluster.space.run(*apply)
    fleet.wait_for("CRDCurrent", "Current")
    body = policy("trial", nvidia={"denyIDs": ["0x27b8"]})
    until("the new field", lambda: "nvidia" in fleet.api.create(POLICIES, body, dryRun="All")["spec"])


def test_a_controller_that_starts_before_its_crd_says_so_and_waits(fleet):
    fleet.cluster.kubectl("delete", "crd", "clusterpolicies.gpuyard.dev")
    try:
        controller = fleet.launch()
        until("it to say so", lambda: "is not installed; run `gpuyard crds" in controller.get("/readyz").text)
    finally:
        fleet.cluster.space.run(GPUYARD, "crds", "--apply", f"--kubeconfig={fleet.cluster.kubeconfig}")
        until("the CRD", lambda: fleet.api.exists(POLICIES))
    controller.wait_ready()
    fleet.create()
    fleet.wait_for("Ready", "Ready")


def test_an_observing_agent_gets_the_driver_through_a_claim_and_no_other_agent_does(fleet):
    labels = "--namespace-labels=resource.kubernetes.io/admin-access=true"
    fleet.start(labels, '--driver-access={"gpuDraEnabled": true, "runtimeClassName": "nvidia"}')
    templates = "/apis/resource.k8s.io/v1/namespaces/gpuyard/resourceclaimtemplates"
    fleet.create(resourceRegistration="none")
    pod, (template,) = fleet.agent_pod(), fleet.api.get(templates)["items"]
    assert template["spec"]["spec"]["devices"]["requests"] == [
        {"name": "gpus", "exactly": {"deviceClassName": NVIDIA, "allocationMode": "All", "adminAccess": True}}
    ]
    assert (pod["resourceClaims"][0]["resourceClaimTemplateName"], pod.get("runtimeClassName")) == (
        "gpuyard-admin-gpus",
        None,
    )
    assert pod["containers"][0]["resources"]["claims"] == [{"name": pod["resourceClaims"][0]["name"]}]
    fleet.change(resourceRegistration="dra")
    assert ("resourceClaims" in fleet.agent_pod(), fleet.names(templates)) == (False, [])
