import pytest

from e2e.sandbox.kubeapi import CLASSES, GPU_CLASSES, Refused
from e2e.sandbox.names import GPU
from e2e.sandbox.node_env import request
from e2e.sandbox.waiting import until, until_equal

FAST = f"{GPU_CLASSES}/fast"


def generated(site):
    return [name.removesuffix(".class.gpuyard.dev") for name in site.names(CLASSES) if ".class." in name]


def test_a_class_follows_an_administrators_labels_and_its_filters(site, real):
    site.start()
    site.gpu_class(
        "fast", selector={"matchExpressions": [{"key": "tier", "operator": "In", "values": ["gold"]}]}
    )
    assert site.wait_for_reason("Failed", "ClusterPolicy", FAST)["deviceClassNames"] == []
    site.create(nodeSelector={"no": "node"})
    assert site.wait_for_reason("Reconciled", path=FAST)["matchingPhysicalGPUCount"] == 0
    real.simulate("h100:2,flex170")
    site.layout({"vendor": "intel", "sharing": {"shares": 2}})
    real.start("--mig-on-demand")
    real.create_pod("claim", request("fast.class.gpuyard.dev"))
    real.wait_unschedulable("claim")
    real.label_gpu(1, {"tier": "gold"})
    real.wait_running("claim")
    until_equal(lambda: (real.allocated("claim"), len(generated(site))), ([GPU[1]], 16))

    site.gpu_class("everything", partitionFilter={"allow": ["2g.20gb"]}, sharingFilter={"deny": ["mps"]})
    site.gpu_class("fast", partitionFilter={"deny": ["7g.80gb"], "allow": ["7g.80gb"]})
    wanted = ["everything.2g.20gb", "everything", "everything.time-slicing", "fast", "fast.mps"]
    until("the classes", lambda: generated(site) == wanted)
    resources = {"class.gpuyard.dev/everything.2g.20gb": 1, "class.gpuyard.dev/everything.time-slicing": 1}
    real.run_plain_pod("plain", resources)
    assert (real.gpu_nodes("plain"), real.instances()) == (["dri/card1", "nvidia0"], [(14, 4)])
    real.host.fault(real.host.machine.cards[1].address, "lost")
    site.wait_for_phases(real, "Ready", "Lost", "Ready")
    status = site.wait_for_reason("Reconciled", path=FAST)
    assert status.keys() == {"matchingPhysicalGPUCount", "deviceClassNames", "conditions"}
    assert (status["matchingPhysicalGPUCount"], len(status["deviceClassNames"])) == (1, 2)

    site.add(CLASSES, "taken.class.gpuyard.dev", spec={})
    site.gpu_class("taken", selector={"matchLabels": {"tier": "none"}})
    site.wait_for_reason("Failed", "gpuyard did not make it", f"{GPU_CLASSES}/taken")
    site.api.delete(GPU_CLASSES)
    until("its classes to go", lambda: generated(site) == ["taken"])


def test_a_class_that_breaks_a_rule_is_refused(site):
    for name, term, why in (
        ("a", {"operator": "In"}, "need values"),
        ("a", {"operator": "Exists", "values": ["b"]}, "take none"),
        ("a.b", {"operator": "Exists"}, "no dot"),
    ):
        with pytest.raises(Refused, match=why):
            site.gpu_class(name, selector={"matchExpressions": [{"key": "tier", **term}]})
