"""The condition of the agent's DaemonSet."""

import pytest

from gpuyard.controller.cache.views import AgentPod
from gpuyard.controller.clusterpolicy.components import agent
from gpuyard.kube import kinds
from tests.controller.clusterpolicy.builders import node, snapshot


@pytest.mark.parametrize(
    ("node_ready", "waiting", "reason"),
    [(False, None, "AgentsReady"), (True, None, "RollingOut"), (True, "ImagePullBackOff", "AgentsFailing")],
)
def test_an_agent_that_is_not_ready_counts_unless_its_node_is_down(node_ready, waiting, reason):
    counts = {"desiredNumberScheduled": 2, "numberReady": 1, "updatedNumberScheduled": 2}
    stored = agent.plan(snapshot()).objects[0] | {"status": counts | {"observedGeneration": 1}}
    stored["metadata"]["generation"] = 1
    pods = [AgentPod("a", True, False, None), AgentPod("b", False, False, waiting)]
    seen = snapshot(made={kinds.DAEMON_SET: [stored]}, nodes=node("a") | node("b", node_ready), agents=pods)
    verdict = agent.plan(seen).condition
    assert verdict.reason == reason
    assert ("; b: " in verdict.message) == node_ready
