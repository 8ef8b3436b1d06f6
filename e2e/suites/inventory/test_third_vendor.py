"""A vendor that is added as one folder and one name works from the CRDs to a running pod."""

from e2e.sandbox import programs, third_vendor
from e2e.sandbox.chart import CHART, NAMESPACE
from e2e.sandbox.controller_env import NO_NODE
from e2e.sandbox.kubeapi import CLASSES
from e2e.sandbox.manifests import request
from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario


def apply(cluster, manifests):
    cluster.kubectl("apply", "--server-side", "--force-conflicts", "--filename=-", input=manifests)


def agent_admission_policy(chart):
    """Render the policy that lists the DRA drivers for which an agent may write ResourceSlices."""
    flags = (
        f"--namespace={NAMESPACE}",
        "--kube-version=1.34.3",
        "--show-only=templates/agent-confinement.yaml",
    )
    return programs.run("helm", "template", "gpuyard", chart, *flags)


def upgrade_installation(env, gpuyard, chart):
    """Apply the generated manifests that name the vendors, and put the old ones back after the test."""
    env.callback(apply, env.cluster, "\n---\n".join(path.read_text() for path in CHART.glob("crds/*.yaml")))
    env.callback(apply, env.cluster, agent_admission_policy(CHART))
    apply(env.cluster, programs.run(*gpuyard, "crds"))
    apply(env.cluster, agent_admission_policy(chart))


class TestThirdVendor(Scenario):
    def test_the_controller_creates_its_device_class(self, env, tmp_path):
        self.gpuyard = third_vendor.add_to_a_copy(tmp_path)
        upgrade_installation(env, self.gpuyard, third_vendor.generate_chart(tmp_path))
        env.controller.start(command=self.gpuyard)
        env.controller.create_policy(vendors=["intel", "acme"], nodeSelector=NO_NODE)
        until("its DeviceClass", lambda: third_vendor.DRIVER in env.names(CLASSES))

    def test_the_agent_advertises_its_gpu(self, real_node):
        with real_node.simulate("b60").change() as machine:
            machine.cards.append(third_vendor.acme_gpu(SLOTS[1], drm=2))
        real_node.start_agent(command=self.gpuyard)
        real_node.wait_for_devices(["0000-18-00-0-0xe211", "gpu-0000-19-00-0"])

    def test_a_pod_gets_its_gpu_through_a_claim(self, real_node):
        real_node.run_pod("acme", request(third_vendor.DRIVER))
        assert real_node.allocated_devices("acme") == ["gpu-0000-19-00-0"]
        assert real_node.gpu_device_nodes("acme") == ["dri/card2"]

    def test_the_controller_labels_its_node(self, real_node):
        real_node.wait_for_labels({"gpuyard.dev/acme.count": "1"})
