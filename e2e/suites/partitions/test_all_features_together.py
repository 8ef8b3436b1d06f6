"""Everything at once on one node, with the agent and the MPS daemon in the Dockerfile's image."""

from e2e.sandbox import product_image
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.manifests import mig_request, opaque, request
from e2e.sandbox.names import GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.waiting import until
from tests.support.claim_configs import mps

CAP_KILL = 5
CAP_SETUID = 7


def slot(index, device_class=NVIDIA):
    return request(
        device_class, cel=f"device.attributes['resource.kubernetes.io'].pciBusID == '{SLOTS[index]}'"
    )


def daemons(env):
    return env.api.get(pods("gpuyard"), labelSelector="app.kubernetes.io/name=gpuyard-mps")["items"]


def check_confinement(inside, daemon):
    name = daemon["metadata"]["name"]
    spec = daemon["spec"]
    assert spec.get("hostPID") is None
    assert [volume for volume in spec["volumes"] if "emptyDir" not in volume] == []
    script = """
        echo /dev/nvidia[0-9]* /dev/dri/* /run/secrets/* /host/*
        read -r line </dev/shm/note; echo $line
        while read -r key value; do
            case $key in CapEff:|NoNewPrivs:|Seccomp:) echo $value;; esac
        done </proc/self/status
        for path in /dev/nvidia3 /dev/nvidiactl /mps/planted; do (: >$path) 2>&1; done; true
    """
    visible, note, capabilities, no_new_privileges, seccomp, *opened = inside.shell(name, script).splitlines()
    assert visible == "/dev/nvidia3 /dev/dri/* /run/secrets/* /host/*"
    assert note == "hello"
    assert int(capabilities, 16) == 1 << CAP_KILL | 1 << CAP_SETUID
    assert no_new_privileges == "1"
    assert seccomp == "2"
    # The device cgroup lets a granted node through to the absent driver, where it would refuse any other.
    assert [line.rpartition(": ")[2] for line in opened] == [
        *["No such device or address"] * 2,
        "Read-only file system",
    ]


def test_one_node_serves_every_kind_of_device_while_another_gpu_faults(env, real_node):
    real_node.sandbox.ctr("images", "import", product_image.archive())
    real_node.simulate("h100:8,flex170")
    env.add_object("/api/v1/namespaces", "tenant")
    tenant = NodeEnv(env.cluster, real_node.sandbox, "tenant")
    env.controller.start(f"--agent-image={product_image.IMAGE}", f"--host-root={real_node.host.root}")
    env.controller.create_policy(nvidia={"migOnDemand": True, "allowMPS": True}, dra={"manageBinding": True})
    env.put_layout({"slots": [SLOTS[2]], "sharing": {"shares": 2}}, {"virtualFunctions": 2})
    env.put_gpu_class("gold", selector={"matchLabels": {"tier": "gold"}})
    env.wait_for_reason("Settled")
    real_node.label_physical_gpu(5, {"tier": "gold"})
    try:
        real_node.run_pod("whole", slot(0))
        real_node.create_pod("shared", slot(2))
        tenant.create_pod("shared", slot(2))
        real_node.create_pod("mps", slot(3), config=[opaque(mps(defaultActiveThreadPercentage=50))])
        real_node.create_pod("function", request(INTEL, cel=f"device.attributes['{INTEL}'].type == 'vf'"))
        real_node.create_pod_with_limits("gold", {"class.gpuyard.dev/gold": 1})
        real_node.host.fault(SLOTS[6], "xid=79")
        until("the taint", lambda: GPU[6] in real_node.device_taints())
        real_node.create_pod("vm", slot(4, "vfio.gpu.nvidia.com"))
        real_node.create_pod("unlucky", slot(6))
        wanted = {
            "whole": "nvidia0",
            "shared": "nvidia2",
            "mps": "nvidia3",
            "gold": "nvidia5",
        }
        for node_env, name in (
            *((real_node, name) for name in (*wanted, "function", "vm")),
            (tenant, "shared"),
        ):
            node_env.wait_running_with_retries(name)
        real_node.wait_unschedulable("unlucky")
        one_parent = [{"matchAttribute": f"{NVIDIA}/parentUUID"}]
        real_node.create_pod("too-much", mig_request("4g.40gb", count=2), constraints=one_parent)
        real_node.wait_unschedulable("too-much")  # Two GPUs are free, and each has room for one.
        parts = mig_request("3g.40gb", "large"), mig_request("1g.10gb", "small", count=2)
        real_node.run_pod("parts", *parts, constraints=one_parent)
        (parent,) = (int(node.removeprefix("nvidia")) for node in real_node.gpu_device_nodes("parts"))

        assert {name: real_node.gpu_device_nodes(name) for name in wanted} == {
            name: [n] for name, n in wanted.items()
        }
        assert tenant.gpu_device_nodes("shared") == ["nvidia2"]
        assert real_node.gpu_device_nodes("function") == ["dri/card2"]
        assert len(real_node.mig_instances(parent)) == 3
        assert len(real_node.shell("parts", "ls /dev/nvidia-caps").split()) == 6
        assert real_node.shell("vm", "ls /dev/vfio").split() == [str(0x5E00)]
        assert real_node.kernel_drivers()[4] == "vfio-pci"
        told = real_node.shell("mps", "cat $CUDA_MPS_PIPE_DIRECTORY/control; echo hello >/dev/shm/note")
        assert "set_default_active_thread_percentage 50" in told
        (daemon,) = daemons(env)
        check_confinement(NodeEnv(env.cluster, real_node.sandbox, "gpuyard"), daemon)
        assert {name.partition("-mig-")[0].removesuffix("-vfio") for name in real_node.device_taints()} == {
            GPU[6]
        }
    finally:
        for name in ("default", "tenant"):
            env.api.delete(pods(name))
        for name in ("default", "tenant"):
            until("the pods to go", lambda: not env.api.get(pods(name))["items"])  # noqa: B023
            env.api.delete(claims(name))
    until("the MPS daemon to go", lambda: not daemons(env) and not env.api.get(claims("gpuyard"))["items"])
    assert real_node.mig_instances(parent) == []
    assert real_node.kernel_drivers()[4] == "nvidia"
    assert real_node.host.setting(real_node.host.machine.cards[3], "mode") == "DEFAULT"
    assert real_node.prepared_claims() == set()
    assert real_node.cdi_specs() == []
