"""Everything at once on one node, with the agent and the MPS daemon in the Dockerfile's image."""

from e2e.sandbox import product_image
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.names import GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.node_env import request
from e2e.sandbox.waiting import until
from e2e.suites.partitions.workshop import Bench, opaque, profile
from tests.support.claim_configs import mps

CAP_KILL, CAP_SETUID = 5, 7


def slot(index, device_class=NVIDIA):
    return request(
        device_class, cel=f"device.attributes['resource.kubernetes.io'].pciBusID == '{SLOTS[index]}'"
    )


def daemons(site):
    return site.api.get(pods("gpuyard"), labelSelector="app.kubernetes.io/name=gpuyard-mps")["items"]


def check_confinement(inside, daemon):
    name, spec = daemon["metadata"]["name"], daemon["spec"]
    assert (spec.get("hostPID"), [volume for volume in spec["volumes"] if "emptyDir" not in volume]) == (
        None,
        [],
    )
    script = """
        echo /dev/nvidia[0-9]* /dev/dri/* /run/secrets/* /host/*
        read -r line </dev/shm/note; echo $line
        while read -r key value; do
            case $key in CapEff:|NoNewPrivs:|Seccomp:) echo $value;; esac
        done </proc/self/status
        for path in /dev/nvidia3 /dev/nvidiactl /mps/planted; do (: >$path) 2>&1; done; true
    """
    visible, note, capabilities, no_new_privileges, seccomp, *opened = inside.shell(name, script).splitlines()
    assert (visible, note) == ("/dev/nvidia3 /dev/dri/* /run/secrets/* /host/*", "hello")
    assert (int(capabilities, 16), no_new_privileges, seccomp) == (1 << CAP_KILL | 1 << CAP_SETUID, "1", "2")
    # The device cgroup lets a granted node through to the absent driver, where it would refuse any other.
    assert [line.rpartition(": ")[2] for line in opened] == [
        *["No such device or address"] * 2,
        "Read-only file system",
    ]


def test_one_node_serves_every_form_while_another_gpu_faults(site, real):
    real.node.ctr("images", "import", product_image.archive())
    real.simulate("h100:8,flex170")
    site.add("/api/v1/namespaces", "tenant")
    tenant = Bench(site.cluster, real.node, "tenant", None)
    site.start(f"--agent-image={product_image.IMAGE}", f"--host-root={real.host.root}")
    site.create(nvidia={"migOnDemand": True, "allowMPS": True}, dra={"manageBinding": True})
    site.layout({"slots": [SLOTS[2]], "sharing": {"shares": 2}}, {"virtualFunctions": 2})
    site.gpu_class("gold", selector={"matchLabels": {"tier": "gold"}})
    site.wait_for_reason("Settled")
    real.label_gpu(5, {"tier": "gold"})
    try:
        real.run_pod("whole", slot(0))
        real.create_pod("shared", slot(2))
        tenant.create_pod("shared", slot(2))
        real.create_pod("mps", slot(3), config=[opaque(mps(defaultActiveThreadPercentage=50))])
        real.create_pod("function", request(INTEL, cel=f"device.attributes['{INTEL}'].type == 'vf'"))
        real.create_plain_pod("gold", {"class.gpuyard.dev/gold": 1})
        real.host.fault(SLOTS[6], "xid=79")
        until("the taint", lambda: GPU[6] in real.taints())
        real.create_pod("vm", slot(4, "vfio.gpu.nvidia.com"))
        real.create_pod("unlucky", slot(6))
        wanted = {
            "whole": "nvidia0",
            "shared": "nvidia2",
            "mps": "nvidia3",
            "gold": "nvidia5",
        }
        for rig, name in (*((real, name) for name in (*wanted, "function", "vm")), (tenant, "shared")):
            rig.wait_running_despite_a_refusal(name)
        real.wait_unschedulable("unlucky")
        one_parent = [{"matchAttribute": f"{NVIDIA}/parentUUID"}]
        real.create_pod("too-much", profile("4g.40gb", count=2), constraints=one_parent)
        real.wait_unschedulable("too-much")  # Two GPUs are free, and each has room for one.
        parts = profile("3g.40gb", "large"), profile("1g.10gb", "small", count=2)
        real.run_pod("parts", *parts, constraints=one_parent)
        (parent,) = (int(node.removeprefix("nvidia")) for node in real.gpu_nodes("parts"))

        assert {name: real.gpu_nodes(name) for name in wanted} == {name: [n] for name, n in wanted.items()}
        assert (tenant.gpu_nodes("shared"), real.gpu_nodes("function")) == (["nvidia2"], ["dri/card2"])
        assert (len(real.instances(parent)), len(real.shell("parts", "ls /dev/nvidia-caps").split())) == (
            3,
            6,
        )
        assert (real.shell("vm", "ls /dev/vfio").split(), real.drivers()[4]) == ([str(0x5E00)], "vfio-pci")
        told = real.shell("mps", "cat $CUDA_MPS_PIPE_DIRECTORY/control; echo hello >/dev/shm/note")
        assert "set_default_active_thread_percentage 50" in told
        (daemon,) = daemons(site)
        check_confinement(Bench(site.cluster, real.node, "gpuyard", None), daemon)
        assert {name.partition("-mig-")[0].removesuffix("-vfio") for name in real.taints()} == {GPU[6]}
    finally:
        for name in ("default", "tenant"):
            site.api.delete(pods(name))
        for name in ("default", "tenant"):
            until("the pods to go", lambda: not site.api.get(pods(name))["items"])  # noqa: B023
            site.api.delete(claims(name))
    until("the MPS daemon to go", lambda: not daemons(site) and not site.api.get(claims("gpuyard"))["items"])
    assert (
        real.instances(parent),
        real.drivers()[4],
        real.host.setting(real.host.machine.cards[3], "mode"),
    ) == (
        [],
        "nvidia",
        "DEFAULT",
    )
    assert (real.held(), real.specs()) == (set(), [])
