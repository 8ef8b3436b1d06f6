"""A GPUDriver on a RHEL host that has OFED, one GPU on nouveau and one that is passed through."""

from e2e.sandbox.waiting import until
from e2e.suites.maintenance.images import OLD, load_drivers
from e2e.suites.maintenance.node_pods import add_gpu_node, start_controller
from e2e.suites.maintenance.test_drivers import POOL, driver_pods, put, wait_for_steps
from e2e.suites.scenario import Scenario

CONFIG_MAPS = "/api/v1/namespaces/gpuyard/configmaps"
RHEL = {
    "etc/os-release": 'ID="rhel"\nVERSION_ID="9.6"',
    "etc/pki/entitlement/1.pem": "certificate",
    "etc/rhsm/rhsm.conf": "[server]",
    "etc/yum.repos.d/redhat.repo": "[baseos]",
    "sys/bus/pci/devices/0000:01:00.0/vendor": "0x15b3",
}
OFED = {"usr/src/ofa_kernel/Module.symvers": "", "sys/module/mlx5_core/refcnt": "1"}


def write(node, files):
    for name, text in files.items():
        path = node.host.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


class TestDriverOnRhel(Scenario):
    def test_it_waits_for_its_config_map(self, env, shared_kubelets):
        def prepare(node):
            write(node, RHEL)
            node.set_card(0, driver="nouveau")
            node.set_card(1, driver="vfio-pci", open_in=["qemu"])

        load_drivers(shared_kubelets[0], "rhel9", [OLD])
        start_controller(env)
        self.node = add_gpu_node(env, shared_kubelets[0], "h100:2", driver=False, prepare=prepare)
        self.loaded = self.node.host.root / "run/nvidia/parameters"

        rdma = {"enabled": True, "useHostMofed": True}
        policy = {"autoUpgrade": True}
        put(env, version=OLD, rdma=rdma, kernelModuleConfig={"name": "parameters"}, upgradePolicy=policy)
        wait_for_steps(env, "LeftAlone", saying="there is no ConfigMap parameters")

    def test_it_waits_for_the_hosts_ofed(self, env):
        env.add_object(CONFIG_MAPS, "parameters", data={"nvidia.conf": "NVreg_EnableGpuFirmware=0\r\n"})
        put(env, imagePullPolicy="Never")  # This spares the wait for the controller's next resync.
        wait_for_steps(env, "Installing", saying="waits for the host's OFED")

    def test_it_installs_over_nouveau(self, env):
        write(self.node, OFED)
        wait_for_steps(env, "Done")
        assert self.node.kernel_drivers() == ["nvidia", "vfio-pci"]
        assert self.loaded.read_bytes() == b"NVreg_EnableGpuFirmware=0\n"
        assert (self.node.host.root / "run/nvidia/peermem").exists()

    def test_a_change_of_mirror_restarts_no_driver(self, env):
        # The host has lost its subscription, so the next driver comes from the mirror.
        (self.node.host.root / "etc/pki/entitlement/1.pem").unlink()
        env.add_object(CONFIG_MAPS, "mirror", data={"mirror.repo": "[baseos]"})
        env.add_object(CONFIG_MAPS, "mirror-ca", data={"mirror.pem": "certificate"})
        before = driver_pods(env)
        put(env, repoConfig={"name": "mirror"})
        wait_for_steps(env, "Done")
        assert driver_pods(env) == before

    def test_new_module_parameters_are_rolled_out(self, env):
        env.api.patch(f"{CONFIG_MAPS}/parameters", {"data": {"nvidia.conf": "NVreg_EnableGpuFirmware=1"}})
        env.api.patch(POOL, {"metadata": {"annotations": {"look": "now"}}})
        wait_for_steps(env, "Acting", saying="the mirror's certificate is not trusted")
        assert self.node.is_cordoned()
        assert self.node.taint_keys() == []
        put(env, certConfig={"name": "mirror-ca"})
        wait_for_steps(env, "Done")
        assert self.node.kernel_drivers() == ["nvidia", "vfio-pci"]
        assert self.loaded.read_bytes() == b"NVreg_EnableGpuFirmware=1\n"
        until("the node to be back in service", self.node.is_in_service)

    def test_its_removal_spares_the_passed_through_gpu(self, env):
        env.api.delete(POOL)
        until("the driver to go", lambda: self.node.kernel_drivers() == [None, "vfio-pci"])
