"""The validator: as a command on a simulated host, and in pods."""

import json
import os
import platform

import pytest

from e2e.sandbox import programs
from e2e.sandbox.names import NVIDIA, SLOTS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.maintenance import images
from gpuyard.vendors.nvidia.hardware.cuda import PTX

GATE = "gpuyard.dev/unvalidated"


@pytest.fixture
def validate(gpuyard, tmp_path):
    def run(host, *flags, **more):
        libraries = f"{host.root}/usr/lib/{platform.machine()}-linux-gnu:{tmp_path}"
        env = {"LD_LIBRARY_PATH": libraries, "SIMULATED_DEV": f"{host.root}/dev"}
        env["PATH"] = f"{host.root}/usr/bin:{os.environ['PATH']}"
        report = tmp_path / "report"
        done = gpuyard("validate", f"--dev={host.root}/dev", f"--report={report}", *flags, env=env | more)
        stages = {own["name"]: own for own in json.loads(report.read_text())}
        return done.returncode, {name: f"{own['result']}: {own['message']}" for name, own in stages.items()}

    return run


@pytest.mark.parametrize("card", ["sm_50", "sm_80", "sm_90", "sm_100"])
def test_ptxas_accepts_the_kernel(tmp_path, card):
    programs.install()
    (source := tmp_path / "mix.ptx").write_bytes(PTX)
    programs.run("ptxas", f"--gpu-name={card}", source, "-o", tmp_path / "mix.cubin")
    assert b".text.mix" in (tmp_path / "mix.cubin").read_bytes()


def test_a_wrong_result_fails_the_kernels_stage_and_what_builds_on_it_is_skipped(simulate, validate):
    host, linked = simulate("h100:2"), f"--linked={','.join(SLOTS[:2])}"
    code, stages = validate(host, "--expect=nvidia=2", linked)
    assert (code, [said.partition(":")[0] for said in stages.values()]) == (0, [*["passed"] * 3, "skipped"])
    host.fault(SLOTS[1], "miscompute")
    code, stages = validate(host, linked)
    assert (code, stages["peer-to-peer"]) == (1, "skipped: cuda failed")
    assert stages["cuda"] == f"failed: a kernel on {SLOTS[1]} got 1 of 65536 words wrong"


def test_missing_gpus_and_links_fail(simulate, validate):
    host = simulate("l4:2")
    assert "cannot reach" in validate(host, f"--linked={','.join(SLOTS[:2])}")[1]["peer-to-peer"]
    assert validate(host, "--expect=intel=1")[1]["injection"].endswith("is CDI on?")
    host.fault(SLOTS[0], "lost")
    assert validate(host)[0] == 1


def test_a_nic_must_be_able_to_map_the_gpus_memory(simulate, validate, tmp_path):
    host = simulate("h100")
    (host.root / "dev/infiniband").mkdir()
    (host.root / "dev/infiniband/uverbs0").touch()
    images.compile_verbs(tmp_path)
    assert validate(host, PEERMEM="1")[1]["rdma"] == "passed: mlx5_0 can map the memory of each GPU"
    code, stages = validate(host)
    assert (code, stages["rdma"].endswith("is nvidia-peermem loaded?")) == (1, True)


def test_a_node_is_gated_until_it_passes_and_a_skip_is_no_pass(site, kubelet_nodes):
    site.begin()
    rig = site.real(kubelet_nodes[0], "h100:2,flex170")
    rig.host.fault(SLOTS[1], "miscompute")
    site.wait_for_phases(rig, *["Ready"] * 3)
    site.change(validation={"enabled": True, "gate": True})
    site.wait_for_condition(rig, "GPUValidated", "Failed", "words wrong")
    until_equal(lambda: site.marks(rig), (False, [GATE]))
    until_equal(lambda: site.values("gpuyard_controller_node_validated", "node"), {"node-0": 0})
    status = json.loads(site.kubectl_gpu("status", "-ojson", code=3).stdout)
    (exception,) = status["exceptions"]
    assert (status["states"], "words wrong" in exception["why"]) == ({"unvalidated": 2, "ready": 1}, True)
    site.wait_for("Ready", "NoUsableGPUs", "3 on node-0: the node has not passed validation")

    rig.host.fault(SLOTS[1], "clear")
    (node,) = json.loads(site.kubectl_gpu("smoke", "node-0", "-ojson").stdout)["nodes"]
    assert [(own["vendor"], own["name"]) for own in node["stages"] if own["result"] != "passed"] == [
        ("nvidia", "rdma")
    ]
    assert len(node["stages"]) == 8
    until("the taint to go", lambda: site.marks(rig) == (False, []))
    site.wait_for("Ready", "Ready")
    assert "3 ready" in site.kubectl_gpu("status").stdout

    said = site.kubectl_gpu("smoke", f"--class={NVIDIA}", f"--image={images.VALIDATOR}").stdout
    assert "a kernel gave the right result" in said
    assert "no GPUClass or DeviceClass" in site.kubectl_gpu("smoke", "--class=typo", code=1).stderr

    for slot in SLOTS[:3]:
        site.kubectl_gpu("cordon", f"node-0/{slot}", "--reason=test")
    assert "out of service" in site.kubectl_gpu("smoke", "-l", "kubernetes.io/hostname=node-0", code=3).stdout
    assert site.wait_for_condition(rig, "GPUValidated", "Skipped")["status"] == "Unknown"
