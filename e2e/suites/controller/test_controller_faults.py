import json
import re
import signal
import socket

import pytest

from e2e.sandbox.controller import ACCOUNT
from e2e.sandbox.controller_env import policy
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.kubeapi import AGENTS, GPU_CLASSES, PHYSICAL_GPUS, POLICIES, SLICES, KubeApi, claims, pods
from e2e.sandbox.names import NVIDIA
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until
from e2e.suites.api_proxy import EXPIRED, ApiProxy
from tests.support.policies import queues

IMPATIENT = "--api-timeout=2"


def proxied(fleet, watched):
    return fleet.enter_context(ApiProxy(fleet.cluster, fleet.cluster.token(ACCOUNT), watched))


def wait_for_gpus(fleet, count):
    until(f"{count} GPUs", lambda: fleet.settled()["gpus"] == count)


def test_a_watch_outlives_plain_text_errors_and_readiness_shows_them(fleet):
    proxy = proxied(fleet, "clusterpolicies")
    proxy.watch_answers += [(429, b"Too many requests, please try again later.")] * 1000
    controller = fleet.launch(kubeconfig=proxy.kubeconfig)
    until("the 429 to show", lambda: "got 429: Too many requests" in controller.get("/readyz").text)
    proxy.watch_answers[:] = [(403, b"Forbidden")] * 1000
    until("the 403 to show", lambda: "got 403: Forbidden" in controller.get("/readyz").text)
    assert (controller.get("/readyz").status_code, controller.get("/healthz").status_code) == (503, 200)
    fleet.api.create(POLICIES, policy())
    proxy.watch_answers.clear()
    fleet.wait_for("Ready", "Ready")
    controller.wait_ready()


def test_a_controller_that_starts_during_an_api_outage_stays_alive_and_stops_cleanly(fleet):
    unheard = fleet.enter_context(socket.socket())
    unheard.bind(("127.0.0.1", 0))
    kubeconfig = fleet.cluster.write_kubeconfig(
        "down", "none", f"https://127.0.0.1:{unheard.getsockname()[1]}"
    )
    controller = fleet.launch(kubeconfig=kubeconfig)
    until("it to say so", lambda: "watch: GET /api" in controller.get("/readyz").text)
    assert (controller.get("/healthz").status_code, controller.process.stop()) == (200, 0)


def test_a_watch_that_dies_ends_the_process(fleet):
    proxy = proxied(fleet, "nodes")
    proxy.watch_answers.append((200, b"<html>not JSON</html>\n"))
    controller = fleet.launch(kubeconfig=proxy.kubeconfig)
    assert controller.process.wait() == 1
    assert controller.logs()[-1]["level"] == "ERROR"
    controller.process.log.write_text("")  # Its traceback is expected.


def test_a_kind_that_discovery_misses_is_polled_and_fails_liveness(fleet):
    proxy = proxied(fleet, "clusterpolicies")
    groups = [group for group in fleet.api.get("/apis")["groups"] if group["name"] != "gpuyard.dev"]
    proxy.answers["/apis"] = json.dumps({"groups": groups}).encode()
    controller = fleet.start(IMPATIENT, "--stall-timeout=1", kubeconfig=proxy.kubeconfig)
    fleet.create()
    fleet.change(logLevel=4)
    until("it to show", lambda: "watch of clusterpolicies: no progress" in controller.get("/healthz").text)
    assert proxy.count("WATCH") == 0


@pytest.mark.parametrize("expiry", [(410, b"Gone"), (200, EXPIRED)], ids=["status", "event"])
def test_a_half_open_watch_is_given_up_and_the_relist_notices_a_deletion(fleet, expiry):
    proxy = proxied(fleet, "resourceslices")
    fleet.add_node("node")
    fleet.add_slice("node", 2)
    fleet.start(IMPATIENT, kubeconfig=proxy.kubeconfig)
    fleet.create()
    wait_for_gpus(fleet, 2)
    watches = proxy.count("WATCH")
    until("a fresh watch", lambda: proxy.count("WATCH") > watches)
    proxy.watch_answers.append(expiry)
    proxy.epoch += 1
    fleet.api.delete(f"{SLICES}/node-{NVIDIA}")
    wait_for_gpus(fleet, 0)
    until("the expiry to have been sent", lambda: not proxy.watch_answers)


def test_a_listing_or_a_watch_that_hangs_again_and_again_recovers_with_the_server(fleet):
    proxy = proxied(fleet, "nodes")
    proxy.held = "/api/v1/nodes"
    controller = fleet.launch(IMPATIENT, kubeconfig=proxy.kubeconfig)
    until("a third listing", lambda: proxy.waiting > 2)
    proxy.released.set()
    controller.wait_ready()
    until("a watch", lambda: proxy.count("WATCH"))

    proxy.waiting = 0
    proxy.released.clear()
    until("more tries than one watch has time for", lambda: proxy.waiting > 4)
    assert "GET /api/v1/nodes: the API server took more than 2 s" in controller.get("/readyz").text
    proxy.released.set()
    controller.wait_ready()


def test_an_idle_or_restarted_controller_writes_nothing_and_marks_nothing_that_it_does_not_own(fleet):
    for pattern in ("kueue*", "nfd*", "*servicemonitors*"):
        fleet.install_crds(pattern)
    proxy = proxied(fleet, "clusterpolicies")
    fleet.add_node("node")
    fleet.add_slice("node", 2)
    fleet.reserve("training", "node")
    fleet.add(GPU_CLASSES, "gold", apiVersion="gpuyard.dev/v1alpha1", kind="GPUClass")
    others = ("/api/v1/nodes/node", f"{pods('default')}/training", f"{claims('default')}/training")
    before = [fleet.api.get(path)["metadata"] for path in others]
    fleet.start()
    switches = dict.fromkeys(("useNFDLabeling", "resourceMonitoring", "prometheusIntegration"), True)
    fleet.create(**switches, **queues(a=["default/q"]))
    for condition in ("NodeFeatureRuleReady", "MonitoringReady", "GPUClassesReady"):
        fleet.wait_for(condition, "Applied")
    fleet.wait_for("KueueReady", "ConfigurationUnread")
    fleet.wait_for("Ready", "Ready")
    assert fleet.controller.process.stop() == 0

    proxy.held = PHYSICAL_GPUS  # A large fleet's take long to list.
    fleet.start("--resync-interval=0.1", kubeconfig=proxy.kubeconfig)
    until("many passes", lambda: proxy.count("GET") > 150)
    proxy.released.set()
    asked = proxy.count("GET")
    until("some more", lambda: proxy.count("GET") > asked + 60)
    assert set(proxy.requests) == {"GET", "WATCH", "DRY RUN"}
    assert proxy.count("DRY RUN") <= 2
    fleet.controller.process.stop()
    assert [fleet.api.get(path)["metadata"] for path in others] == before
    for path in others:
        fleet.api.delete(path)
        until(f"{path} to go", lambda: not fleet.api.exists(path))  # noqa: B023


@pytest.mark.skipif(bool(why_no_namespaces()), reason="the pod's token folder needs a mount namespace")
def test_in_a_cluster_a_rotated_token_is_read_again_by_the_watches_too(fleet, tmp_path):
    def watches_ended():
        metrics = fleet.api.send("GET", "/metrics").text
        return int(
            re.search(r'^apiserver_request_total.*"clusterpolicies".*"WATCH".* ([0-9]+)$', metrics, re.M)[1]
        )

    secrets, folder = "/api/v1/namespaces/gpuyard/secrets", "/run/secrets/kubernetes.io"
    fleet.add(secrets, "old-token")
    old = fleet.cluster.token(ACCOUNT, {"apiVersion": "v1", "kind": "Secret", "name": "old-token"})
    (tmp_path / "token").write_text(old)
    (tmp_path / "ca.crt").symlink_to(fleet.cluster.ca_file)
    as_in_a_pod = (
        *("env", "-u", "KUBECONFIG", "KUBERNETES_SERVICE_HOST=10.96.0.1", "KUBERNETES_SERVICE_PORT=443"),
        *("unshare", "--mount", "sh", "-ec"),
        f'mount -t tmpfs tmpfs /run; mkdir -p {folder}; ln -s "$0" {folder}/serviceaccount; exec "$@"',
        tmp_path,
    )
    fleet.start(IMPATIENT, "--log-level=debug", command=(*as_in_a_pod, GPUYARD))

    (tmp_path / "token").write_text(new := fleet.cluster.token(ACCOUNT))
    fleet.api.delete(f"{secrets}/old-token")
    with_old = KubeApi(fleet.cluster.space, fleet.cluster.server, fleet.cluster.ca_file, old)
    fleet.callback(with_old.close)
    until("the old token to be refused", lambda: with_old.send("GET", "/version", allow=401).is_error)
    before = watches_ended()
    until("a watch that began since", lambda: watches_ended() > before + 1)
    fleet.create()
    log = fleet.controller.process.log.read_text()
    assert (old in log, new in log, "got 401" in log) == (False,) * 3


def test_the_standby_takes_over_from_a_leader_that_stops_dies_or_is_cut_off(fleet):
    def leads(controller):
        return "leading" in controller.get("/readyz").text

    def replaced_by(standby, level):
        fleet.change(logLevel=level)
        assert (leads(standby), standby.logged("updated")["kind"]) == (True, "DaemonSet")

    flag, proxy = "--lease-duration=9", proxied(fleet, "none")
    first = fleet.start(flag)
    fleet.create()
    second = fleet.start(flag)
    assert (leads(first), leads(second)) == (True, False)
    first.process.stop(signal.SIGKILL)
    replaced_by(second, 4)

    third = fleet.start(flag, kubeconfig=proxy.kubeconfig)
    assert second.process.stop() == 0
    replaced_by(third, 0)

    fourth = fleet.start(flag)
    proxy.silent = True
    replaced_by(fourth, 4)
    assert not leads(third)
    assert fleet.api.get(AGENTS)["metadata"]["generation"] == 4
