"""The agent in place of NVSentinel's metadata collector, on a host."""

import json
import ssl
import stat
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from e2e.sandbox.cluster_env import wait_for_annotation
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.names import NVIDIA, SLOTS
from e2e.sandbox.waiting import until


def kubeconfig(path, server, user, **cluster):
    config = {
        "current-context": "it",
        "clusters": [{"name": "it", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "it", "user": user}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
    }
    path.write_text(json.dumps(config))
    return path


def test_with_both_kubeconfigs_it_lists_pods_from_the_real_kubelet(site, kubelet_node, tmp_path):
    rig = site.node("l4", real=kubelet_node)
    site.open()
    trust = {
        "certificate-authority": str(kubelet_node.kubelet_root / "pki/kubelet.crt"),
        "tls-server-name": "node-0",
    }
    own = kubeconfig(tmp_path / "kubelet", f"https://{kubelet_node.address}:10250", {"token": "own"}, **trust)
    flags = (f"--kubeconfig={rig.kubeconfig}", f"--kubelet-kubeconfig={own}")
    rig.start(*flags, kubeconfig=tmp_path / "never-read", env={"KUBELET_HOST": "overridden.invalid"})
    rig.run_pod("train")
    wait_for_annotation(rig, "train", {NVIDIA: [rig.host.machine.cards[0].nvml["uuid"]]})
    assert "metadata_collector_pod_mapper_failures_total 0.0" in rig.agent.get("/metrics").text


@pytest.fixture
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

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket, server.tokens = context.wrap_socket(server.socket, server_side=True), []
        (token := tmp_path / "token").write_text("hunter-401")
        url, trust = f"https://127.0.0.1:{server.server_port}", {"certificate-authority": "ca.pem"}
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


def test_lasting_failures_are_told_apart_and_end_only_an_agent_that_no_pod_needs(site, kubelet):
    rig = site.node("l4")
    flags = (f"--kubeconfig={rig.kubeconfig}", *kubelet.flags)
    rig.start(*flags)
    rig.wait_until_it_says("it refused our credential")
    assert "3 times in a row" in rig.wait_for_event("PodAnnotationFailing")
    kubelet.token.write_text("hunter-403")
    rig.wait_until_it_says("we lack the permission to get nodes/pods")
    kubelet.token.write_text("hunter-200")
    rig.wait_until_it_says("metadata_collector_pod_mapper_consecutive_failures 0.0", "/metrics")
    assert rig.agent.process.stop() == 0
    assert "hunter" not in rig.agent.process.log.read_text()

    kubelet.token.write_text("hunter-403")
    assert rig.launch(*flags, "--mode=none").process.wait() == 1
    assert "Pod device mapper failed 3 times" in rig.agent.logs()[-1]["msg"]
    assert rig.token not in kubelet.tokens

    kubelet.token.unlink()
    for agent, complaint in (
        (rig.launch(*flags), "cannot use the kubeconfig"),
        (rig.launch(env={"KUBELET_HOST": "127.0.0.1"}), "needs --kubelet-kubeconfig"),
    ):
        assert (agent.process.wait(), complaint in agent.logs()[-1]["msg"]) == (1, True)


def test_the_metadata_file_follows_the_hardware_and_outlasts_a_failing_driver(site, tmp_path):
    rig, path = site.node("h100:4,flex170"), tmp_path / "new/folder/gpu_metadata.json"
    rig.start(f"--output-path={path}", command=("sh", "-c", 'umask 077; exec "$@"', "sh", GPUYARD))
    first = until("the file", lambda: json.loads(path.read_text()))
    assert list(first)[:3] == ["version", "timestamp", "node_name"]
    assert (first["version"], first["node_name"], len(first["gpus"])) == ("1.0", rig.node.name, 4)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o644, 0o755]
    assert path.read_text().startswith('{\n  "version"')

    inode = path.stat().st_ino
    rig.host.fault(SLOTS[1], "lost")
    rig.wait_until_it_says('metadata_collector_nvidia_smi_failures_total{command="topo -m"}', "/metrics")
    assert path.stat().st_ino == inode
    with rig.host.change() as machine:
        del machine.cards[1]
    later = until("the new file", lambda: len((found := json.loads(path.read_text()))["gpus"]) == 3 and found)
    assert [(gpu["gpu_id"], gpu["pci_address"]) for gpu in later["gpus"]] == [
        (0, SLOTS[0]),
        (1, SLOTS[2]),
        (2, SLOTS[3]),
    ]
    assert [each.name for each in path.parent.iterdir()] == [path.name]


def test_a_driver_that_was_put_into_the_container_serves_where_the_host_shows_none(site):
    rig = site.node()
    rig.simulate("l4", driver_root="/opt/unheard-of")
    (folder,) = rig.host.root.glob("opt/unheard-of/usr/lib/*")
    site.open("none")
    rig.start("--mode=none", "--injected-driver", env={"GPUYARD_DRIVER_LIBRARY_PATH": str(folder)})
    assert (
        site.wait_for_phases(rig, "Ready")[0]["identity"]["serial"]
        == rig.host.machine.cards[0].nvml["serial"]
    )
