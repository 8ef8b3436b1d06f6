"""Every fault under traffic: briefly, or over and over for SOAK_MINUTES. SOAK_SEED picks another order."""

import os
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from functools import partial
from random import Random
from typing import NamedTuple

import pytest

from e2e.sandbox import product_image
from e2e.sandbox.cluster import DRA_GATES, cluster_with_accounts
from e2e.sandbox.cluster_env import ClusterEnv
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.names import I915, NVIDIA_GPU
from e2e.sandbox.process_usage import anonymous_mib, descriptors
from e2e.sandbox.processes import children, why_no_namespaces
from e2e.sandbox.programs import PROJECT
from e2e.sandbox.waiting import NotYet, until, until_equal
from e2e.suites.scenario import Scenario
from e2e.suites.soak.faults import OTHER_FAULTS, RESTARTING_FAULTS, FaultInjector
from e2e.suites.soak.isolation_checker import IsolationChecker
from e2e.suites.soak.traffic import KINDS, Traffic

SECONDS = float(os.environ.get("SOAK_MINUTES") or 0) * 60
SEED = int(os.environ.get("SOAK_SEED") or 0)
KINDS_THAT_NEED_A_GPU_ALONE = ("whole", "mixed", "mig", "mig-large", "sliced", "mps", "vfio", "class")
MAX_GROWTH_MIB = 10
MAX_GROWTH_DESCRIPTORS = 10
NEW_NVML_PROCESS_MIB = 12
DISRUPTIONS = "/api/v1/namespaces/gpuyard/configmaps/gpuyard-disruptions"
# A failure in a long run is hard to repeat, and any later run of pytest may delete a temporary folder.
KEPT_LOGS = PROJECT / "build/soak-logs"


@pytest.fixture(scope="class")
def cluster():
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with cluster_with_accounts(*DRA_GATES) as cluster:
        cluster.kubectl("label", "namespace", "default", "resource.kubernetes.io/admin-access=true")
        yield cluster
        if SECONDS:
            shutil.rmtree(KEPT_LOGS, ignore_errors=True)
            for logs in (cluster.folder / "logs", *cluster.folder.glob("node-*/logs")):
                shutil.copytree(logs, KEPT_LOGS / logs.parent.name)


@pytest.fixture(scope="class")
def env(cluster, network, tmp_path):
    """The cluster goes at the end too, so nothing in it is removed."""
    with closing(ClusterEnv(cluster, tmp_path)) as env:
        env.keep_history_across_restarts()
        yield env


@pytest.fixture(scope="class")
def faults(env):
    faults = FaultInjector(env, Random(SEED))
    faults.dra_node.sandbox.ctr("images", "import", product_image.archive())  # The MPS pods run it.
    return faults


@pytest.fixture(scope="class")
def checker(env, faults):
    with IsolationChecker(env.nodes) as checker:
        yield checker


@pytest.fixture(scope="class")
def traffic(env):
    return Traffic(env.api, Random(SEED))


class Usage(NamedTuple):
    mib: float
    descriptors: int


def usage(faults):
    """Return each daemon's own usage. An agent's NVML process comes and goes with every VFIO claim."""
    return {
        name: Usage(round(anonymous_mib(process.pid), 1), descriptors(process.pid))
        for name, process in faults.daemons().items()
    }


def pending_pods(env, *, only_scheduled):
    """Return their names. Each is also changed, or the kubelet would wait over a minute to try it again."""
    pending = [
        pod["metadata"]
        for pod in env.api.get("/api/v1/pods", fieldSelector="status.phase=Pending")["items"]
        if pod["spec"].get("nodeName") or not only_scheduled
    ]
    for pod in pending:
        path = f"{pods(pod['namespace'])}/{pod['name']}"
        env.api.patch(path, {"metadata": {"labels": {"try": str(time.time())}}})
    return [pod["name"] for pod in pending]


def wait_until_no_pod_is_pending(env, *, only_scheduled):
    try:
        until_equal(partial(pending_pods, env, only_scheduled=only_scheduled), [])
    except TimeoutError as error:
        error.add_note(env.cluster.kubectl("describe", "pods,daemonsets,resourceclaims", "--all-namespaces"))
        raise


def delete_pods(env):
    env.api.delete(pods("default"))
    until_equal(lambda: env.names(pods("default")) + env.names(claims("default")), [])


def leftovers(node):
    """Return what claims and faults have left on the node, by kind."""
    cards = node.host.machine.cards

    def has_settings(card):
        return {node.host.setting(card, name) for name in ("timeslice", "mode")} - {None, "0", "DEFAULT"}

    found = {
        "CDI specs": [path.name for path in node.sandbox.cdi_dir.glob("gpuyard*claim*")],
        "prepared claims": list(node.prepared_claims()),
        "partitions": [instance for index in range(3) for instance in node.mig_instances(index)],
        "bound to VFIO": [card.address for card in cards if "vfio" in str(card.driver)],
        "changed settings": [card.address for card in cards if "uuid" in card.nvml and has_settings(card)],
        "taints": [*node.device_taints(), *node.taint_keys()],
        "not ready": [
            gpu["metadata"]["name"] for gpu in node.physical_gpus() if gpu["status"].get("phase") != "Ready"
        ],
    }
    return {kind: items for kind, items in found.items() if items}


@pytest.mark.timeout(SECONDS + 900)
class TestSoak(Scenario):
    def test_the_daemons_outlive_every_fault(self, faults, checker, traffic):
        random = Random(SEED)
        began = time.monotonic()

        def inject(*names):
            for name in random.sample(names, len(names)):
                print(f"{time.strftime('%T')} {name}", flush=True)
                with getattr(faults, name)():
                    traffic.wait_steps(random.randint(2, 8 if SECONDS else 3))
                traffic.wait_steps(random.randint(1, 8 if SECONDS else 2))
                assert [daemon for daemon, process in faults.daemons().items() if not process.running()] == []
                assert not checker.conflicts

        with traffic:
            traffic.wait_steps(4)
            inject(*RESTARTING_FAULTS)
            while time.monotonic() - began < SECONDS / 2:
                inject(*RESTARTING_FAULTS, *OTHER_FAULTS)
            # From here on the same processes run, so their growth shows. A new process grows by some MiB
            # when it first meets each fault and each kind of pod, so the first round is not measured.
            inject(*OTHER_FAULTS)
            self.usage_before = usage(faults)
            inject(*OTHER_FAULTS)
            while time.monotonic() - began < SECONDS:
                inject(random.choice(OTHER_FAULTS))

    def test_no_scheduled_pod_is_stuck(self, env):
        wait_until_no_pod_is_pending(env, only_scheduled=True)
        delete_pods(env)

    def test_a_new_pod_of_every_kind_runs(self, env, faults, traffic):
        # If a pod with an extended resource was deleted while it was being bound, the scheduler of 1.34
        # keeps its GPU for two minutes, and does not then retry the pods that wait for it.
        env.cluster.scheduler.stop(signal.SIGKILL)
        env.cluster.start_scheduler()
        faults.dp_node.wait_for_allocatable({NVIDIA_GPU: 2, I915: 1})
        # Three pods that each need a GPU alone are sure to fit at once.
        alone = [kind for kind in KINDS if kind in KINDS_THAT_NEED_A_GPU_ALONE]
        batches = [alone[start : start + 3] for start in range(0, len(alone), 3)]
        batches[-1] += [kind for kind in KINDS if kind not in alone]
        for batch in batches:
            names = [traffic.submit(kind) for kind in batch]
            wait_until_no_pod_is_pending(env, only_scheduled=False)
            assert {faults.dra_node.pod(name)["status"]["phase"] for name in names} == {"Running"}
            delete_pods(env)

    def test_no_gpu_was_given_twice(self, checker):
        assert not checker.conflicts

    def test_nothing_is_left_on_the_nodes(self, env):
        for node in env.nodes:
            until_equal(partial(leftovers, node), {})

    def test_none_of_the_controllers_pods_is_left(self, env):
        until_equal(
            lambda: [name for name in env.names(pods("gpuyard")) if not name.startswith("anchor")], []
        )

    def test_no_node_keeps_a_place_in_the_disruption_budget(self, env):
        def is_empty():
            return not env.api.exists(DISRUPTIONS) or "node-" not in str(env.api.get(DISRUPTIONS)["data"])

        until("the budget to be empty", is_empty)

    def test_the_history_has_all_that_the_journals_have(self, env, faults, tmp_path):
        def missing(node):
            copy = shutil.copy(node.state_dir / "journal.db", tmp_path)
            try:
                with closing(sqlite3.connect(copy)) as journal:
                    in_journal = set(journal.execute("SELECT kind, started, ended FROM spans"))
            except sqlite3.DatabaseError as error:  # The file was copied during a write.
                raise NotYet(error) from None
            query = f"SELECT kind, started, ended FROM gpuyard_spans WHERE node = '{node.name}'"
            return in_journal - set(faults.postgres.query("postgres", query))

        for node in env.nodes:
            until_equal(partial(missing, node), set())

    def test_the_history_shows_no_pod_as_still_running(self, faults):
        query = "SELECT pod FROM gpuyard_spans WHERE kind = 'hold' AND ended IS NULL"
        until_equal(lambda: faults.postgres.query("postgres", query), [])

    def test_each_pod_that_ran_is_in_the_history_or_in_one_of_its_gaps(self, faults, checker):
        query = partial(faults.postgres.query, "postgres")
        recorded = {pod for (pod,) in query("SELECT pod FROM gpuyard_spans WHERE kind = 'hold'")}
        gaps = query("SELECT node, started, ended FROM gpuyard_spans WHERE kind = 'gap'")

        def is_in_a_gap(node, moment):
            return any(node == gap_node and start - 5 <= moment <= end + 5 for gap_node, start, end in gaps)

        unrecorded = {pod: place for pod, place in checker.seen.items() if f"default/{pod}" not in recorded}
        assert {pod: place for pod, place in unrecorded.items() if not is_in_a_gap(*place)} == {}
        assert len(checker.seen) - len(unrecorded) >= len(KINDS) - 2

    def test_metrics_still_reach_the_otlp_gateway(self, faults):
        until("a metric", lambda: faults.gateway.metric("gpuyard_gpu_healthy"))

    def test_no_daemon_leaks_file_descriptors(self, faults):
        def leaking():
            return {
                name: now
                for name, now in usage(faults).items()
                if now.descriptors > self.usage_before[name].descriptors + MAX_GROWTH_DESCRIPTORS
            }

        until_equal(leaking, {})

    def test_no_daemon_leaks_memory(self, faults, checker, traffic):
        before = self.usage_before
        after = usage(faults)
        print(f"{traffic.steps} pods were created, and {len(checker.seen)} ran. {before} -> {after}")
        assert [name for name in after if after[name].mib > before[name].mib + MAX_GROWTH_MIB] == []

    def test_each_agent_has_one_nvml_process_which_has_not_grown(self, env):
        def only_child_mib(node):
            found = children(node.agent.process.pid)
            if len(found) != 1:
                raise NotYet(found)
            return anonymous_mib(found[0])

        for node in env.nodes:
            mib = until("one NVML process", partial(only_child_mib, node))
            assert mib <= NEW_NVML_PROCESS_MIB + MAX_GROWTH_MIB

    def test_no_daemon_has_logged_a_traceback(self, env):
        daemons = [*env.controller.daemons, *(agent for node in env.nodes for agent in node.agents)]
        assert [line for daemon in daemons for line in daemon.tracebacks()] == []
