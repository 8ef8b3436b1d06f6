"""A GPUDriver on a RHEL host that has OFED, one card on nouveau and one that is passed through."""

from e2e.sandbox.waiting import until, until_equal
from e2e.suites.maintenance.images import OLD, load_drivers
from e2e.suites.maintenance.test_drivers import POOL, driver_pods, put, wait_for_steps

CONFIG_MAPS = "/api/v1/namespaces/gpuyard/configmaps"
RHEL = {
    "etc/os-release": 'ID="rhel"\nVERSION_ID="9.6"',
    "etc/pki/entitlement/1.pem": "certificate",
    "etc/rhsm/rhsm.conf": "[server]",
    "etc/yum.repos.d/redhat.repo": "[baseos]",
    "sys/bus/pci/devices/0000:01:00.0/vendor": "0x15b3",
}
OFED = {"usr/src/ofa_kernel/Module.symvers": "", "sys/module/mlx5_core/refcnt": "1"}


def write(rig, files):
    for name, text in files.items():
        (path := rig.host.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def test_it_installs_over_nouveau_on_rhel_and_rolls_out_module_parameters(site, kubelet_nodes):
    def prepare(rig):
        write(rig, RHEL)
        rig.set_card(0, driver="nouveau")
        rig.set_card(1, driver="vfio-pci", open_in=["qemu"])

    load_drivers(kubelet_nodes[0], "rhel9", [OLD])
    site.begin()
    rig = site.real(kubelet_nodes[0], "h100:2", driver=False, prepare=prepare)
    loaded = rig.host.root / "run/nvidia/parameters"

    rdma, policy = {"enabled": True, "useHostMofed": True}, {"autoUpgrade": True}
    put(site, version=OLD, rdma=rdma, kernelModuleConfig={"name": "parameters"}, upgradePolicy=policy)
    wait_for_steps(site, "LeftAlone", saying="there is no ConfigMap parameters")
    site.add(CONFIG_MAPS, "parameters", data={"nvidia.conf": "NVreg_EnableGpuFirmware=0\r\n"})
    put(site, imagePullPolicy="Never")  # This spares the wait for the controller's next look.
    wait_for_steps(site, "Installing", saying="waits for the host's OFED")
    write(rig, OFED)
    wait_for_steps(site, "Done")
    assert (rig.drivers(), loaded.read_bytes()) == (["nvidia", "vfio-pci"], b"NVreg_EnableGpuFirmware=0\n")
    assert (rig.host.root / "run/nvidia/peermem").exists()

    # The host has lost its subscription, so the next driver comes from the mirror.
    (rig.host.root / "etc/pki/entitlement/1.pem").unlink()
    site.add(CONFIG_MAPS, "mirror", data={"mirror.repo": "[baseos]"})
    site.add(CONFIG_MAPS, "mirror-ca", data={"mirror.pem": "certificate"})
    before = driver_pods(site)
    put(site, repoConfig={"name": "mirror"})
    wait_for_steps(site, "Done")
    assert driver_pods(site) == before

    site.api.patch(f"{CONFIG_MAPS}/parameters", {"data": {"nvidia.conf": "NVreg_EnableGpuFirmware=1"}})
    site.api.patch(POOL, {"metadata": {"annotations": {"look": "now"}}})
    wait_for_steps(site, "Acting", saying="the mirror's certificate is not trusted")
    assert site.marks(rig) == (True, [])
    put(site, certConfig={"name": "mirror-ca"})
    wait_for_steps(site, "Done")
    assert (rig.drivers(), loaded.read_bytes()) == (["nvidia", "vfio-pci"], b"NVreg_EnableGpuFirmware=1\n")
    until_equal(lambda: site.marks(rig), (False, []))

    site.api.delete(POOL)
    until("the driver to go", lambda: rig.drivers() == [None, "vfio-pci"])
