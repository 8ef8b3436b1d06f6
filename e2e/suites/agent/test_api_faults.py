import signal

import pytest

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.kubeapi import KubeApi
from e2e.sandbox.names import GPU
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.waiting import until
from e2e.suites.api_proxy import EXPIRED


def test_the_watch_outlives_plain_text_errors_and_readiness_shows_them(bare, proxy):
    bare.simulate("h100")
    proxy.watch_answers += [(429, b"Too many requests, please try again later.")] * 1000
    bare.start(kubeconfig=proxy.kubeconfig)
    bare.wait_until_it_says(
        "slice watch: GET /apis/resource.k8s.io/v1/resourceslices got 429: Too many requests"
    )
    bare.wait_for_offer(GPU[:1])
    bare.delete_slices()
    proxy.watch_answers[:] = [(403, b"Forbidden"), (200, b"<html>not JSON</html>\n"), (200, b"null\n")]
    bare.wait_for_offer(GPU[:1])
    until(
        "the watch to recover",
        lambda: not proxy.watch_answers and "watch" not in bare.agent.get("/readyz").text,
    )
    assert bare.agent.get("/healthz").is_success


@pytest.mark.parametrize("expiry", [(410, b"Gone"), (200, EXPIRED)], ids=["status", "event"])
def test_a_half_open_watch_is_given_up_and_the_relist_notices_a_deletion(bare, proxy, expiry):
    bare.simulate("h100")
    bare.start("--api-timeout=1", kubeconfig=proxy.kubeconfig)
    bare.wait_for_offer(GPU[:1])
    until("the agent to be idle", lambda: proxy.count("WATCH") > 1)
    proxy.watch_answers.append(expiry)
    proxy.epoch += 1
    bare.delete_slices()
    bare.wait_for_offer(GPU[:1])
    bare.agent.logged("the API server took more than 4 s")
    assert not proxy.watch_answers


def test_with_a_silent_api_server_prepare_fails_in_time_and_unprepare_works(bare, proxy):
    bare.simulate("h100:2")
    bare.start("--api-timeout=2", kubeconfig=proxy.kubeconfig)
    old, new = bare.allocate("old", GPU[0]), bare.allocate("new", GPU[1])
    assert not bare.prepare(old).error
    proxy.silent = True
    assert "the API server took more than 2 s" in bare.prepare(new).error
    bare.unprepare(old)
    proxy.silent = False
    assert not bare.prepare(new).error


def test_an_agent_that_starts_during_an_api_outage_stays_alive_and_catches_up(simulate):
    # A cluster of its own, since the scheduler too takes a while to get over this.
    with Cluster() as cluster:
        rig = NodeEnv(cluster, cluster.add_bare_node("node"), "default", simulate)
        rig.simulate("h100")
        cluster.api_server.stop(signal.SIGKILL)
        rig.launch()
        rig.wait_until_it_says("Cannot connect")
        assert rig.agent.get("/healthz").is_success
        cluster.start_api_server()
        rig.wait_for_offer(GPU[:1])
        rig.delete_slices()
        rig.wait_for_offer(GPU[:1])


def test_in_a_cluster_a_rotated_token_is_read_again_when_the_old_one_is_refused(real, tmp_path):
    secrets = "/api/v1/namespaces/gpuyard/secrets"
    real.api.create(secrets, {"metadata": {"name": "old-token"}})
    old = real.cluster.token(bound_to={"apiVersion": "v1", "kind": "Secret", "name": "old-token"})
    (tmp_path / "token").write_text(old)
    (tmp_path / "ca.crt").symlink_to(real.cluster.ca_file)
    real.node.space.run("mkdir", "-p", "/run/secrets/kubernetes.io")
    real.node.space.run("ln", "-sfn", tmp_path, "/run/secrets/kubernetes.io/serviceaccount")
    real.simulate("h100")
    in_cluster = {"KUBERNETES_SERVICE_HOST": "10.96.0.1", "KUBERNETES_SERVICE_PORT": "443"}
    real.start("--log-level=debug", kubeconfig=None, env=in_cluster)
    claim = real.allocate("a", GPU[0])

    (tmp_path / "token").write_text(new := real.cluster.token())
    real.api.delete(f"{secrets}/old-token")
    with_old = KubeApi(real.cluster.space, real.cluster.server, real.cluster.ca_file, old)
    until("the old token to be refused", lambda: with_old.send("GET", "/version", allow=401).is_error)
    with_old.close()

    assert not real.prepare(claim).error
    real.unprepare(claim)
    log = real.agent.process.log.read_text()
    assert (old in log, new in log, "401" in str([line["msg"] for line in real.agent.logs()])) == (False,) * 3
