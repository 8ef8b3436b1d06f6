"""The validator: as a command on a simulated host, and in pods."""

import json
import os
import platform

import pytest

from e2e.sandbox import programs
from e2e.sandbox.images import BUSYBOX
from e2e.sandbox.names import NVIDIA, SLOTS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.maintenance import images
from e2e.suites.maintenance.node_pods import add_gpu_node, start_controller
from e2e.suites.scenario import Scenario
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.kinds import GPU_HEALTH_RECORD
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
        stages = {stage["name"]: stage for stage in json.loads(report.read_text())}
        return done.returncode, {
            name: f"{stage['result']}: {stage['message']}" for name, stage in stages.items()
        }

    return run


@pytest.mark.parametrize("architecture", ["sm_50", "sm_80", "sm_90", "sm_100"])
def test_ptxas_accepts_the_kernel(tmp_path, architecture):
    programs.install()
    source = tmp_path / "mix.ptx"
    source.write_bytes(PTX)
    programs.run("ptxas", f"--gpu-name={architecture}", source, "-o", tmp_path / "mix.cubin")
    assert b".text.mix" in (tmp_path / "mix.cubin").read_bytes()


def test_a_wrong_result_fails_the_cuda_stage_so_later_stages_are_skipped(simulate, validate):
    host = simulate("h100:2")
    linked = f"--linked={','.join(SLOTS[:2])}"
    code, stages = validate(host, "--expect=nvidia=2", linked)
    assert code == 0
    assert [line.partition(":")[0] for line in stages.values()] == ["passed", "passed", "passed", "skipped"]
    host.fault(SLOTS[1], "miscompute")
    code, stages = validate(host, linked)
    assert code == 1
    assert stages["peer-to-peer"] == "skipped: cuda failed"
    assert stages["cuda"] == f"failed: a kernel on {SLOTS[1]} got 1 of 65536 words wrong"


def test_a_missing_gpu_or_link_fails(simulate, validate):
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
    assert code == 1
    assert stages["rdma"].endswith("is nvidia-peermem loaded?")


def last_record(env, node_env):
    node = env.api.get(node_env.path)
    return json.loads(node["metadata"]["annotations"]["gpuyard.dev/validation"])


def shell_stage(name, script, **fields):
    return {"name": name, "image": BUSYBOX.name, "command": ["sh", "-c"], "args": [script], **fields}


class TestValidationGate(Scenario):
    def test_a_node_that_fails_is_tainted(self, env, shared_kubelets):
        start_controller(env)
        self.node_env = add_gpu_node(env, shared_kubelets[0], "h100:2,flex170")
        self.node_env.host.fault(SLOTS[1], "miscompute")
        self.node_env.wait_for_phases(*["Ready"] * 3)
        env.controller.change_policy(validation={"enabled": True, "gate": True})
        self.node_env.wait_for_condition("GPUValidated", "Failed", "words wrong")
        until_equal(lambda: (self.node_env.is_cordoned(), self.node_env.taint_keys()), (False, [GATE]))
        until_equal(
            lambda: env.controller.metric_by_label("gpuyard_controller_node_validated", "node"), {"node-0": 0}
        )

    def test_only_the_bad_card_is_blamed(self, env):
        record = last_record(env, self.node_env)
        assert (record["passedGpus"], record["failedGpus"]) == ([SLOTS[0], SLOTS[2]], [SLOTS[1]])
        (failed,) = (gpu for gpu in record["gpus"] if gpu["result"] == "failed")
        assert failed["card"] == self.node_env.host.machine.cards[1].nvml["uuid"]

    def test_the_status_shows_why(self, env):
        status = json.loads(env.kubectl_gpu("status", "-ojson", code=3).stdout)
        (exception,) = status["exceptions"]
        assert status["states"] == {"unvalidated": 2, "ready": 1}
        assert "words wrong" in exception["why"]
        env.controller.wait_for_condition(
            "Ready", "NoUsableGPUs", "3 on node-0: the node has not passed validation"
        )

    def test_the_taint_goes_once_the_node_passes(self, env):
        self.node_env.host.fault(SLOTS[1], "clear")
        (node,) = json.loads(env.kubectl_gpu("smoke", "node-0", "-ojson").stdout)["nodes"]
        assert [
            (stage["vendor"], stage["name"]) for stage in node["stages"] if stage["result"] != "passed"
        ] == [("nvidia", "rdma")]
        assert len(node["stages"]) == 8
        until("the taint to go", self.node_env.is_in_service)
        env.controller.wait_for_condition("Ready", "Ready")
        assert "3 ready" in env.kubectl_gpu("status").stdout

    def test_smoke_can_test_a_class(self, env):
        output = env.kubectl_gpu("smoke", f"--class={NVIDIA}", f"--image={images.VALIDATOR}").stdout
        assert "a kernel gave the right result" in output
        assert "no GPUClass or DeviceClass" in env.kubectl_gpu("smoke", "--class=typo", code=1).stderr

    def test_a_card_whose_fault_has_followed_it_is_tested_unasked_and_returns(self, env):
        self.node_env.host.fault(SLOTS[0], "xid=48")
        until("its record", lambda: env.names(GPU_HEALTH_RECORD.path()))
        self.node_env.host.swap(SLOTS[0], SLOTS[1])

        def results():
            gpus = last_record(env, self.node_env).get("gpus", ())
            return [(gpu["address"], gpu["result"], len(gpu["faults"])) for gpu in gpus]

        until_equal(results, [(SLOTS[1], "passed", 1)])
        self.node_env.wait_for_phases(*["Ready"] * 3)

    def test_a_skip_is_no_pass(self, env):
        for slot in SLOTS[:3]:
            env.kubectl_gpu("cordon", f"node-0/{slot}", "--reason=test")
        assert (
            "out of service" in env.kubectl_gpu("smoke", "-l", "kubernetes.io/hostname=node-0", code=3).stdout
        )
        assert self.node_env.wait_for_condition("GPUValidated", "Skipped")["status"] == "Unknown"

    def test_a_cordoned_card_is_tested_while_a_tenant_waits_for_it(self, env):
        self.node_env.create_pod("tenant")
        self.node_env.wait_unschedulable("tenant")
        script = "echo $WHO $(id -u) has /dev/nvidia[0-9]*; ! test -e /var/run/secrets/kubernetes.io"
        stage = shell_stage("burn", script, env=[{"name": "WHO", "value": "user"}])
        env.controller.change_policy(validation={"stages": [stage]})
        (gpu,) = json.loads(env.kubectl_gpu("smoke", f"--gpu=node-0/{SLOTS[1]}", "-ojson").stdout)["gpus"]
        messages = {stage["name"]: stage["message"] for stage in gpu["stages"]}
        assert messages["cuda"] == f"a kernel gave the right result on {SLOTS[1]}"
        assert messages["burn"] == "user 65532 has /dev/nvidia1"
        assert last_record(env, self.node_env)["passedGpus"] == [SLOTS[1]]
        assert self.node_env.devices() == {}
        assert "nodeName" not in self.node_env.pod("tenant")["spec"]

    def test_a_failing_custom_stage_fails_the_validation(self, env):
        stage = shell_stage("transcode", "echo too slow; exit 2", vendor="intel")
        env.controller.change_policy(validation={"stages": [stage]})
        env.kubectl_gpu("uncordon", f"node-0/{SLOTS[2]}")
        until(
            "the PhysicalGPU to show that",
            lambda: not is_condition_true(self.node_env.physical_gpus()[2], "Cordoned"),
        )
        assert "too slow" in env.kubectl_gpu("smoke", "node-0", code=3).stdout
        self.node_env.wait_for_condition(
            "GPUValidated", "Failed", "transcode failed: it exited with 2: too slow"
        )
        assert last_record(env, self.node_env)["failedGpus"] == [SLOTS[2]]
