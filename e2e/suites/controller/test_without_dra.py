"""The controller on a cluster that does not serve DRA, where only device plugin mode can work."""

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.controller_env import ControllerEnv
from e2e.sandbox.kubeapi import AGENTS


def test_a_policy_in_device_plugin_mode_lives_its_whole_life_without_dra(network):
    with Cluster(dra=False, blank=True) as cluster:
        cluster.install_chart("--set=controller.replicas=0", "--set=policy.create=false")
        controller = ControllerEnv(cluster)
        controller.start()
        controller.create_policy(resourceRegistration="dp")
        assert cluster.api.exists(AGENTS)
        controller.daemon.wait_ready()
        controller.delete_policies()
        assert not cluster.api.exists(AGENTS)
        controller.stop()
