"""The NodeFeatureRule."""

from gpuyard.controller.cache.views import CrdView
from gpuyard.controller.clusterpolicy.components import (
    agent,
    nfd,
)
from gpuyard.kube import kinds
from tests.controller.clusterpolicy.builders import snapshot, spec


def test_the_rule_goes_into_our_namespace_where_nfds_are_namespaced():
    name = "nodefeaturerules.nfd.k8s-sigs.io"
    definitions = {name: CrdView(name, 1, True, True, frozenset())}
    (rule,) = nfd.plan(snapshot(spec(useNFDLabeling=True, vendors=["nvidia"]), crds=definitions)).objects
    assert rule["metadata"]["namespace"] == "gpuyard"
    assert [entry["name"] for entry in rule["spec"]["rules"]] == ["gpuyard.pci", "nvidia.pci"]


def test_the_rule_stays_while_the_stored_daemon_set_still_selects_by_its_label():
    selecting = {kinds.DAEMON_SET: agent.plan(snapshot(spec(useNFDLabeling=True))).objects}
    assert nfd.plan(snapshot(made=selecting)).frozen is True
    assert nfd.plan(snapshot()).frozen is False
