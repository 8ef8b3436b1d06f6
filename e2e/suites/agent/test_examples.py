"""Each file of examples/ runs on the demo's host, and gets the GPUs that it says."""

import pytest

from e2e import demo
from e2e.sandbox.kubeapi import pods
from e2e.sandbox.programs import PROJECT
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

# The sets of device nodes that each example may get. The demo's host has four H100s, an L4, two Flex 170s
# and an Arc Pro B60.
EXPECTED_NODES = {
    "nvidia-gpu": [{"nvidia0"}],
    "intel-gpu": [{"card1"}],
    "by-serial": [{"nvidia3"}],
    "by-memory": [{"nvidia4"}, {"card3"}],
    "linked-pair": [{"nvidia0", "nvidia1"}],
    "first-available": [{"card1"}],
    "both-vendors": [{"nvidia4", "card1"}],
    "admin-access": [
        {f"nvidia{n}" for n in range(5)} | {f"{kind}{n}" for kind in ("card", "mei") for n in (1, 2, 3)}
    ],
}


@pytest.mark.parametrize("path", sorted(PROJECT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_an_example_gets_the_gpus_that_it_says(real_node, tmp_path, path):
    real_node.host = SimulatedHost.create(tmp_path / "host", models.machine(demo.GPUS, demo.SEED))
    real_node.start_agent()
    real_node.cluster.kubectl("apply", "-f", path)
    pod = f"{pods('gpu-admin' if path.stem == 'admin-access' else 'default')}/{path.stem}"
    names = {line.rpartition("/")[2] for line in demo.device_listing(real_node.cluster, pod).split()}
    assert {name for name in names if name[-1].isdigit() and not name.startswith("render")} in EXPECTED_NODES[
        path.stem
    ]
