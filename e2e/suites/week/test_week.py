"""Ten tasks, typed as an engineer would. Each test's docstring and commands are a section of the docs."""

import csv
import json
import time

import pytest
import yaml

from e2e.sandbox.controller_env import NO_NODE
from e2e.sandbox.kubeapi import DRIVERS, claims, pods
from e2e.sandbox.manifests import SLEEP_FOREVER, request
from e2e.sandbox.names import GPU, INTEL, NVIDIA_GPU, SLOTS
from e2e.sandbox.nodes import CONTROL_PLANE_ADDRESS
from e2e.sandbox.peer_crds import KUEUE_CRDS
from e2e.sandbox.waiting import until
from e2e.suites.maintenance import images
from e2e.suites.maintenance.node_pods import HOST_ROOT, add_gpu_node
from e2e.suites.scenario import Scenario
from gpuyard.allocator.kueue.mappings import mapping_lines
from gpuyard.api.timestamps import timestamp

TRAINING = "vision/train-7"
DRIVER = {"nodeSelector": {"pool": "h100"}, "repository": images.REPOSITORY, "version": images.OLD}
AGENT_FLAGS = ("--rescan-interval=1", "--check-interval=1")


def install_chart(env, terminal):
    """The controller is the chart's pod. The agents run as processes, so their DaemonSet selects no node."""
    values = {
        "agent": {"hostRoot": HOST_ROOT},
        "controller": {"nodeSelector": {"kubernetes.io/hostname": "node-0"}},
        "policy": {"spec": {"nodeSelector": NO_NODE, "validation": {"image": images.VALIDATOR}}},
    }
    file = env.folder / "values.yaml"
    file.write_text(yaml.safe_dump(values))
    output = env.cluster.install_chart(f"--values={file}")
    terminal.record(
        "helm install gpuyard charts/gpuyard -n gpuyard --create-namespace -f values.yaml", output
    )
    terminal.kubectl("kubectl wait --for=condition=Ready gpupolicy/default --timeout=5m")


def share_kubelets_boot(node):
    """`migrate plan` trusts only what an agent has seen in the boot that the kubelet reports."""
    with node.host.change() as machine:
        machine.boot_id = node.api.get(node.path)["status"]["nodeInfo"]["bootID"]


def submit(env, pod, count, device_class="h100.class.gpuyard.dev"):
    """Create the pod NAMESPACE/NAME, with a claim for `count` devices."""
    namespace, name = pod.split("/")
    devices = {"requests": [request(device_class, count=count)]}
    env.api.create(claims(namespace), {"metadata": {"name": name}, "spec": {"devices": devices}})
    main = {"name": "main", "image": "busybox:1.37", "command": ["sh", "-c", SLEEP_FOREVER]}
    spec = {
        "containers": [main | {"resources": {"claims": [{"name": "gpu"}]}}],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
    }
    env.api.create(pods(namespace), {"metadata": {"name": name, "labels": {"app": name}}, "spec": spec})


def is_running(env, pod):
    """Say whether the pod NAMESPACE/NAME runs, and has never been restarted."""
    namespace, name = pod.split("/")
    statuses = env.api.get(f"{pods(namespace)}/{name}")["status"].get("containerStatuses", ())
    return any("running" in status["state"] and not status["restartCount"] for status in statuses)


def wait_running(env, pod):
    until(f"{pod} to run", lambda: is_running(env, pod))


def without_gap_notes(output):
    """Return the lines of a command's output, without those that say what the history lacks."""
    return [line for line in output.splitlines() if not line.startswith("Incomplete:")]


class TestWeek(Scenario):
    def test_a_new_cluster_is_installed(self, env, terminal):
        """Monday: install gpuyard

        `doctor` checks a cluster before anything is installed. Some checks need a look at each node, so run
        it again once the agents are there.
        """
        nodes = [env.cluster.add_kubelet_node() for _ in range(2)]
        before = terminal.run("kubectl gpu doctor", user="admin")
        assert "/var/lib/kubelet on node-" in before
        assert "CDI off unless" in before
        assert "is gpuyard installed" in terminal.run("kubectl gpu status", 1, "admin", record=False)

        images.load_ours(nodes[0])
        images.load_drivers(nodes[0])
        install_chart(env, terminal)
        for name in ("vision", "speech", "media"):
            env.api.create("/api/v1/namespaces", {"metadata": {"name": name}})
        terminal.create_users()
        self.h100 = add_gpu_node(env, nodes[0], "h100:8,flex170,b60", *AGENT_FLAGS, driver=False)
        self.l4 = add_gpu_node(env, nodes[1], "l4:2", *AGENT_FLAGS, mode="dp", prepare=share_kubelets_boot)
        third = env.cluster.add_bare_node("node-2", CONTROL_PLANE_ADDRESS)
        self.gb200 = env.add_node("gb200:4", "aws:///us-east-1a/i-0abc", third)
        env.api.patch(
            "/api/v1/nodes/node-2/status", {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        )
        self.gb200.launch_agent(*AGENT_FLAGS)
        self.h100.set_labels({"pool": "h100"})
        self.l4.set_labels({"pool": "l4"})
        env.put_resource(DRIVERS, "GPUDriver", "h100", DRIVER)
        env.put_gpu_class("h100", selector={"matchLabels": {"gpuyard.dev/device": "nvidia-h100-80gb-hbm3"}})

        assert terminal.run("kubectl gpu status", accept=lambda output: "16 ready" in output).startswith(
            "3 nodes; 16 GPUs"
        )
        terminal.run(
            "kubectl gpu doctor", user="admin", accept=lambda output: "have found no problem" in output
        )

    def test_a_tenant_learns_why_a_pod_is_pending(self, env, terminal):
        """Monday: "my pod is Pending"

        The tenant runs these commands with the role `gpuyard-tenant`. Another tenant has four of the GPUs,
        and the output does not name that tenant.
        """
        for pod, count in (("speech/asr", 4), ("vision/train-6", 1)):
            submit(env, pod, count)
            wait_running(env, pod)
        submit(env, TRAINING, 4)
        told = "8 devices match: 5 in use, 3 free (at most 3 on any node)"
        output = terminal.run(
            "kubectl gpu explain pod/train-7 -n vision", 3, "tenant", lambda output: told in output
        )
        output += terminal.run("kubectl gpu free --class h100", user="tenant")
        assert "AllInUse" in output
        assert "speech" not in output
        assert "asr" not in output
        row, _ = csv.DictReader(
            terminal.run("kubectl gpu free --class h100 -o csv", record=False).splitlines()
        )
        assert row["free"] == "3"
        assert row["in_use"] == "5"
        assert row["largest_request"] == "3"
        assert row["on"] == "node-0"

        env.api.delete(f"{pods('speech')}/asr")
        until(
            "its claim to be free",
            lambda: "allocation" not in env.api.get(f"{claims('speech')}/asr")["status"],
        )
        wait_running(env, TRAINING)
        for index in range(3):
            self.h100.set_nvml(index, utilization=90)

    def test_a_gpu_with_a_fatal_xid_is_drained(self, env, terminal):
        """Tuesday, 03:00: a page for Xid 79

        An Xid is an error code of NVIDIA's driver, and 79 means that a GPU has fallen off the bus. The drain
        evicts only the pod on that GPU, and the node's other pods keep running.
        """
        self.h100.host.fault(SLOTS[4], "xid=79")
        terminal.run("kubectl gpu status", 3, accept=lambda output: "1 failed" in output)
        output = terminal.run("kubectl gpu node node-0", 3, accept=lambda output: TRAINING in output)
        (row,) = (line for line in output.splitlines() if "Failed" in line)
        assert row.startswith(SLOTS[4])
        assert "vision/train-6" in row
        assert "drain it, then reboot" in row
        self.uuid = self.h100.host.machine.cards[4].nvml["uuid"][:8]
        assert "is drained" in terminal.run(f"kubectl gpu drain gpu {self.uuid} --reason INC-4411 --force")
        until("its pod to go", lambda: not env.api.exists(f"{pods('vision')}/train-6"))
        assert is_running(env, TRAINING)

    def test_a_board_is_cordoned_by_its_serial(self, terminal):
        """Tuesday: return a faulty board to its vendor

        A cordon by serial follows the board, even if it turns up in another node after the swap. `report`
        writes the evidence for the vendor's return (RMA) process.
        """
        serial = self.gb200.host.machine.cards[0].nvml["serial"]
        self.gb200.host.fault(SLOTS[0], "remap")
        terminal.run(
            f"kubectl gpu find {serial}",
            accept=lambda output: "RowRemapFailure" in output and "i-0abc" in output,
        )
        assert "that is 2 GPUs" in terminal.run(f"kubectl gpu cordon --serial {serial} --reason RMA-882")
        asked = f"kubectl gpu report --serial {serial}"
        report = json.loads(
            terminal.run(asked, accept=lambda output: '"remap_failed": 1' in output, record=False)
        )
        assert [(gpu["counters"]["remap_failed"], gpu["driver"]) for gpu in report["gpus"]] == [
            (1, images.OLD),
            (0, images.OLD),
        ]
        terminal.record(f"{asked} > rma-882.json", "")

        with self.gb200.host.change() as machine:
            for number, card in enumerate(machine.cards[:2]):
                card.nvml |= {
                    "serial": "1650000000002",
                    "uuid": f"GPU-0000000{number}-0000-0000-0000-000000000000",
                }
                card.faults = []
                card.bindings += 1
        terminal.run(
            f"kubectl gpu history {serial}",
            accept=lambda output: output.count(f"replaced: {serial} -> 1650000000002") == 2,
        )
        assert "RMA-882" in terminal.kubectl("kubectl get gpucordons")

    def test_the_history_names_a_deleted_pod(self, terminal):
        """Wednesday: who ran on this GPU?

        The history still names the pod, although the pod has been deleted.
        """
        output = terminal.run(f"kubectl gpu history {self.uuid} --since 30d")
        assert [line.split()[2] for line in without_gap_notes(output)][-3:] == ["hold", "fault", "cordon"]
        assert "Incomplete: The record begins at" in output
        assert "Xid" in terminal.run("kubectl gpu history --pod vision/train-6")
        output = terminal.run(f"kubectl gpu report {self.uuid}", record=False)
        assert '"xid": 79' in output
        assert "vbios" in output
        assert "vision" not in output
        assert "train" not in output
        assert "INC-4411" not in output

        self.h100.host.fault(SLOTS[4], "clear")
        for verb in ("clear-faults", "uncordon"):
            terminal.run(f"kubectl gpu {verb} {self.uuid}", record=False)

    def test_a_blocked_driver_upgrade_can_be_reverted(self, env, terminal):
        """Wednesday: upgrade the driver

        A PodDisruptionBudget blocks the first node. The engineer pauses the upgrade, and reverting the file
        returns the node to service.
        """
        path = "/apis/policy/v1/namespaces/vision/poddisruptionbudgets"
        budget = {"matchLabels": {"app": "train-7"}}
        env.api.create(path, {"metadata": {"name": "train"}, "spec": {"minAvailable": 1, "selector": budget}})
        assert TRAINING in terminal.run(f"kubectl gpu upgrade plan --pool h100 --to {images.NEW} --offline")
        rollout = {"autoUpgrade": True, "canaries": 2, "maxUnavailable": "5%", "podDeletion": {"force": True}}
        terminal.apply(
            "h100-driver.yaml",
            "GPUDriver",
            "h100",
            DRIVER | {"version": images.NEW, "upgradePolicy": rollout},
        )
        terminal.run(
            "kubectl gpu upgrade status",
            accept=lambda output: TRAINING in output and "budget train" in output,
        )
        assert terminal.run("kubectl gpu upgrade pause") == "paused all maintenance\n"

        env.put_resource(DRIVERS, "GPUDriver", "h100", DRIVER)
        terminal.run("kubectl gpu upgrade resume", record=False)
        terminal.run(
            "kubectl gpu upgrade status",
            accept=lambda output: "No node is in maintenance" in output,
            record=False,
        )
        until("the node to be given back", self.h100.is_in_service)
        assert is_running(env, TRAINING)

    def test_free_gpus_are_partitioned_beside_a_running_job(self, env, terminal):
        """Thursday: partition GPUs for an inference launch

        A layout splits four of the GPUs into MIG partitions. The job on GPUs 0 to 3 keeps running.
        """
        output = terminal.run("kubectl gpu partition plan node-0 --gpus 3-4 --layout 3g.40gb=1,1g.10gb=4")
        assert f"in use by {TRAINING}" in output
        assert output.count("create  1g.10gb") == 8
        groups = [{"vendor": "nvidia", "indexes": [4, 5, 6, 7], "migProfiles": {"3g.40gb": 1, "1g.10gb": 4}}]
        terminal.apply(
            "layout.yaml",
            "GPUPartitionLayout",
            "inference",
            {"nodeSelector": {"pool": "h100"}, "gpus": groups},
        )
        until("the partitions", lambda: sum("-mig-" in name for name in self.h100.devices()) == 20)
        submit(env, "vision/serve", 1, "h100.3g.40gb.class.gpuyard.dev")
        wait_running(env, "vision/serve")
        terminal.run(
            "kubectl gpu node node-0",
            accept=lambda output: "[3g.40gb###" in output and "vision/serve" in output,
        )
        assert is_running(env, TRAINING)
        assert GPU[0] in self.h100.devices()

    def test_a_node_moves_from_the_device_plugin_to_dra(self, env, terminal):
        """Thursday: move a node from the device plugin to DRA

        The old pod keeps its GPU, and DRA advertises that GPU only once the pod has ended. The waits
        come from [Kubernetes 1.34](../tasks/use-the-device-plugin.md#unedited-pods-under-dra).
        """
        node = self.l4
        node.run_pod_with_limits("old", {NVIDIA_GPU: 1})
        assert "served by the class gpu.nvidia.com" in terminal.run("kubectl gpu migrate plan -l pool=l4")
        assert "would move" in terminal.run("kubectl gpu migrate start -l pool=l4 --dry-run", record=False)
        assert node.labels()["gpuyard.dev/mode"] == "dp"
        terminal.run(
            "kubectl gpu migrate start -l pool=l4 --max-unavailable 1 --timeout 10",
            3,
            accept=lambda output: "default/old" in output,
        )
        assert len(node.devices()) == 1
        assert node.allocatable() == {}
        assert node.is_in_service()
        assert is_running(env, "default/old")

        node.delete_pod("old")
        terminal.record("kubectl delete pod old", "")
        assert "served by DRA" in terminal.run("kubectl gpu migrate start -l pool=l4")
        node.run_pod_with_limits("unedited", {NVIDIA_GPU: 1})
        assert "extendedResourceClaimStatus" in node.pod("unedited")["status"]

        assert "default/unedited" in terminal.run("kubectl gpu migrate back -l pool=l4", 3, record=False)
        node.delete_pod("unedited")
        terminal.run("kubectl gpu migrate back -l pool=l4")
        assert node.devices() == {}
        assert node.is_in_service()
        node.run_pod_with_limits("again", {NVIDIA_GPU: 1})

    def test_a_team_gets_shared_gpus_under_a_quota(self, env, terminal):
        """Friday: give the media team Intel GPUs under a quota

        A layout shares each GPU among four pods, and a GPUClass gives those GPUs a name. Kueue itself
        does not run here: only its CRDs, its ConfigMap and a stand-in for its pod are present.
        """
        shared = {"nodeSelector": {}, "gpus": [{"vendor": "intel", "sharing": {"shares": 4}}]}
        terminal.apply("shares.yaml", "GPUPartitionLayout", "shares", shared)
        terminal.apply(
            "transcode.yaml",
            "GPUClass",
            "transcode",
            {"selector": {"matchLabels": {"gpuyard.dev/vendor": "intel"}}},
        )
        terminal.run(
            "kubectl gpu free --class transcode", accept=lambda output: output.count("time-slicing") == 2
        )
        assert "transcode.time-slicing" in terminal.kubectl("kubectl get gpuclass transcode")
        assert "device-query  passed" in terminal.run(
            "kubectl gpu smoke --class transcode -n media", user="admin"
        )

        env.install_peer_crds(*KUEUE_CRDS)
        env.api.create("/api/v1/namespaces", {"metadata": {"name": "kueue-system"}})
        path = "/api/v1/namespaces/kueue-system/configmaps"
        name = "kueue-manager-config"
        env.api.create(
            path,
            {
                "metadata": {"name": name},
                "data": {"controller_manager_config.yaml": mapping_lines({INTEL: "gpuyard.dev/gpu"})},
            },
        )
        kueue = {
            "containers": [
                {"name": "manager", "image": "busybox:1.37", "command": ["sh", "-c", SLEEP_FOREVER]}
            ],
            "volumes": [{"name": "config", "configMap": {"name": name}}],
        }
        until(
            "its account",
            lambda: env.api.create(pods("kueue-system"), {"metadata": {"name": "before"}, "spec": kueue}),
        )
        wait_running(env, "kueue-system/before")
        started = timestamp()
        until("a later second, which is all that the API server tells apart", lambda: timestamp() > started)
        env.controller.change_policy(
            enableKueue=True,
            kueue={
                "equalResources": [{"name": "media", "localQueues": [{"name": "gpu", "namespace": "media"}]}]
            },
        )
        asked = "kubectl gpu doctor --kueue"
        (finding,) = json.loads(
            terminal.run(
                f"{asked} -o json", 3, "admin", lambda output: "no ClusterQueue" not in output, record=False
            )
        )["findings"]
        assert "transcode.time-slicing" in finding["fix"]

        lines = finding["fix"].partition("\n")[2]
        env.api.patch(f"{path}/{name}", {"data": {"controller_manager_config.yaml": lines}})
        terminal.run(
            asked,
            3,
            "admin",
            lambda output: "not been restarted" in output and "no ClusterQueue" not in output,
        )
        env.api.delete(f"{pods('kueue-system')}/before")
        env.api.create(pods("kueue-system"), {"metadata": {"name": "after"}, "spec": kueue})
        terminal.record("kubectl rollout restart deployment --namespace kueue-system", "")
        terminal.run(asked, user="admin", accept=lambda output: "Kueue counts" in output)

    def test_usage_adds_up_to_the_fleets_hours(self, terminal):
        """Friday: charge for GPU hours, and find idle GPUs

        The rows add up to the hours of the whole fleet. A MIG partition counts as its fraction of the GPU.
        On an H100, each partition's busy time is measured by itself.
        """
        month = time.strftime("%Y-%m", time.gmtime())
        output = terminal.run(f"kubectl gpu usage --month {month} --by namespace,model -o csv")
        assert {row["state"] for row in csv.DictReader(without_gap_notes(output))} >= {
            "allocated",
            "free",
            "out-of-service",
        }
        found = json.loads(terminal.run("kubectl gpu usage --since 1d --by pod -o json", record=False))
        by_pod = {row["pod"]: row for row in found["rows"]}
        assert sum(row["hours"] for row in found["rows"]) == pytest.approx(found["hours"]["fleet"])
        measured = by_pod["train-7"]["hours"] - by_pod["train-7"]["unmeasuredHours"]
        assert 0.5 < by_pod["train-7"]["busyHours"] / measured < 0.9 * 3 / 4 + 0.05
        assert by_pod["serve"]["busyHours"] == 0
        assert by_pod["serve"]["unmeasuredHours"] < by_pod["serve"]["hours"]
        assert '"portion": 0.428571' in terminal.run(
            "kubectl gpu history --pod vision/serve -o json", record=False
        )

        output = terminal.run(
            "kubectl gpu idle --for 2m --below 5% -n vision", accept=lambda output: "\nidle" in output
        )
        assert [(line.split()[0], line.split()[4]) for line in without_gap_notes(output)[2:]] == [
            ("idle", SLOTS[3]),
            ("idle", SLOTS[4]),
        ]
        assert terminal.run("kubectl gpu top -n vision").count("90%") == 3
