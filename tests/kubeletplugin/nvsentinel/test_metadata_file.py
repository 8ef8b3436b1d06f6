"""NVIDIA's part of gpu_metadata.json."""

import pytest

from e2e.sandbox.names import SLOTS
from gpuyard.vendors.nvidia.hardware.smi import output
from gpuyard.vendors.nvidia.profile.nvml_enums import profile_name

UNKNOWN = 999


def test_a_board_with_switches_has_its_full_topology(simulate, scanner):
    host = simulate("h100:4")
    found, card = scanner("nvidia", host).metadata(), host.machine.cards[1].nvml
    gpus = found.fields.pop("gpus")
    assert found.fields == {
        "driver_version": "570.86.15",
        "chassis_serial": None,
        "nvswitches": ["0000:00:03.0"],
        "nic_topology": {
            "mlx5_0": ["PIX", "PIX", "SYS", "SYS"],
            "mlx5_1": ["SYS", "SYS", "PIX", "PIX"],
            "mlx5_2": ["PIX", "PIX", "SYS", "SYS"],
        },
        "nic_topology_pci_addresses": {
            "mlx5_0": "0000:1a:00.0",
            "mlx5_1": "0000:3d:00.0",
            "mlx5_2": "0000:1a:00.1",
        },
    }
    assert found.failed == []
    assert gpus[1] == {
        "gpu_id": 1,
        "uuid": card["uuid"],
        "pci_address": SLOTS[1],
        "serial_number": card["serial"],
        "device_name": "NVIDIA H100 80GB HBM3",
        "numa_node": 0,
        "minor_number": 1,
        "slowdown_tlimit_c": -2,
        **{f"nvlink_{which}link_count": 18 for which in ("", "active_", "present_")},
        "nvlinks": [
            {"link_id": n, "remote_pci_address": "0000:00:03.0", "remote_link_id": 18 + n} for n in range(18)
        ],
    }


def test_only_active_links_to_switches_are_listed(simulate, scanner):
    host = simulate("geforce:3,gb200")
    with host.change() as machine:
        machine.cards[1].nvml["nvmlDeviceGetNvLinkState"] = UNKNOWN
        machine.cards[2].nvml["peer.0"] = SLOTS[0]
        machine.cards[3].nvml["links_down"] = 1
    fields = scanner("nvidia", host).metadata().fields
    counts = [
        (g.get("nvlink_link_count"), g.get("nvlink_active_link_count"), g["nvlinks"]) for g in fields["gpus"]
    ]
    assert counts == [(0, 0, []), (None, None, []), (1, 1, []), (18, 0, [])]
    assert fields["gpus"][0]["serial_number"] == ""
    assert fields["nvswitches"] == []
    assert "nic_topology" not in fields


@pytest.mark.parametrize(
    "script", ["exit 1", "exec sleep 600", "printf '\\tGPU0\\tCPU Affinity\\nGPU0\\t X \\t0-3\\t0\\n'"]
)
def test_an_nvidia_smi_that_misbehaves_only_leaves_fields_out(simulate, scanner, script, monkeypatch):
    monkeypatch.setattr("gpuyard.vendors.nvidia.hardware.metadata._SMI_TIMEOUTS", 0.05)
    host = simulate("gb200:2")
    (host.root / "usr/bin/nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    found = scanner("nvidia", host).metadata()
    gpu = found.fields["gpus"][0]
    assert found.failed[0] == "topo -m"
    assert gpu["numa_node"] == -1
    assert gpu["nvlinks"][0]["remote_link_id"] == -1
    assert "nic_topology" not in found.fields
    assert found.fields["chassis_serial"] == host.machine.cards[0].nvml["chassis_serial"]


def test_there_is_none_without_a_driver_or_for_intel(simulate, scanner):
    host = simulate("l4,flex170", driver_root=None)
    assert [scanner(vendor, host).metadata() for vendor in ("nvidia", "intel")] == [None, None]


@pytest.mark.parametrize(
    ("text", "numa_nodes", "nics"),
    [
        (
            "\tGPU0\tmlx5_0\tCPU Affinity\r\nGPU0\t X \tPXB\t0-7\r\nmlx5_0\tPXB\t X \r\n",
            [None],
            {"mlx5_0": ["PXB"]},
        ),
        (
            "  GPU0 NIC0 CPU Affinity NUMA Affinity GPU NUMA ID\nGPU0 X NODE 0-71 1,18-33 N/A\n NIC0: ib0",
            [1],
            {"ib0": ["NODE"]},
        ),
        ("\tGPU0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\nGPU0\t X \t\t\t\tN/A\n", [None], {}),
    ],
)
def test_the_matrix_is_read_as_any_driver_prints_it(text, numa_nodes, nics):
    assert output.topology(text) == output.Topology(numa_nodes, nics)


@pytest.mark.parametrize("text", ["", "Failed to run topology matrix", "\tGPU0\tGPU1\nGPU0\t X \n"])
def test_an_incomplete_matrix_is_not_guessed_at(text):
    assert output.topology(text) is None


@pytest.mark.parametrize(
    ("arguments", "name"),
    [((0, 1, 4864, 40960), "1g.5gb"), ((0, 1, 20992, 183359), "1g.23gb"), ((2, 3, 71424, 143771), "3g.71gb")],
)
def test_a_profiles_size_is_rounded_half_up(arguments, name):
    assert profile_name(*arguments) == name


def test_a_gpu_that_the_driver_does_not_list_is_left_out_without_repeating_an_id(simulate, scanner):
    host = simulate("h100:4")
    (nvidia := scanner("nvidia", host)).scan()
    with host.change() as machine:
        machine.cards[1].driver = "vfio-pci"
    found = nvidia.metadata()
    assert [(gpu["gpu_id"], gpu["pci_address"]) for gpu in found.fields["gpus"]] == list(
        enumerate([SLOTS[0], *SLOTS[2:4]])
    )
    assert found.failed == []
