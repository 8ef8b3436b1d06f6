"""Whether a DaemonSet's pod can run on a node."""

from decimal import Decimal

import pytest

from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.workloads.scheduling import is_schedulable_on
from tests.support.policies import node_affinity


@pytest.mark.parametrize(
    ("operator", "values", "key", "admitted"),
    [
        ("In", ["4"], "size", True),
        ("NotIn", ["4"], "size", False),
        ("NotIn", ["4"], "absent", True),
        ("DoesNotExist", [], "size", False),
        ("Gt", ["3"], "size", True),
        ("Lt", ["3"], "size", False),
        ("Lt", ["3"], "absent", False),
    ],
)
def test_a_node_affinity_is_read_as_kubernetes_reads_it(operator, values, key, admitted):
    pod = {"affinity": node_affinity({"key": key, "operator": operator, "values": values})}
    assert is_schedulable_on(pod, NodeView("a", {"size": "4"}, True, Decimal(), Decimal(), {})) == admitted
