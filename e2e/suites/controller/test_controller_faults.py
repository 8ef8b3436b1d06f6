"""The controller under a failing API server, a restart and a change of leader."""

import json
import re
import signal
import socket

import pytest

from e2e.sandbox.controller import ACCOUNT
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.kubeapi import (
    AGENTS,
    CLASSES,
    GPU_CLASSES,
    PHYSICAL_GPUS,
    POLICIES,
    SLICES,
    KubeApi,
    claims,
    pods,
)
from e2e.sandbox.manifests import policy
from e2e.sandbox.metrics import parse_samples
from e2e.sandbox.names import NVIDIA
from e2e.sandbox.peer_crds import KUEUE_CRDS, NFD_CRDS, SERVICE_MONITOR
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until
from e2e.suites.api_proxy import EXPIRED, ApiProxy
from e2e.suites.scenario import Scenario
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION
from gpuyard.domain.node_annotations import ActiveMaintenance, MaintenanceState, to_annotation
from tests.support.policies import queues

SHORT_API_TIMEOUT = "--api-timeout=2"


def proxied(env, watched):
    return env.enter_context(ApiProxy(env.cluster, env.cluster.token(ACCOUNT), watched))


def wait_for_gpus(env, count):
    until(f"{count} GPUs", lambda: env.controller.policy_status()["gpus"] == count)


def reconcile_count(metrics_text):
    return parse_samples(metrics_text, "gpuyard_controller_reconcile_duration_seconds_count")[0].value


class TestPlainTextWatchErrors(Scenario):
    def test_readiness_shows_them(self, env):
        self.proxy = proxied(env, "clusterpolicies")
        self.proxy.watch_answers += [(429, b"Too many requests, please try again later.")] * 1000
        self.controller = env.controller.launch(kubeconfig=self.proxy.kubeconfig)
        until("the 429 to show", lambda: "got 429: Too many requests" in self.controller.get("/readyz").text)
        self.proxy.watch_answers[:] = [(403, b"Forbidden")] * 1000
        until("the 403 to show", lambda: "got 403: Forbidden" in self.controller.get("/readyz").text)
        assert self.controller.get("/readyz").status_code == 503
        assert self.controller.get("/healthz").status_code == 200

    def test_the_watch_recovers(self, env):
        env.api.create(POLICIES, policy())
        self.proxy.watch_answers.clear()
        env.controller.wait_for_condition("Ready", "Ready")
        self.controller.wait_ready()


def test_a_controller_that_starts_during_an_api_outage_stays_alive_until_stopped(env):
    unheard = env.enter_context(socket.socket())
    unheard.bind(("127.0.0.1", 0))
    kubeconfig = env.cluster.write_kubeconfig("down", "none", f"https://127.0.0.1:{unheard.getsockname()[1]}")
    controller = env.controller.launch(kubeconfig=kubeconfig)
    until("it to say so", lambda: "watch: GET /api" in controller.get("/readyz").text)
    assert controller.get("/healthz").status_code == 200
    assert controller.process.stop() == 0


@pytest.mark.parametrize("watched", ["nodes", "clusterpolicies"], ids=["informer", "kopf"])
def test_a_watch_that_gets_garbage_is_started_again(env, watched):
    proxy = proxied(env, watched)
    proxy.watch_answers.append((200, b"<html>not JSON</html>\n"))
    controller = env.controller.launch(kubeconfig=proxy.kubeconfig)
    until("a second watch", lambda: proxy.count("WATCH") > 1)
    controller.wait_ready()
    assert "WARNING" in {line["level"] for line in controller.logs()}
    env.add_node_object("node")
    env.add_slice("node", 2)
    env.controller.create_policy()
    wait_for_gpus(env, 2)


def test_a_kind_that_discovery_misses_is_polled_with_a_failing_liveness_probe(env):
    proxy = proxied(env, "clusterpolicies")
    groups = [group for group in env.api.get("/apis")["groups"] if group["name"] != "gpuyard.dev"]
    proxy.answers["/apis"] = json.dumps({"groups": groups}).encode()
    controller = env.controller.start(SHORT_API_TIMEOUT, "--stall-timeout=1", kubeconfig=proxy.kubeconfig)
    env.controller.create_policy()
    env.controller.change_policy(logLevel=4)
    until("it to show", lambda: "watch of clusterpolicies: no progress" in controller.get("/healthz").text)
    assert proxy.count("WATCH") == 0


@pytest.mark.parametrize("expiry", [(410, b"Gone"), (200, EXPIRED)], ids=["status", "event"])
def test_a_deletion_during_a_half_open_watch_is_noticed(env, expiry):
    proxy = proxied(env, "resourceslices")
    env.add_node_object("node")
    env.add_slice("node", 2)
    env.controller.start(SHORT_API_TIMEOUT, kubeconfig=proxy.kubeconfig)
    env.controller.create_policy()
    wait_for_gpus(env, 2)
    watches = proxy.count("WATCH")
    until("a fresh watch", lambda: proxy.count("WATCH") > watches)
    proxy.watch_answers.append(expiry)
    proxy.epoch += 1
    env.api.delete(f"{SLICES}/node-{NVIDIA}")
    wait_for_gpus(env, 0)
    until("the expiry to have been sent", lambda: not proxy.watch_answers)


def test_a_custom_resource_deleted_while_kopfs_watch_was_down_is_noticed(env):
    def generated_classes():
        return env.api.get(CLASSES, labelSelector="gpuyard.dev/part=gpu-class")["items"]

    proxy = proxied(env, "gpuclasses")
    env.add_object(GPU_CLASSES, "gold", apiVersion="gpuyard.dev/v1alpha1", kind="GPUClass")
    env.controller.start(SHORT_API_TIMEOUT, kubeconfig=proxy.kubeconfig)
    env.controller.create_policy()
    until("the class's DeviceClasses", generated_classes)
    proxy.watch_answers += [(429, b"Too many requests")] * 1000
    until("the watch to be down", lambda: len(proxy.watch_answers) < 1000)
    env.api.delete(f"{GPU_CLASSES}/gold")
    proxy.watch_answers[:] = [(200, EXPIRED)]
    until("the DeviceClasses to go", lambda: not generated_classes())


def test_maintenance_resumes_after_a_restart_while_the_policys_reconcile_fails(env):
    env.add_node_object("node")
    env.controller.start()
    env.controller.create_policy(resourceMonitoring=True, prometheusIntegration=True)
    assert env.controller.daemon.process.stop() == 0
    # The last controller cordoned the node for an update that has since been deleted.
    maintenance = ActiveMaintenance(
        owner="firmware/deleted",
        revision="1",
        vendor="intel",
        step="Evicting",
        started=1,
        since=1,
        cordoned=True,
    )
    annotations = {MAINTENANCE_ANNOTATION: to_annotation(MaintenanceState(current=maintenance))}
    env.api.patch(
        "/api/v1/nodes/node", {"metadata": {"annotations": annotations}, "spec": {"unschedulable": True}}
    )

    proxy = proxied(env, "none")
    proxy.answers["/api/v1/namespaces/gpuyard/secrets/gpuyard-metrics-reader"] = b"not JSON"
    controller = env.controller.start(kubeconfig=proxy.kubeconfig)
    until(
        "the node to be uncordoned",
        lambda: not env.api.get("/api/v1/nodes/node")["spec"].get("unschedulable"),
    )
    until("the failure to show", lambda: "reconcile: it is failing" in controller.get("/readyz").text)
    text = controller.get("/metrics").text
    (errors,) = parse_samples(text, "gpuyard_controller_reconcile_errors_total")
    assert errors.value == reconcile_count(text)
    proxy.answers.clear()


class TestHangingRequests(Scenario):
    def test_a_listing_recovers_with_the_server(self, env):
        self.proxy = proxied(env, "nodes")
        self.proxy.held = "/api/v1/nodes"
        self.controller = env.controller.launch(SHORT_API_TIMEOUT, kubeconfig=self.proxy.kubeconfig)
        until("a third listing", lambda: self.proxy.waiting > 2)
        self.proxy.released.set()
        self.controller.wait_ready()
        until("a watch", lambda: self.proxy.count("WATCH"))

    def test_a_watch_recovers_with_the_server(self):
        self.proxy.waiting = 0
        self.proxy.released.clear()
        until("more tries than one watch has time for", lambda: self.proxy.waiting > 4)
        assert "GET /api/v1/nodes: the API server took more than 2 s" in self.controller.get("/readyz").text
        self.proxy.released.set()
        self.controller.wait_ready()


class TestSettledCluster(Scenario):
    def reconciles(self, env):
        return reconcile_count(env.controller.daemon.get("/metrics").text)

    def wait_for_reconciles(self, env, count):
        self.reconciles_before = self.reconciles(env)
        until(f"{count} reconciles", lambda: self.reconciles(env) >= self.reconciles_before + count)

    def test_the_policy_settles_with_every_peer_installed(self, env):
        env.install_peer_crds(*KUEUE_CRDS, *NFD_CRDS, SERVICE_MONITOR)
        self.proxy = proxied(env, "clusterpolicies")
        env.add_node_object("node")
        env.add_slice("node", 2)
        env.add_reserved_claim("training", "node")
        env.add_object(GPU_CLASSES, "gold", apiVersion="gpuyard.dev/v1alpha1", kind="GPUClass")
        self.others = ("/api/v1/nodes/node", f"{pods('default')}/training", f"{claims('default')}/training")
        self.before = [env.api.get(path)["metadata"] for path in self.others]
        env.controller.start()
        switches = dict.fromkeys(("useNFDLabeling", "resourceMonitoring", "prometheusIntegration"), True)
        env.controller.create_policy(**switches, **queues(a=["default/q"]))
        for condition in ("NodeFeatureRuleReady", "MonitoringReady", "GPUClassesReady"):
            env.controller.wait_for_condition(condition, "Applied")
        env.controller.wait_for_condition("KueueReady", "ConfigurationUnread")
        env.controller.wait_for_condition("Ready", "Ready")
        assert env.controller.daemon.process.stop() == 0

    def test_a_restarted_controller_writes_nothing(self, env):
        self.proxy.held = PHYSICAL_GPUS  # A large fleet's PhysicalGPUs take long to list.
        env.controller.start("--resync-interval=0.1", kubeconfig=self.proxy.kubeconfig)
        self.wait_for_reconciles(env, 10)
        self.proxy.released.set()
        self.wait_for_reconciles(env, 5)
        assert set(self.proxy.requests) == {"GET", "WATCH", "DRY RUN"}
        assert self.proxy.count("DRY RUN") <= 2

    def test_a_reconcile_lists_nothing_that_is_watched(self, env):
        before = self.proxy.count("GET")
        self.wait_for_reconciles(env, 10)
        # Each reconcile gets the metrics Secret. One that listed the kinds that we make would send 14 more.
        assert self.proxy.count("GET") - before < 3 * (self.reconciles(env) - self.reconciles_before)
        env.controller.daemon.process.stop()

    def test_it_has_marked_nothing_that_it_does_not_own(self, env):
        assert [env.api.get(path)["metadata"] for path in self.others] == self.before
        for path in self.others:
            env.api.delete(path)
            until(f"{path} to go", lambda: not env.api.exists(path))  # noqa: B023


@pytest.mark.skipif(bool(why_no_namespaces()), reason="the pod's token folder needs a mount namespace")
def test_in_a_cluster_a_rotated_token_is_read_again_by_the_watches_too(env, tmp_path):
    def watches_ended():
        metrics = env.api.send("GET", "/metrics").text
        return int(
            re.search(r'^apiserver_request_total.*"clusterpolicies".*"WATCH".* ([0-9]+)$', metrics, re.M)[1]
        )

    secrets = "/api/v1/namespaces/gpuyard/secrets"
    folder = "/run/secrets/kubernetes.io"
    env.add_object(secrets, "old-token")
    old = env.cluster.token(ACCOUNT, {"apiVersion": "v1", "kind": "Secret", "name": "old-token"})
    (tmp_path / "token").write_text(old)
    (tmp_path / "ca.crt").symlink_to(env.cluster.ca_file)
    as_in_a_pod = (
        *("env", "-u", "KUBECONFIG", "KUBERNETES_SERVICE_HOST=10.96.0.1", "KUBERNETES_SERVICE_PORT=443"),
        *("unshare", "--mount", "sh", "-ec"),
        f'mount -t tmpfs tmpfs /run; mkdir -p {folder}; ln -s "$0" {folder}/serviceaccount; exec "$@"',
        tmp_path,
    )
    env.controller.start(SHORT_API_TIMEOUT, "--log-level=debug", command=(*as_in_a_pod, GPUYARD))

    new = env.cluster.token(ACCOUNT)
    (tmp_path / "token").write_text(new)
    env.api.delete(f"{secrets}/old-token")
    with_old = KubeApi(env.cluster.space, env.cluster.server, env.cluster.ca_file, old)
    env.callback(with_old.close)
    until("the old token to be refused", lambda: with_old.send("GET", "/version", allow=401).is_error)
    before = watches_ended()
    until("a watch that began since", lambda: watches_ended() > before + 1)
    env.controller.create_policy()
    log = env.controller.daemon.process.log.read_text()
    assert old not in log
    assert new not in log
    assert "got 401" not in log


class TestFailover(Scenario):
    def leads(self, controller):
        return "leading" in controller.get("/readyz").text

    def replaced_by(self, standby, level):
        self.env.controller.change_policy(logLevel=level)
        assert self.leads(standby)
        assert standby.logged("updated")["kind"] == "DaemonSet"

    def test_the_standby_takes_over_from_a_leader_that_dies(self, env):
        self.env = env
        self.flag = "--lease-duration=9"
        self.proxy = proxied(env, "none")
        first = env.controller.start(self.flag)
        env.controller.create_policy()
        self.second = env.controller.start(self.flag)
        assert self.leads(first)
        assert not self.leads(self.second)
        first.process.stop(signal.SIGKILL)
        self.replaced_by(self.second, 4)

    def test_the_standby_takes_over_from_a_leader_that_stops(self, env):
        self.third = env.controller.start(self.flag, kubeconfig=self.proxy.kubeconfig)
        assert self.second.process.stop() == 0
        self.replaced_by(self.third, 0)

    def test_the_standby_takes_over_from_a_leader_that_is_cut_off(self, env):
        fourth = env.controller.start(self.flag)
        self.proxy.silent = True
        self.replaced_by(fourth, 4)
        assert not self.leads(self.third)
        assert env.api.get(AGENTS)["metadata"]["generation"] == 4
