"""The steps that `migrate` prints fit the cluster, and a GPUDriver follows them."""

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate.next_steps import Advisor
from gpuyard.cli.kubectl.shared.runtime_classes import RuntimeClasses
from gpuyard.domain.driver_upgrade import DriverNode, DriverPool, plan_nodes
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import PciDevice
from gpuyard.vendors.maintenance_lookup import driver_provider
from tests.cli.kubectl.commands.migrate.fake_node import (
    PLUGIN_STACK,
    SWITCH,
    cluster_facts,
    daemon_set,
    operator_daemon_sets,
)

RELEASE = {"annotations": {"meta.helm.sh/release-name": "nv", "meta.helm.sh/release-namespace": "gpus"}}
SPEC = {
    "repository": "nvcr.io/nvidia",
    "version": "570.86.15",
    "nodeSelector": {f"{SWITCH}driver": "gpuyard"},
}
POOL = DriverPool("imported", "", DriverSpec.model_validate(SPEC))


def node(name, *switches, runtime="containerd://2.1.0"):
    labels = {f"{SWITCH}{switch}": "true" for switch in switches}
    return {
        "metadata": {"name": name, "labels": labels},
        "status": {"nodeInfo": {"containerRuntimeVersion": runtime}},
    }


def steps(*nodes, pools=(), others=(), stack=PLUGIN_STACK, release=RELEASE, **policy):
    daemon_sets = operator_daemon_sets(stack)
    owners = [{"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy"}]
    runtime = RuntimeClasses(
        PolicySpec.model_validate({"resourceRegistration": "dp"} | policy),
        {"nvidia": {"metadata": {"ownerReferences": owners}, "handler": "nvidia"}},
        nodes,
        has_operator=bool(stack),
        operator_toolkits=[item for item in daemon_sets if "toolkit" in item["metadata"]["name"]],
    )
    advisor = Advisor(
        cluster_facts([*daemon_sets, *others], Mode.DP), runtime, pools, [{"metadata": release}]
    )
    return {step.name: step for step in advisor.steps()}


def test_the_operator_goes_only_after_every_node_and_every_driver():
    found = steps(node("a", "driver"), node("b", "driver", "device-plugin"), pools=[POOL])
    assert list(found) == ["nodes", "driver", "operator", "newNodes", "doctor"]
    assert found["nodes"].commands == ["kubectl gpu migrate start b"]
    assert "on 2 nodes" in found["driver"].text
    assert found["operator"].commands[-1] == "helm uninstall nv --namespace gpus"


def test_the_hand_over_waits_for_no_other_vendors_gpus():
    commands = steps(node("a", "driver"), pools=[POOL])["driver"].commands
    waits = [command for command in commands if "DriverReady" in command]
    assert ["-l gpuyard.dev/vendor=nvidia " in command for command in waits] == [True, True]


def test_a_gpudriver_is_asked_for_where_none_would_select_the_node():
    assert list(steps(node("a", "driver")))[:2] == ["gpudriver", "driver"]


def test_a_driver_on_the_host_needs_no_hand_over():
    found = steps(node("a"), release={})
    assert list(found) == ["operator", "doctor"]
    assert "no driver is unloaded" in found["operator"].text
    assert "helm" not in str(found["operator"].commands)


def test_what_goes_with_the_toolkit_is_named():
    old = node("a", "container-toolkit", runtime="containerd://1.7.27")
    assert list(steps(old)) == ["cdi", "operator", "runtimeClass", "doctor"]
    assert "cdi" not in steps(old, runtime={"configure": ["containerd"]})


def test_node_feature_discovery_is_named_only_if_it_goes_with_the_operator():
    worker = daemon_set("nv-node-feature-discovery-worker", {})
    assert "nfd" not in steps(node("a"), others=[worker])
    worker["metadata"] |= RELEASE
    assert "does not need them" in steps(node("a"), others=[worker])["nfd"].text
    assert "turn `useNFDLabeling` off" in steps(node("a"), others=[worker], useNFDLabeling=True)["nfd"].text


def test_nothing_is_left_without_another_stack():
    assert steps(node("a"), stack={}) == {}


def test_a_gpudriver_takes_a_node_only_with_the_printed_label_and_once_the_module_is_unloaded():
    commands = steps(node("a", "driver"), pools=[POOL])["driver"].commands
    (setting,) = (command.split()[-1] for command in commands if f"{SWITCH}driver=" in command)
    key, value = setting.split("=")

    def gets_driver(label, module):
        gpus = [Gpu("nvidia", PciDevice("0000:18:00.0", 0x10DE, driver=module))]
        driver_node = DriverNode("a", {key: label}, {}, gpus, True, "ubuntu 24.04", "6.8.0", None)
        return any(plan.group for plan in plan_nodes(driver_provider(), [driver_node], [POOL]).values())

    assert not gets_driver("true", None)
    assert not gets_driver(value, "nvidia")
    assert gets_driver(value, None)
