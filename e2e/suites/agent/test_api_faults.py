"""The agent recovers from an API server that fails, hangs or expires its watches."""

import signal

import pytest

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.kubeapi import KubeApi
from e2e.sandbox.names import GPU
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.waiting import until
from e2e.suites.api_proxy import EXPIRED
from e2e.suites.scenario import Scenario


class TestPlainTextWatchErrors(Scenario):
    def test_readiness_shows_the_error(self, bare_node, proxy):
        bare_node.simulate("h100")
        proxy.watch_answers += [(429, b"Too many requests, please try again later.")] * 1000
        bare_node.start_agent(kubeconfig=proxy.kubeconfig)
        bare_node.wait_for_response(
            "slice watch: GET /apis/resource.k8s.io/v1/resourceslices got 429: Too many requests"
        )
        bare_node.wait_for_devices(GPU[:1])

    def test_the_watch_recovers(self, bare_node, proxy):
        bare_node.delete_slices()
        proxy.watch_answers[:] = [(403, b"Forbidden"), (200, b"<html>not JSON</html>\n"), (200, b"null\n")]
        bare_node.wait_for_devices(GPU[:1])
        until(
            "the watch to recover",
            lambda: not proxy.watch_answers and "watch" not in bare_node.agent.get("/readyz").text,
        )
        assert bare_node.agent.get("/healthz").is_success


@pytest.mark.parametrize("expiry", [(410, b"Gone"), (200, EXPIRED)], ids=["status", "event"])
def test_a_deletion_during_a_half_open_watch_is_noticed(bare_node, proxy, expiry):
    bare_node.simulate("h100")
    bare_node.start_agent("--api-timeout=1", kubeconfig=proxy.kubeconfig)
    bare_node.wait_for_devices(GPU[:1])
    until("the agent to be idle", lambda: proxy.count("WATCH") > 1)
    proxy.watch_answers.append(expiry)
    proxy.epoch += 1
    bare_node.delete_slices()
    bare_node.wait_for_devices(GPU[:1])
    bare_node.agent.logged("the API server took more than 4 s")
    assert not proxy.watch_answers


class TestSilentApiServer(Scenario):
    def test_prepare_fails_in_time(self, bare_node, proxy):
        bare_node.simulate("h100:2")
        bare_node.start_agent("--api-timeout=2", kubeconfig=proxy.kubeconfig)
        self.old = bare_node.allocate("old", GPU[0])
        self.new = bare_node.allocate("new", GPU[1])
        assert not bare_node.prepare(self.old).error
        proxy.silent = True
        assert "the API server took more than 2 s" in bare_node.prepare(self.new).error

    def test_unprepare_needs_no_api_server(self, bare_node):
        bare_node.unprepare(self.old)

    def test_prepare_works_once_the_server_answers(self, bare_node, proxy):
        proxy.silent = False
        assert not bare_node.prepare(self.new).error


def test_an_agent_that_starts_during_an_api_outage_catches_up(simulate):
    # A cluster of its own, since the scheduler too takes a while to get over this.
    with Cluster() as cluster:
        node = NodeEnv(cluster, cluster.add_bare_node("node"), "default", simulate)
        node.simulate("h100")
        cluster.api_server.stop(signal.SIGKILL)
        node.launch_agent()
        node.wait_for_response("Cannot connect")
        assert node.agent.get("/healthz").is_success
        cluster.start_api_server()
        node.wait_for_devices(GPU[:1])
        node.delete_slices()
        node.wait_for_devices(GPU[:1])


def test_in_a_cluster_a_rotated_token_is_read_again_when_the_old_one_is_refused(real_node, tmp_path):
    secrets = "/api/v1/namespaces/gpuyard/secrets"
    real_node.api.create(secrets, {"metadata": {"name": "old-token"}})
    old = real_node.cluster.token(bound_to={"apiVersion": "v1", "kind": "Secret", "name": "old-token"})
    (tmp_path / "token").write_text(old)
    (tmp_path / "ca.crt").symlink_to(real_node.cluster.ca_file)
    real_node.sandbox.space.run("mkdir", "-p", "/run/secrets/kubernetes.io")
    real_node.sandbox.space.run("ln", "-sfn", tmp_path, "/run/secrets/kubernetes.io/serviceaccount")
    real_node.simulate("h100")
    in_cluster = {"KUBERNETES_SERVICE_HOST": "10.96.0.1", "KUBERNETES_SERVICE_PORT": "443"}
    real_node.start_agent("--log-level=debug", kubeconfig=None, env=in_cluster)
    claim = real_node.allocate("a", GPU[0])

    (tmp_path / "token").write_text(new := real_node.cluster.token())
    real_node.api.delete(f"{secrets}/old-token")
    with_old = KubeApi(real_node.cluster.space, real_node.cluster.server, real_node.cluster.ca_file, old)
    until("the old token to be refused", lambda: with_old.send("GET", "/version", allow=401).is_error)
    with_old.close()

    assert not real_node.prepare(claim).error
    real_node.unprepare(claim)
    log = real_node.agent.process.log.read_text()
    assert old not in log
    assert new not in log
    assert "401" not in str([line["msg"] for line in real_node.agent.logs()])
