"""An Intel card's load and memory in use, from its driver to the commands that show them."""

import json

from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.names import INTEL, SLOTS
from e2e.sandbox.node_env import request
from e2e.sandbox.waiting import until
from tests.support.drm import compile_driver
from tests.support.intel_sysfs import XE_IDLE, counting, preloaded


def test_they_reach_the_metrics_top_and_the_busy_hours(site, real, tmp_path):
    def ask(*arguments):
        return json.loads(site.ask(*arguments, "-o", "json").stdout or "{}")

    site.open()
    host = real.simulate("b60")
    driver = preloaded(host, compile_driver(tmp_path), REGION_MIB=4096, USED_MIB=512)
    env = {name: driver[name] for name in ("LD_PRELOAD", "REGION_MIB", "USED_MIB")}
    with counting(host.root / "sys/bus/pci/devices" / SLOTS[0] / XE_IDLE.format(0), idle_share=0.25):
        real.start("--check-interval=1", command=[GPUYARD], env=env)
        real.run_pod("encode", request(INTEL))
        for name in ("gpuyard_gpu_utilization_ratio", "hw_gpu_utilization_ratio"):
            until(name, lambda name=name: any(0.7 < load < 0.8 for load in real.values(name)))
        assert real.values("gpuyard_gpu_memory_used_bytes") == real.values("hw_memory_usage_bytes") == [2**30]

        def in_top():
            gpus = [gpu for gpu in ask("top", real.node.name).get("gpus", ()) if gpu["pods"]]
            return any(0.7 < (gpu["busy"] or 0) < 0.8 and gpu["memoryUsedBytes"] == 2**30 for gpu in gpus)

        until("top to show them", in_top)
        real.delete_pod("encode")
        until(
            "busy hours",
            lambda: any(row.get("busyHours") for row in ask("usage", "--since=1h").get("rows", ())),
        )
