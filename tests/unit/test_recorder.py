"""What the agent records, where the sandbox cannot bring the case about."""

import asyncio
import time
from dataclasses import replace

from gpuyard.api.gpu import Gpu, PciDevice, Problem, Trouble
from gpuyard.daemon.chore import Chore
from gpuyard.kubeletplugin.holds import Usage, Use
from gpuyard.kubeletplugin.inventory import usage
from gpuyard.kubeletplugin.inventory.journal import Journal
from gpuyard.kubeletplugin.inventory.recorder import Recorder
from gpuyard.kubeletplugin.inventory.tally import Tally
from gpuyard.kubeletplugin.settings import Rules
from gpuyard.kubeletplugin.state import Node, NodeState
from gpuyard.vendors import registry
from tests.names import NVIDIA, SLOTS

GPUS = [
    Gpu("nvidia", PciDevice(SLOTS[n], 0x10DE), uuid=f"GPU-{n}", nodes=(f"/dev/nvidia{n}",)) for n in range(2)
]


def attribution():
    return usage.Attribution(registry.dialects().values())


def test_a_pod_of_nvidias_own_driver_keeps_its_gpu_when_that_is_lost_and_nothing_is_guessed():
    uses = frozenset({Use("a/p", NVIDIA, "gpu-1"), Use("a/unclear", NVIDIA, "gpu-9")})
    state, remembering = NodeState(Rules(["nvidia"]), gpus={"nvidia": GPUS}, usage=Usage(uses)), attribution()
    lost = replace(GPUS[1], nodes=(), problem=Problem(Trouble.LOST, ""))
    for each in (state, replace(state, gpus={"nvidia": [GPUS[0], lost]})):
        assert usage.annotations(each, remembering) == {"a/p": '{"devices":{"gpu.nvidia.com":["GPU-1"]}}'}


def test_a_card_that_was_swapped_while_the_node_was_off_left_then_and_not_when_the_driver_came(tmp_path):
    journal = Journal(tmp_path / "journal", "node")
    remembered = replace(GPUS[0], problem=Problem(Trouble.NO_DRIVER, ""))

    async def agent(*gpus):
        node, kubelet = Node("node", Rules(["nvidia"])), Chore("kubelet", None, None)
        kubelet.problem = None
        recorder = Recorder(journal, node, kubelet, attribution(), "host/node", Tally(5))
        running = asyncio.create_task(recorder.chore.run())
        for gpu in gpus:
            node.update(leading=True, usage=Usage(), gpus={"nvidia": [gpu], "intel": []})
            await recorder.chore.fresh()
        running.cancel()

    asyncio.run(agent(GPUS[0]))
    off = time.time()
    asyncio.run(agent(remembered, replace(GPUS[0], uuid="GPU-new")))
    old, new = (span for span in journal.read("", 0, 0)["spans"] if span["kind"] == "placement")
    assert old["ended"] <= off <= new["started"]
