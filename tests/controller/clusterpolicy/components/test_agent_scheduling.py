"""Where the agent's pods run."""

from decimal import Decimal

from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.clusterpolicy.components import (
    agent_scheduling,
)
from gpuyard.controller.workloads.scheduling import is_schedulable_on
from tests.controller.clusterpolicy.builders import snapshot, spec
from tests.support.policies import node_affinity


def test_an_affinity_is_passed_on_without_what_needs_a_loaded_driver():
    needs = {"key": "nvidia.com/gpu.product", "operator": "In", "values": ["H100"]}
    avoids = {"key": "nvidia.com/gpu.count", "operator": "DoesNotExist"}

    policy = spec(dra={"affinity": node_affinity(needs, avoids)})
    anywhere = {"key": "kubernetes.io/os", "operator": "Exists"}
    assert agent_scheduling.scheduling_fields(snapshot(policy))["affinity"] == node_affinity(anywhere, avoids)
    assert list(agent_scheduling.ignored_selectors(policy)) == ["spec.dra.affinity[nvidia.com/gpu.product]"]


def test_the_rest_of_an_affinity_reaches_the_pod_unchanged():
    by_name = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-0"]}]}
    affinity = {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [by_name]},
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 7, "preference": by_name}],
        },
        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "rack"}]},
    }
    fields = agent_scheduling.scheduling_fields(snapshot(spec(dra={"affinity": affinity})))
    assert fields["affinity"] == affinity
    assert is_schedulable_on(fields, node_named("node-0"))
    assert not is_schedulable_on(fields, node_named("node-1"))


def node_named(name):
    return NodeView(name, {"kubernetes.io/os": "linux"}, True, Decimal(), Decimal(), {})
