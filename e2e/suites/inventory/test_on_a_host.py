"""The agent in place of NVSentinel's metadata collector, on a host."""

import json
import ssl
import stat
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.names import NVIDIA, SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario


def kubeconfig(path, server, user, **cluster):
    config = {
        "current-context": "it",
        "clusters": [{"name": "it", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "it", "user": user}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
    }
    path.write_text(json.dumps(config))
    return path


def test_with_both_kubeconfigs_it_lists_pods_from_the_real_kubelet(env, shared_kubelet, tmp_path):
    node = env.add_node("l4", sandbox=shared_kubelet)
    env.controller.start_with_policy()
    trust = {
        "certificate-authority": str(shared_kubelet.kubelet_root / "pki/kubelet.crt"),
        "tls-server-name": "node-0",
    }
    kubelet_kubeconfig = kubeconfig(
        tmp_path / "kubelet", f"https://{shared_kubelet.address}:10250", {"token": "own"}, **trust
    )
    flags = (f"--kubeconfig={node.kubeconfig}", f"--kubelet-kubeconfig={kubelet_kubeconfig}")
    node.start_agent(*flags, kubeconfig=tmp_path / "never-read", env={"KUBELET_HOST": "overridden.invalid"})
    node.run_pod("train")
    node.wait_for_devices_annotation("train", {NVIDIA: [node.host.machine.cards[0].nvml["uuid"]]})
    assert "metadata_collector_pod_mapper_failures_total 0.0" in node.agent.get("/metrics").text


@pytest.fixture(scope="class")
def kubelet(network, tmp_path):
    """A stand-in, since the sandbox's kubelet refuses nobody. A token names the status that it gets."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.tokens.append(token := self.headers["Authorization"].removeprefix("Bearer "))
            self.send_response(int(token[-3:]))
            self.end_headers()
            self.wfile.write(b'{"metadata": {}, "items": null}')

        def log_message(self, *_):
            pass

    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.tokens = []
        token = tmp_path / "token"
        token.write_text("hunter-401")
        url = f"https://127.0.0.1:{server.server_port}"
        trust = {"certificate-authority": "ca.pem"}
        path = kubeconfig(tmp_path / "kubelet", url, {"tokenFile": str(token)}, **trust)
        server.token = token
        server.flags = (
            f"--kubelet-kubeconfig={path}",
            "--pod-mapper-interval=0.2",
            "--pod-mapper-max-consecutive-failures=3",
        )
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


class TestLastingKubeletFailures(Scenario):
    def test_each_kind_of_refusal_is_named(self, env, kubelet):
        self.node = env.add_node("l4")
        self.flags = (f"--kubeconfig={self.node.kubeconfig}", *kubelet.flags)
        self.node.start_agent(*self.flags)
        self.node.wait_for_response("it refused our credential")
        assert "3 times in a row" in self.node.wait_for_event("PodAnnotationFailing")
        kubelet.token.write_text("hunter-403")
        self.node.wait_for_response("we lack the permission to get nodes/pods")
        kubelet.token.write_text("hunter-200")
        self.node.wait_for_response("metadata_collector_pod_mapper_consecutive_failures 0.0", "/metrics")

    def test_the_agent_outlives_them_without_logging_its_token(self):
        assert self.node.agent.process.stop() == 0
        assert "hunter" not in self.node.agent.process.log.read_text()

    def test_they_end_an_agent_that_no_pod_needs(self, kubelet):
        kubelet.token.write_text("hunter-403")
        assert self.node.launch_agent(*self.flags, "--mode=none").process.wait() == 1
        assert "Pod device mapper failed 3 times" in self.node.agent.logs()[-1]["msg"]
        assert self.node.token not in kubelet.tokens

    def test_a_missing_credential_ends_it_at_start(self, kubelet):
        kubelet.token.unlink()
        for agent, complaint in (
            (self.node.launch_agent(*self.flags), "cannot use the kubeconfig"),
            (self.node.launch_agent(env={"KUBELET_HOST": "127.0.0.1"}), "needs --kubelet-kubeconfig"),
        ):
            assert agent.process.wait() == 1
            assert complaint in agent.logs()[-1]["msg"]


class TestMetadataFile(Scenario):
    def test_it_is_written_for_anyone_to_read(self, env, tmp_path):
        self.node = env.add_node("h100:4,flex170")
        self.path = tmp_path / "new/folder/gpu_metadata.json"
        self.node.start_agent(
            f"--output-path={self.path}", command=("sh", "-c", 'umask 077; exec "$@"', "sh", GPUYARD)
        )
        first = until("the file", lambda: json.loads(self.path.read_text()))
        assert list(first)[:3] == ["version", "timestamp", "node_name"]
        assert first["version"] == "1.0"
        assert first["node_name"] == self.node.name
        assert len(first["gpus"]) == 4
        assert [stat.S_IMODE(each.stat().st_mode) for each in (self.path, self.path.parent)] == [0o644, 0o755]
        assert self.path.read_text().startswith('{\n  "version"')

    def test_it_outlasts_a_failing_driver(self):
        inode = self.path.stat().st_ino
        self.node.host.fault(SLOTS[1], "lost")
        self.node.wait_for_response(
            'metadata_collector_nvidia_smi_failures_total{command="topo -m"}', "/metrics"
        )
        assert self.path.stat().st_ino == inode

    def test_it_follows_the_hardware(self):
        with self.node.host.change() as machine:
            del machine.cards[1]
        later = until(
            "the new file", lambda: len((found := json.loads(self.path.read_text()))["gpus"]) == 3 and found
        )
        assert [(gpu["gpu_id"], gpu["pci_address"]) for gpu in later["gpus"]] == [
            (0, SLOTS[0]),
            (1, SLOTS[2]),
            (2, SLOTS[3]),
        ]
        assert [each.name for each in self.path.parent.iterdir()] == [self.path.name]


def test_a_driver_that_was_put_into_the_container_serves_where_the_host_shows_none(env):
    node = env.add_node()
    node.simulate("l4", driver_root="/opt/unheard-of")
    (folder,) = node.host.root.glob("opt/unheard-of/usr/lib/*")
    env.controller.start_with_policy("none")
    node.start_agent("--mode=none", "--injected-driver", env={"GPUYARD_DRIVER_LIBRARY_PATH": str(folder)})
    assert node.wait_for_phases("Ready")[0]["identity"]["serial"] == node.host.machine.cards[0].nvml["serial"]
