"""The agent's registration, probes and shutdown, and two agents on one node."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2e.sandbox.dra_client import DraClient
from e2e.sandbox.names import FLEX, GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.processes import children
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario
from gpuyard.api.kubelet.registration_pb2 import InfoRequest, RegistrationStatus
from gpuyard.api.kubelet.registration_pb2_grpc import RegistrationStub


def registrations(node):
    sockets = (node.sandbox.kubelet_root / "plugins_registry").iterdir()
    stubs = [RegistrationStub(DraClient(socket).channel) for socket in sockets]
    return {stub.GetInfo(InfoRequest()).name: stub for stub in stubs}


def is_dead(pid):
    stat = Path(f"/proc/{pid}/stat")
    return not stat.exists() or stat.read_text().rpartition(") ")[2].startswith("Z")


def test_readiness_follows_the_kubelets_verdict_on_both_drivers(bare_node):
    bare_node.simulate("flex170")
    bare_node.start_agent()
    assert (
        bare_node.wait_for_response(f"is {bare_node.sandbox.kubelet_root} its root folder?").status_code
        == 503
    )
    stubs = registrations(bare_node)
    assert stubs.keys() == {NVIDIA, INTEL}
    stubs[NVIDIA].NotifyRegistrationStatus(RegistrationStatus(plugin_registered=True))
    stubs[INTEL].NotifyRegistrationStatus(RegistrationStatus(error="too old"))
    assert bare_node.wait_for_response(f"refused to register {INTEL}: too old").status_code == 503
    stubs[INTEL].NotifyRegistrationStatus(RegistrationStatus(plugin_registered=True))
    bare_node.agent.wait_ready()


class TestSigterm(Scenario):
    def test_the_agent_ends_with_its_hung_worker(self, bare_node):
        host = bare_node.simulate("h100,flex170")
        bare_node.start_agent()
        bare_node.wait_for_devices([GPU[0], FLEX[1]])
        claim = bare_node.allocate("a", GPU[0])
        bare_node.prepare(claim)
        (worker,) = children(bare_node.agent.process.pid)
        host.fault(SLOTS[0], "hang")
        assert bare_node.agent.process.stop() == 0
        assert is_dead(worker)
        self.claim = claim

    def test_its_sockets_are_removed(self, bare_node):
        assert list(bare_node.sandbox.kubelet_root.glob("**/*.sock")) == []

    def test_what_running_pods_need_stays(self, bare_node):
        assert bare_node.prepared_claims() == {self.claim["uid"]}
        assert len(bare_node.cdi_specs()) == 1
        assert bare_node.devices().keys() == {GPU[0], FLEX[1]}

    def test_it_logs_no_warning(self, bare_node):
        assert {line["level"] for line in bare_node.agent.logs()} == {"INFO"}


def test_a_worker_that_is_stuck_in_c_dies_with_a_killed_agent(bare_node):
    bare_node.simulate("h100", nvml={"hang": 1})
    bare_node.launch_agent()

    def with_nvml():  # At start the agent has other children too, for a moment.
        pids = children(bare_node.agent.process.pid)
        return [pid for pid in pids if "libnvidia-ml" in Path(f"/proc/{pid}/maps").read_text()]

    (worker,) = until("the worker to load NVML", with_nvml)
    bare_node.agent.process.stop(signal.SIGKILL)
    assert until("the worker to die", lambda: is_dead(worker))


def test_sockets_that_are_deleted_come_back(bare_node):
    bare_node.simulate("flex170")
    bare_node.start_agent()
    for socket in list(bare_node.sandbox.kubelet_root.glob("**/*.sock")):
        socket.unlink()
    until("new sockets", lambda: len(list(bare_node.sandbox.kubelet_root.glob("**/*.sock"))) == 4)
    assert registrations(bare_node).keys() == {NVIDIA, INTEL}


def test_liveness_fails_while_the_disk_does_not_answer(bare_node):
    bare_node.simulate("flex170")
    bare_node.start_agent("--stall-timeout=0.5")
    content = bare_node.checkpoint.read_text()
    fifo = bare_node.state_dir / "fifo"
    os.mkfifo(fifo)
    fifo.replace(bare_node.checkpoint)
    assert bare_node.wait_for_response("prepared claims: no progress", "/healthz").status_code == 503
    with bare_node.checkpoint.open("w") as blocked:
        bare_node.checkpoint.unlink()
        blocked.write(content)
    until("it to recover", lambda: bare_node.agent.get("/healthz").is_success)


class TestTwoAgents(Scenario):
    """An old and a new agent run side by side, as in a rolling update."""

    def test_they_share_one_checkpoint(self, bare_node):
        self.host = bare_node.simulate("h100:2")
        self.old = bare_node.start_agent()
        self.new = bare_node.start_agent()
        self.new.logged("another agent publishes")
        claims = [bare_node.allocate(f"claim-{n}", GPU[0]) for n in range(8)]
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(bare_node.prepare, claims, [NVIDIA] * 8, [self.old, self.new] * 4))
        (winner,) = (claim for claim, answer in zip(claims, answers, strict=True) if not answer.error)
        assert bare_node.prepare(winner, agent=self.old) == bare_node.prepare(winner, agent=self.new)
        bare_node.unprepare(winner, agent=self.new)
        assert bare_node.cdi_specs() == []

    def test_only_the_older_publishes(self, bare_node):
        self.host.fault(SLOTS[1], "lost")
        bare_node.wait_for_devices(GPU[:1])
        bare_node.wait_for_response("is Lost")
        assert "published" not in [line["msg"] for line in self.new.logs()]

    def test_the_newer_publishes_once_the_older_has_stopped(self, bare_node):
        self.old.process.stop()
        self.host.fault(SLOTS[1], "clear")
        bare_node.wait_for_devices(GPU[:2])


def test_a_kubelet_root_too_long_for_a_socket_is_refused_at_start(bare_node, tmp_path):
    bare_node.simulate("flex170")
    agent = bare_node.launch_agent(f"--kubelet-root={tmp_path / ('x' * 80)}")
    assert agent.process.wait() == 1
    assert "too long for a socket" in agent.logs()[-1]["msg"]
