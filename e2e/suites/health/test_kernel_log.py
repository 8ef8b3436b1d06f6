"""A fault that only the kernel's log shows takes its GPU out of service."""

import threading
from concurrent.futures import ThreadPoolExecutor

from e2e.sandbox.names import GPU, SLOTS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario

TAINT = {"gpuyard.dev/unhealthy": "Xid"}
LINES_A_SECOND = 10_000


def xid_line(index, xid):
    return f"NVRM: Xid (PCI:{SLOTS[index][:-2]}): {xid}, pid=4242, name=secret-model, Ch 00000008"


def count(node, xid):
    return sum(node.metric_values("gpuyard_gpu_xid_errors_total", xid=str(xid)))


class TestKernelLog(Scenario):
    def test_a_line_taints_its_gpu_and_names_no_process(self, env):
        self.node = env.add_node("h100:3")
        self.node.start_agent()
        self.node.host.log(xid_line(2, 79), from_user=True)
        self.node.host.log(xid_line(0, 48))
        self.node.wait_for_device_taints({GPU[0]: TAINT})
        (fault,) = until("its fault", lambda: self.node.physical_gpus()[0]["status"].get("faults"))
        assert fault["evidence"] == f"NVRM: Xid (PCI:{SLOTS[0][:-2]}): 48, Ch 00000008"
        assert "secret-model" not in str(self.node.physical_gpus())

    def test_a_flood_stops_no_prepare_and_hides_no_fault(self):
        node, done = self.node, threading.Event()

        def flood():
            lines = 0
            while not done.is_set():
                node.host.log(xid_line(2, 13), count=LINES_A_SECOND // 2, rate=LINES_A_SECOND)
                lines += LINES_A_SECOND // 2
            return lines

        with ThreadPoolExecutor(1) as pool:
            flooding = pool.submit(flood)
            try:
                until("the flood", lambda: count(node, 13))
                node.host.log(xid_line(1, 119))
                assert node.prepare(node.allocate("during", GPU[2])).error == ""
                node.wait_for_device_taints({GPU[0]: TAINT, GPU[1]: TAINT})
            finally:
                done.set()
        self.lines = flooding.result()
        until_equal(lambda: count(node, 13), self.lines)

    def test_a_restart_counts_what_it_missed_and_nothing_again(self):
        self.node.host.fault(SLOTS[2], "xid=31")
        until_equal(lambda: count(self.node, 31), 1)
        self.node.stop_agents()
        self.node.host.log(xid_line(2, 43))
        self.node.start_agent()
        until_equal(lambda: count(self.node, 43), 1)
        assert [count(self.node, xid) for xid in (13, 31, 48, 79, 119)] == [self.lines, 1, 1, 0, 1]
        assert self.node.device_taints() == {GPU[0]: TAINT, GPU[1]: TAINT}
