"""An Intel card's load and memory in use, from its driver to the commands that show them."""

import json

from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.manifests import request
from e2e.sandbox.names import INTEL, SLOTS
from e2e.sandbox.waiting import until
from tests.support.drm import compile_driver
from tests.support.intel_sysfs import XE_IDLE, counting, preloaded


def test_the_load_reaches_every_place_that_shows_it(env, real_node, tmp_path):
    def ask(*arguments):
        return json.loads(env.controller.query_with_plugin(*arguments, "-o", "json").stdout or "{}")

    env.controller.start_with_policy()
    host = real_node.simulate("b60")
    driver = preloaded(host, compile_driver(tmp_path), REGION_MIB=4096, USED_MIB=512)
    variables = {name: driver[name] for name in ("LD_PRELOAD", "REGION_MIB", "USED_MIB")}
    with counting(host.root / "sys/bus/pci/devices" / SLOTS[0] / XE_IDLE.format(0), idle_share=0.25):
        real_node.start_agent("--check-interval=1", command=[GPUYARD], env=variables)
        real_node.run_pod("encode", request(INTEL))
        for name in ("gpuyard_gpu_utilization_ratio", "hw_gpu_utilization_ratio"):
            until(name, lambda name=name: any(0.7 < load < 0.8 for load in real_node.metric_values(name)))
        assert (
            real_node.metric_values("gpuyard_gpu_memory_used_bytes")
            == real_node.metric_values("hw_memory_usage_bytes")
            == [2**30]
        )

        def in_top():
            gpus = [gpu for gpu in ask("top", real_node.name).get("gpus", ()) if gpu["pods"]]
            return any(0.7 < (gpu["busy"] or 0) < 0.8 and gpu["memoryUsedBytes"] == 2**30 for gpu in gpus)

        until("top to show them", in_top)
        real_node.delete_pod("encode")
        until(
            "busy hours",
            lambda: any(row.get("busyHours") for row in ask("usage", "--since=1h").get("rows", ())),
        )
