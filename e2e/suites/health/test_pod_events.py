"""A pod's owner learns whether the GPU or the program is at fault, and why the pod was evicted."""

import json

from e2e.sandbox.kubeapi import KubeApi
from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario
from gpuyard.api.pod_events import PodEventReason

POD_EVENTS = "/api/v1/namespaces/default/events"


def warnings(env, pod):
    """Return the reasons of gpuyard's Events about the pod."""
    events = env.api.get(POD_EVENTS, fieldSelector=f"involvedObject.uid={pod['metadata']['uid']}")["items"]
    return sorted(event["reason"] for event in events if event["reason"].startswith("GPU"))


class TestPodOnABadGpu(Scenario):
    def ask(self, env, *arguments, code=0):
        return json.loads(env.kubectl_gpu(*arguments, "-ojson", code=code).stdout)

    def test_its_own_error_is_told_apart_from_a_fault(self, env, real_node):
        env.controller.start_with_policy()
        real_node.simulate("h100:2")
        real_node.start_agent()
        real_node.run_pod("train")
        self.pod = real_node.pod("train")
        real_node.host.fault(SLOTS[0], "xid=31")
        until_equal(lambda: warnings(env, self.pod), ["GPUApplicationError"])

        real_node.host.fault(SLOTS[0], "xid=48")
        until_equal(lambda: warnings(env, self.pod), ["GPUApplicationError", "GPUFault"])
        assert "The GPU is at fault" in env.cluster.kubectl("describe", "pod", "train")
        real_node.wait_for_phases("Failed", "Ready")
        explained = self.ask(env, "explain", "train", code=3)
        assert explained["cause"] == "GPUFault"
        assert f"{SLOTS[0]}: drain it, then reset it" in explained["advice"]

    def test_the_agent_may_record_no_other_event_in_a_tenants_namespace(self, cluster, real_node):
        agent = KubeApi(cluster.space, cluster.server, cluster.ca_file, cluster.node_token(real_node.name))
        selector = f"reason=GPUFault,involvedObject.uid={self.pod['metadata']['uid']}"
        (recorded,) = cluster.api.get(POD_EVENTS, fieldSelector=selector)["items"]

        def is_admitted(**changes):
            event = recorded | {"metadata": {"name": "trial"}} | changes
            return agent.send("POST", POD_EVENTS, event, {"dryRun": "All"}, allow=403).is_success

        assert [reason for reason in PodEventReason if not is_admitted(reason=reason)] == ["GPUEvicted"]
        assert not is_admitted(source={"component": "gpuyard-agent", "host": "other"})
        assert not is_admitted(reportingComponent="kubelet")
        assert not is_admitted(involvedObject=recorded["involvedObject"] | {"kind": "Deployment"})
        assert not is_admitted(involvedObject={"kind": "Node", "name": real_node.name})

    def test_the_plugin_names_it_and_its_eviction_says_why(self, env, real_node):
        port = f"--local-port={env.controller.history_port()}"
        until_equal(lambda: self.ask(env, "status", port, code=3)["exceptions"][0]["pods"], ["default/train"])
        assert "faults affect default/train" in env.kubectl_gpu("top", port).stdout
        drain = ("drain", real_node.serials()[0], "--reason=INC-1", "--force")
        (preview,) = self.ask(env, *drain, "--dry-run", port)["pods"]
        assert (preview["pod"], preview["outcome"]) == ("default/train", "evicted")

        env.kubectl_gpu(*drain)
        until_equal(lambda: warnings(env, self.pod), ["GPUApplicationError", "GPUEvicted", "GPUFault"])
        until("the pod to go", lambda: not env.live_pods())
        assert "has a fault: Xid 48" in env.kubectl_gpu("explain", "train", code=1).stderr
