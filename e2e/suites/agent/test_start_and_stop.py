import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2e.sandbox.dra_client import DraClient
from e2e.sandbox.names import FLEX, GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.processes import children
from e2e.sandbox.waiting import until
from gpuyard.api.kubelet.registration_pb2 import InfoRequest, RegistrationStatus
from gpuyard.api.kubelet.registration_pb2_grpc import RegistrationStub


def registrations(rig):
    sockets = (rig.node.kubelet_root / "plugins_registry").iterdir()
    stubs = [RegistrationStub(DraClient(socket).channel) for socket in sockets]
    return {stub.GetInfo(InfoRequest()).name: stub for stub in stubs}


def is_dead(pid):
    stat = Path(f"/proc/{pid}/stat")
    return not stat.exists() or stat.read_text().rpartition(") ")[2].startswith("Z")


def test_readiness_follows_the_kubelets_verdict_on_both_drivers(bare):
    bare.simulate("flex170")
    bare.start()
    assert bare.wait_until_it_says(f"is {bare.node.kubelet_root} its root folder?").status_code == 503
    stubs = registrations(bare)
    assert stubs.keys() == {NVIDIA, INTEL}
    stubs[NVIDIA].NotifyRegistrationStatus(RegistrationStatus(plugin_registered=True))
    stubs[INTEL].NotifyRegistrationStatus(RegistrationStatus(error="too old"))
    assert bare.wait_until_it_says(f"refused to register {INTEL}: too old").status_code == 503
    stubs[INTEL].NotifyRegistrationStatus(RegistrationStatus(plugin_registered=True))
    bare.agent.wait_ready()


def test_sigterm_removes_sockets_and_children_and_leaves_what_running_pods_need(bare):
    host = bare.simulate("h100,flex170")
    bare.start()
    bare.wait_for_offer([GPU[0], FLEX[1]])
    bare.prepare(claim := bare.allocate("a", GPU[0]))
    (worker,) = children(bare.agent.process.pid)
    host.fault(SLOTS[0], "hang")
    assert bare.agent.process.stop() == 0
    assert is_dead(worker)
    assert list(bare.node.kubelet_root.glob("**/*.sock")) == []
    assert (bare.held(), len(bare.specs()), bare.devices().keys()) == ({claim["uid"]}, 1, {GPU[0], FLEX[1]})
    assert {line["level"] for line in bare.agent.logs()} == {"INFO"}


def test_a_worker_that_is_stuck_in_c_dies_with_a_killed_agent(bare):
    bare.simulate("h100", nvml={"hang": 1})
    bare.launch()

    def with_nvml():  # At start the agent has other children too, for a moment.
        own = children(bare.agent.process.pid)
        return [pid for pid in own if "libnvidia-ml" in Path(f"/proc/{pid}/maps").read_text()]

    (worker,) = until("the worker to load NVML", with_nvml)
    bare.agent.process.stop(signal.SIGKILL)
    assert until("the worker to die", lambda: is_dead(worker))


def test_sockets_that_are_deleted_come_back(bare):
    bare.simulate("flex170")
    bare.start()
    for socket in list(bare.node.kubelet_root.glob("**/*.sock")):
        socket.unlink()
    until("new sockets", lambda: len(list(bare.node.kubelet_root.glob("**/*.sock"))) == 4)
    assert registrations(bare).keys() == {NVIDIA, INTEL}


def test_liveness_fails_while_the_disk_does_not_answer(bare):
    bare.simulate("flex170")
    bare.start("--stall-timeout=0.5")
    content, fifo = bare.checkpoint.read_text(), bare.state_dir / "fifo"
    os.mkfifo(fifo)
    fifo.replace(bare.checkpoint)
    assert bare.wait_until_it_says("prepared claims: no progress", "/healthz").status_code == 503
    with bare.checkpoint.open("w") as blocked:
        bare.checkpoint.unlink()
        blocked.write(content)
    until("it to recover", lambda: bare.agent.get("/healthz").is_success)


def test_two_agents_share_one_checkpoint_and_only_the_older_publishes(bare):
    host = bare.simulate("h100:2")
    old = bare.start()
    new = bare.start()
    new.logged("another agent publishes")
    claims = [bare.allocate(f"claim-{n}", GPU[0]) for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(bare.prepare, claims, [NVIDIA] * 8, [old, new] * 4))
    (winner,) = (claim for claim, answer in zip(claims, answers, strict=True) if not answer.error)
    assert bare.prepare(winner, agent=old) == bare.prepare(winner, agent=new)
    bare.unprepare(winner, agent=new)
    assert bare.specs() == []

    host.fault(SLOTS[1], "lost")
    bare.wait_for_offer(GPU[:1])
    bare.wait_until_it_says("is Lost")
    assert "published" not in [line["msg"] for line in new.logs()]
    old.process.stop()
    host.fault(SLOTS[1], "clear")
    bare.wait_for_offer(GPU[:2])


def test_a_kubelet_root_too_long_for_a_socket_is_refused_at_start(bare, tmp_path):
    bare.simulate("flex170")
    agent = bare.launch(f"--kubelet-root={tmp_path / ('x' * 80)}")
    assert agent.process.wait() == 1
    assert "too long for a socket" in agent.logs()[-1]["msg"]
