"""What `doctor` says about the pods of other stacks."""

from gpuyard.cli.kubectl.commands.doctor.other_stacks import findings
from gpuyard.cli.kubectl.shared.other_stacks import StackPod
from gpuyard.vendors.other_stacks import recognize_daemon_set
from tests.support.other_stacks import DRIVER, MIG_MANAGER, daemon_set, operand

SELECTOR = "gpuyard.dev/mode!=none"


def pods(item, *nodes, orphaned=False):
    name = f"gpu-operator/{item['metadata']['name']}"
    owner = None if orphaned else name
    return [StackPod(recognize_daemon_set(item), f"{name}-{node}", node, owner) for node in nodes]


def report(found, *nodes):
    return list(findings(found, {(node, "nvidia") for node in nodes}, SELECTOR))


def test_a_clash_fails_and_comes_before_what_may_stay():
    clash, stays = report([*pods(operand(DRIVER), "a"), *pods(operand(MIG_MANAGER), "a", "theirs")], "a")
    assert (clash.result, stays.result) == ("failed", "ok")
    assert "MIG manager runs on 1 node of ours (gpu-operator/nvidia-mig-manager-a on a)" in clash.message
    assert clash.fix == f"kubectl label --overwrite node a {MIG_MANAGER}=false"
    assert "may stay" in stays.message


def test_500_nodes_are_one_short_finding_whose_cure_covers_them_all():
    nodes = [f"node-{number}" for number in range(500)]
    (finding,) = report(pods(operand(MIG_MANAGER), *nodes), *nodes)
    assert "500 nodes" in finding.message
    assert "and 497 more" in finding.message
    assert len(finding.message) < 400
    assert f"node -l '{MIG_MANAGER}=true,{SELECTOR}' {MIG_MANAGER}=false" in finding.fix


def test_a_component_with_no_switch_has_another_cure():
    (exporter,) = report(pods(daemon_set("dcgm-exporter"), "a"), "a")
    assert exporter.result == "warning"
    assert "give the DaemonSet gpu-operator/dcgm-exporter a node affinity" in exporter.fix
    (orphan,) = report(pods(operand(MIG_MANAGER), "a", orphaned=True), "a")
    assert "Delete them" in orphan.fix


def test_the_stack_of_a_vendor_whose_gpus_we_do_not_serve_is_no_finding():
    (finding,) = report(pods(daemon_set("intel-gpu-plugin", registers=True), "a"), "a")
    assert finding.result == "ok"
    assert finding.message.startswith("nothing of another GPU stack runs on the 1 node")
