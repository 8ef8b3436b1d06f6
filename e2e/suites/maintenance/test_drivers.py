"""NVIDIA's driver, from its first install to its removal."""

import json
import signal
from contextlib import suppress

import pytest

from e2e.sandbox.kubeapi import DRIVERS, Refused, pods
from e2e.sandbox.names import GPU, NVIDIA_GPU
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.api_proxy import ApiProxy
from e2e.suites.maintenance.images import BROKEN, NEW, OLD, REPOSITORY, load_drivers
from e2e.suites.maintenance.node_pods import add_gpu_node, start_controller
from e2e.suites.scenario import Scenario

POOL = f"{DRIVERS}/h100"
STATE = "nvidia.com/gpu-driver-upgrade-state"
RESTART = "nvidia.com/gpu-driver-upgrade-requested"
SKIP_DRAIN = "nvidia.com/gpu-driver-upgrade-drain.skip"
NFD = "feature.node.kubernetes.io/pci-10de.present"
SETS = "/apis/apps/v1/namespaces/gpuyard/daemonsets"
DRIVER_CRD = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/gpudrivers.gpuyard.dev"


def put(env, name="h100", **spec):
    env.put_resource(DRIVERS, "GPUDriver", name, {"repository": REPOSITORY} | spec)


def is_accepted(env, **spec):
    with suppress(Refused):
        put(env, **spec)
        return True


def wait_for_steps(env, *wanted, saying=""):
    """Wait until the pool's nodes, in the order of their names, are in these steps."""

    def matches(status):
        steps = [entry["step"] for entry in sorted(status["nodes"], key=lambda entry: entry["node"])]
        return steps == list(wanted) and saying in json.dumps(status["nodes"])

    return env.wait_for_status(POOL, matches)


def driver_pods(env):
    items = env.api.get(pods("gpuyard"), labelSelector="app.kubernetes.io/name=gpuyard-driver")["items"]
    return {pod["spec"]["nodeName"]: pod["metadata"]["uid"] for pod in items}


class TestDriverUpgrade(Scenario):
    def planned(self, **options):
        return self.env.kubectl_gpu("upgrade", "plan", "--pool=h100", "--offline", **options)

    def test_the_first_install_drains_nothing(self, env, shared_kubelets):
        self.env = env
        for kubelet in shared_kubelets:
            load_drivers(kubelet)
        start_controller(env, disruption={"maxUnavailable": 2})
        self.first = add_gpu_node(env, shared_kubelets[0], "h100:2", driver=False)
        self.second = add_gpu_node(env, shared_kubelets[1], "h100", driver=False, mode="dp")
        self.first.run_pod_with_limits("no-gpu", {})

        # With no module loaded there is nothing to drain.
        policy = {"autoUpgrade": True, "maxUnavailable": 2, "podDeletion": {"force": True}}
        for node in (self.first, self.second):
            node.set_labels({NFD: "true"})
        put(env, version=OLD, nodeSelector={NFD: "true"}, upgradePolicy=policy)
        wait_for_steps(env, "Done", "Done")
        self.first.wait_for_devices(GPU[:2])
        self.second.wait_for_allocatable({NVIDIA_GPU: 1})
        assert self.first.events("GPUMaintenanceStarted") == []

    def test_a_change_that_the_driver_never_sees_restarts_nothing(self, env):
        self.first.create_pod("named")
        self.first.create_pod_with_template("templated")
        self.second.run_pod_with_limits("train", {NVIDIA_GPU: 1})
        self.first.wait_running("named")
        self.first.wait_running("templated")
        self.budget = env.block_eviction("train")
        self.before = driver_pods(env)
        self.second.set_unschedulable(True)

        # Neither another release of ours, nor a label that flaps, nor a field that the driver never sees.
        env.controller.daemon.process.stop()
        self.proxy = env.enter_context(ApiProxy(env.cluster, env.cluster.token("gpuyard-controller")))
        env.controller.start("--agent-priority-class=", kubeconfig=self.proxy.kubeconfig)
        self.first.set_labels({NFD: None})
        put(env, imagePullPolicy="Never")
        wait_for_steps(env, "Done", "Done")
        assert driver_pods(env) == self.before
        assert env.live_pods() == ["named", "no-gpu", "templated", "train"]

    def test_the_plan_names_the_pods_that_would_be_evicted(self, env):
        plan = env.kubectl_gpu("upgrade", "plan", "--pool=h100", f"--to={NEW}", "--offline").stdout
        assert f"{REPOSITORY}/driver:{NEW}-ubuntu24.04" in plan
        assert "default/templated" in plan
        assert "keep-train" in plan
        assert "no-gpu" not in plan

    def test_a_value_from_a_later_release_leaves_the_nodes_alone(self, env):
        assert "0 of 2 nodes" in self.planned().stdout
        relaxed = env.api.get(DRIVER_CRD)
        fields = relaxed["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"][
            "properties"
        ]
        fields["kernelModuleType"]["enum"].append("later")
        env.api.send("PUT", DRIVER_CRD, relaxed)
        until("the CRD to take the value", lambda: is_accepted(env, kernelModuleType="later"))
        wait_for_steps(env, "LeftAlone", "LeftAlone", saying="spec.kernelModuleType")
        env.controller.wait_for_condition("MaintenanceReady", "Invalid", "GPUDriver h100")
        assert "spec.kernelModuleType" in self.planned(code=1).stderr

    def test_a_change_that_is_reverted_while_paused_restarts_nothing(self, env):
        put(env, kernelModuleType="open", upgradePolicy={"paused": True})
        wait_for_steps(env, "Waiting", "Waiting")
        assert "2 of 2 nodes" in self.planned().stdout
        put(env, kernelModuleType=None, upgradePolicy={"paused": False})
        wait_for_steps(env, "Done", "Done")
        assert driver_pods(env) == self.before

    def test_a_broken_canary_stops_the_rollout(self, env):
        put(env, version=BROKEN, upgradePolicy={"timeoutSeconds": 5})
        wait_for_steps(env, "Failed", "Waiting", saying="the module does not build")
        assert "the canary node-0 has failed" in env.kubectl_gpu("upgrade", "status", code=3).stdout
        assert env.live_pods() == ["no-gpu", "train"]
        assert self.first.is_cordoned()
        assert self.first.taint_keys() == []
        self.first.wait_for_labels({STATE: "upgrade-failed"})
        env.controller.wait_for_condition("MaintenanceReady", "NodesFailed", "node-0")

    def test_reverting_returns_the_node_despite_a_failed_uncordon(self, env):
        self.proxy.refusals = [b'"unschedulable": null']
        put(env, version=OLD, upgradePolicy={"timeoutSeconds": 1200})
        wait_for_steps(env, "Done", "Done")
        until("the node to be back in service", self.first.is_in_service)
        assert self.proxy.refusals == []
        assert driver_pods(env)["node-1"] == self.before["node-1"]

    def test_a_paused_rollout_waits(self, env):
        env.kubectl_gpu("upgrade", "pause", "--pool=h100")
        put(env, version=NEW)
        wait_for_steps(env, "Waiting", "Waiting", saying="the upgrade is paused")

    def test_a_disruption_budget_holds_up_its_node(self, env):
        env.kubectl_gpu("upgrade", "resume", "--pool=h100")
        wait_for_steps(env, "Done", "Evicting", saying="keep-train")
        assert "default/train" in env.kubectl_gpu("upgrade", "status").stdout
        self.second.wait_for_condition("GPUMaintenance", "Evicting", "keep-train")

    def test_a_new_controller_waits_for_a_process_that_has_the_gpu_open(self, env):
        env.controller.daemon.process.stop(signal.SIGKILL)
        self.second.set_card(0, open_in=["miner"])
        env.api.delete(self.budget)
        env.controller.start()
        wait_for_steps(env, "Done", "Releasing", saying="still open in miner")

    def test_the_finished_upgrade_keeps_a_persons_cordon(self, env):
        self.second.set_card(0, open_in=[])
        assert wait_for_steps(env, "Done", "Done")["current"] == 2
        for node in (self.first, self.second):
            node.wait_for_labels({"nvidia.com/cuda.driver-version.full": NEW, STATE: "upgrade-done"})
            node.wait_for_condition("GPUValidated", "Passed", "nvidia cuda passed")
        assert self.first.is_in_service()
        assert self.second.is_cordoned()
        assert self.second.taint_keys() == []
        assert env.live_pods() == ["no-gpu"]

    def test_wait_for_completion_waits_under_the_cordon(self, env):
        for name in ("batch", "exempt"):
            self.first.create_pod_with_limits(name, {})
        self.first.run_pod("guarded")
        self.budget = env.block_eviction("guarded")
        for name, labels in (("batch", {"app": "batch"}), ("exempt", {SKIP_DRAIN: "true"})):
            self.first.wait_running(name)
            env.api.patch(f"{pods('default')}/{name}", {"metadata": {"labels": labels}})
        policy = {
            "waitForCompletion": {"podSelector": "app=batch"},
            "podDeletion": {"timeoutSeconds": 1},
            "drain": {"enable": True, "force": True},
        }
        put(env, upgradePolicy=policy)
        wait_for_steps(env, "Done", "Done")
        env.api.patch(self.first.path, {"metadata": {"annotations": {RESTART: "true"}}})
        wait_for_steps(env, "WaitingForJobs", "Done", saying="waiting for default/batch")
        assert self.first.is_cordoned()
        assert env.live_pods() == ["batch", "exempt", "guarded", "no-gpu"]

    def test_an_eviction_that_times_out_drains_the_whole_node(self, env):
        self.first.delete_pod("batch")
        wait_for_steps(env, "Draining", "Done", saying="keep-guarded")
        until_equal(env.live_pods, ["exempt", "guarded"])

    def test_the_drain_spares_a_pod_with_the_skip_label(self, env):
        env.api.delete(self.budget)
        wait_for_steps(env, "Done", "Done")
        assert env.live_pods() == ["exempt"]
        assert self.first.is_in_service()

    def test_deleting_the_pool_unloads_the_driver(self, env):
        env.api.delete(POOL)
        self.first.wait_for_labels(dict.fromkeys(("gpuyard.dev/driver", "gpuyard.dev/driver-loading", STATE)))
        assert self.first.kernel_drivers() == [None, None]


class TestDriverPools(Scenario):
    def test_only_nvidia_nodes_with_no_driver_get_one(self, env):
        start_controller(env)
        nodes = hosted, intel, plain, fast = [env.add_node(gpus) for gpus in ("l4", "flex170", "l4", "l4")]
        for node in (plain, fast):
            node.remove_driver()
        fast.set_labels({"tier": "fast"})
        for node in nodes:
            node.launch_agent()
        put(
            env,
            "fast",
            version="580",
            usePrecompiled=True,
            rdma={"enabled": True},
            nodeSelector={"tier": "fast"},
        )
        put(env, "rest", version=OLD)
        status = env.wait_for_status(f"{DRIVERS}/rest", lambda status: len(status["nodes"]) == 2)
        for node in (plain, fast):
            until("its label", lambda: "gpuyard.dev/driver" in node.labels())  # noqa: B023
        assert {
            "node": hosted.name,
            "step": "LeftAlone",
            "blocker": "its host already has a driver",
        } in status["nodes"]
        assert not any("gpuyard.dev/driver" in node.labels() for node in (hosted, intel))

    def test_each_pool_gets_the_image_for_its_nodes(self, env):
        until("both DaemonSets", lambda: len(env.names(SETS)) == 3)
        sets = env.api.get(SETS, labelSelector="app.kubernetes.io/name=gpuyard-driver")["items"]
        assert [[c["image"] for c in item["spec"]["template"]["spec"]["containers"]] for item in sets] == [
            [f"{REPOSITORY}/driver:580-6.12.0-simulated-ubuntu24.04"] * 2,
            [f"{REPOSITORY}/driver:{OLD}-ubuntu24.04"],
        ]

    def test_the_plan_lists_the_pools_after_a_typo(self, env):
        assert "there are: fast, rest" in env.kubectl_gpu("upgrade", "plan", "--pool=typo", code=1).stderr

    def test_a_version_that_is_no_tag_is_refused(self, env):
        with pytest.raises(Refused, match=r"spec\.version"):
            put(env, "rest", version="1; reboot")

    def test_the_daemon_sets_go_with_their_pools(self, env):
        env.api.delete(DRIVERS)
        until("the DaemonSets to go", lambda: env.names(SETS) == ["gpuyard-agent"])
        env.api.delete(pods("gpuyard"), gracePeriodSeconds="0")  # These nodes have no kubelet to end them.
