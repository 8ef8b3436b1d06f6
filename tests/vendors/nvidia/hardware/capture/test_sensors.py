"""Captures of GPUs that are sick, lost or unusual."""

import pytest

from e2e.sandbox.names import SLOTS
from gpuyard.api.errors import GpuyardError
from gpuyard.cli.gpuyard.host_health import current_faults
from gpuyard.simulator import replay_capture
from gpuyard.vendors.nvidia.hardware.capture.parser import parse_capture
from tests.vendors.nvidia.captures import capture, card, element, gpus_of


@pytest.mark.parametrize(
    ("path", "text", "kinds"),
    [
        ("ecc_errors/volatile/double_bit/total", "2", ["DoubleBitECC"]),
        ("ecc_errors/volatile/double_bit/l2_cache", "1", ["DoubleBitECC"]),
        ("ecc_errors/volatile/dram_uncorrectable", "1", ["DoubleBitECC"]),
        ("ecc_errors/volatile/sram_uncorrectable", "1", ["DoubleBitECC"]),
        ("ecc_errors/volatile/sram_uncorrectable_secded", "1", ["DoubleBitECC"]),
        ("ecc_errors/volatile/dram_correctable", "90", []),
        ("ecc_errors/aggregate/dram_uncorrectable", "4", []),
        ("remapped_rows/remapped_row_failure", "Yes", ["RowRemapFailure"]),
        ("remapped_rows/remapped_row_pending", "Yes", []),
        ("gpu_recovery_action", "Reset", ["ResetRequired"]),
        ("gpu_recovery_action", "Node Reboot", ["ResetRequired"]),
        ("gpu_recovery_action", "Drain and Reset", ["ResetRequired"]),
        ("gpu_recovery_action", "Drain P2P", []),
        ("gpu_recovery_action", "None", []),
        ("gpu_reset_status/reset_required", "Yes", ["ResetRequired"]),
        ("gpu_reset_status/reset_required", "Requested functionality has been deprecated", []),
        ("temperature/gpu_temp", "[GPU requires reset]", ["ResetRequired"]),
        ("temperature/gpu_temp", "104 C", ["CoreTemperature"]),
        ("temperature/memory_temp", "108 C", ["MemoryTemperature"]),
        ("temperature/gpu_temp", "Unknown Error", []),
    ],
)
def test_a_captured_gpu_has_the_faults_that_the_agent_would_raise(path, text, kinds):
    captured = parse_capture(capture(card(element(path, text))).encode())
    (gpu,) = captured.gpus()
    assert [fault.kind for fault in current_faults(gpu, captured.values[gpu.address])] == kinds


@pytest.mark.parametrize(
    ("readings", "kinds"),
    [
        ({"gpu_temp": 88, "gpu_temp_slow_threshold": 89}, []),
        ({"gpu_temp": 89, "gpu_temp_slow_threshold": 89}, ["CoreTemperature"]),
        ({"memory_temp": 95, "gpu_temp_max_mem_threshold": 95}, []),
        ({"memory_temp": 96, "gpu_temp_max_mem_threshold": 95}, ["MemoryTemperature"]),
        ({"gpu_temp": 88, "gpu_temp_tlimit": -1, "gpu_temp_slow_tlimit_threshold": -2}, []),
        ({"gpu_temp": 89, "gpu_temp_tlimit": -2, "gpu_temp_slow_tlimit_threshold": -2}, ["CoreTemperature"]),
        (
            {
                "gpu_temp": 60,
                "gpu_temp_slow_threshold": 0,
                "memory_temp": 60,
                "gpu_temp_max_mem_threshold": 0,
            },
            [],
        ),
    ],
)
def test_a_captured_gpu_is_held_to_its_own_temperature_limits(readings, kinds):
    sensors = "".join(f"<{name}>{celsius} C</{name}>" for name, celsius in readings.items())
    captured = parse_capture(capture(card(element("temperature", sensors))).encode())
    (gpu,) = captured.gpus()
    assert [fault.kind for fault in current_faults(gpu, captured.values[gpu.address])] == kinds


@pytest.mark.parametrize(
    ("state", "status", "obstacle"),
    [
        ("Completed", "Success", None),
        ("N/A", "N/A", None),
        ("Not Supported", "Success", None),
        ("Not Started", "N/A", "its registration has not started"),
        ("In Progress", "N/A", "its registration is in progress"),
        ("Completed", "Insufficient Resources", "its registration has failed"),
    ],
)
def test_a_capture_says_why_its_fabric_is_not_up(state, status, obstacle):
    fabric = element("fabric", f"<state>{state}</state><status>{status}</status>")
    assert parse_capture(capture(card(fabric)).encode()).gpus()[0].fabric_obstacle == obstacle


@pytest.fixture
def faulty_capture(tmp_path):
    path = tmp_path / "faulty.xml"
    path.write_text(
        capture(
            card(bus=1),
            card(element("ecc_errors/volatile/dram_uncorrectable", 5), bus=2),
            card(element("gpu_recovery_action", "Reset"), bus=3),
            card(element("remapped_rows/remapped_row_failure", "Yes"), bus=4),
            card(element("fan_speed", "GPU is lost"), bus=5),
        )
    )
    return path


def test_discover_explains_the_faults_of_a_capture(faulty_capture, discover):
    table = discover("--nvidia-smi-xml", faulty_capture, output="table")
    assert "5 on the bus, 1 usable" in table
    assert "0000:02:00.0: it has had uncorrectable ECC errors" in table
    assert "0000:03:00.0: its driver asks for a reset" in table


def test_a_replay_has_the_same_faults_as_its_capture(faulty_capture, tmp_path, discover):
    for source in (
        ["--nvidia-smi-xml", faulty_capture],
        ["--host-root", replay_capture.create(tmp_path / "host", faulty_capture).root],
    ):
        gpus = discover(*source)["gpus"]
        assert [gpu["usable"] for gpu in gpus] == [True, False, False, False, False]
        kinds = [[fault["kind"] for fault in gpu["faults"] or ()] for gpu in gpus]
        assert kinds == [[], ["DoubleBitECC"], ["ResetRequired"], ["RowRemapFailure"], []]
        assert [gpus[n]["problem"]["kind"] for n in (1, 4)] == ["DoubleBitECC", "Lost"]


@pytest.fixture
def host(simulate):
    """A host with three GPUs, of which only the second is healthy."""
    host = simulate("l4:2,b60")
    host.fault(SLOTS[0], "ecc")
    host.fault(SLOTS[2], "overheat")
    return host


def test_discover_names_a_live_hosts_faults(host, discover):
    rows = discover("--host-root", host.root, output="table").splitlines()[1:4]
    assert [row.split()[-1] for row in rows] == ["DoubleBitECC", "Usable", "CoreTemperature"]


def test_discover_leaves_faulty_gpus_out_of_the_slices(host, discover):
    (only,) = discover("--host-root", host.root, output="slices")["items"]
    assert len(only["spec"]["devices"]) == 1


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("GPU 0000:0B:00.0: GPU is lost.  Reboot the system to recover this GPU", "Lost"),
        ("GPU1: 0000:0B:00.0: GPU is lost.", "Lost"),
        ("GPU0000:0B:00.0: Unknown Error", "DriverUnusable"),
    ],
)
def test_a_gpu_that_nvidia_smi_only_complains_of_is_listed(line, kind):
    complaint = f"Unable to determine the device handle for {line}\n"
    for text in (complaint + capture(card()), capture(card(), complaint)):
        missing, present = parse_capture(text.encode()).gpus()
        assert missing.address == "0000:0b:00.0"
        assert missing.problem.kind == kind
        assert present.problem is None


def test_an_error_in_place_of_the_report_is_quoted():
    with pytest.raises(
        GpuyardError, match="said: Failed to initialize NVML: Driver/library version mismatch"
    ):
        parse_capture(
            b"Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 1\n"
        )


@pytest.mark.parametrize(
    "name",
    [
        "a && b <c> \x01\ufffd",
        "GPU is lost",
        "Unable to determine the device handle for GPU 0000:0B:00.0: Oh",
    ],
)
def test_a_process_name_changes_nothing(name):
    assert gpus_of(card(element("processes/process_info/process_name", name))) == gpus_of(card())


def test_the_newest_schemas_versions_are_read():
    versions = "<!-- note --><kmd_version>615.10</kmd_version><cuda_umd_version>13.4</cuda_umd_version>"
    (gpu,) = gpus_of(versions, card())
    assert gpu.driver_version == "615.10"
    assert gpu.compute_api_version == "13.4"


def test_a_neural_processor_is_not_a_gpu():
    npu = '<gpu id="N/A"><product_name>NVIDIA NPU</product_name><uuid>DLA-1234</uuid></gpu>'
    assert gpus_of(card(), npu) == gpus_of(card())


def test_a_gpu_with_no_memory_of_its_own_is_usable():
    (gpu,) = gpus_of(card(name="NVIDIA GB10", memory="Not Supported"))
    assert gpu.memory_mib is None
    assert gpu.problem is None


def test_a_vgpu_guest_has_its_brand():
    brand = element("product_brand", "NVIDIA Virtual Compute Server")
    (gpu,) = gpus_of(card(brand, element("gpu_virtualization_mode/virtualization_mode", "VGPU")))
    assert gpu.virtual is True
    assert gpu.details["brand"] == "NvidiaVCS"
