"""`gpuyard discover` on simulated hosts."""

import os

import pytest

from e2e.sandbox.names import GPU, SLOTS


def test_every_model_is_found_on_one_mixed_host_in_pci_order(simulate, discover):
    host = simulate("b60,a100,flex170,h100,gb200,max1550,l4,geforce")
    gpus = discover("--host-root", host.root)["gpus"]
    assert [gpu["pciAddress"] for gpu in gpus] == SLOTS
    assert [(g["productName"], g["pciDeviceID"], g["architecture"], g["memoryMiB"]) for g in gpus] == [
        ("Intel Arc Pro B60", "0xe211", "Xe2", 24480),
        ("NVIDIA A100-SXM4-40GB", "0x20b0", "Ampere", 40960),
        ("Intel Data Center GPU Flex 170", "0x56c0", "Xe-HPG", 16384),
        ("NVIDIA H100 80GB HBM3", "0x2330", "Hopper", 81559),
        ("NVIDIA GB200", "0x2941", "Blackwell", 189471),
        ("Intel Data Center GPU Max 1550", "0x0bd5", "Xe-HPC", 131072),
        ("NVIDIA L4", "0x27b8", "Ada Lovelace", 23034),
        ("NVIDIA GeForce RTX 3060", "0x2487", "Ampere", 12288),
    ]
    assert [bool(gpu["serial"]) for gpu in gpus] == [False, True, False, True, True, False, True, False]
    assert [gpu["identity"] == "slot" for gpu in gpus] == [gpu["vendor"] == "intel" for gpu in gpus]
    assert [(gpu["pcieRoot"], gpu["numaNode"]) for gpu in gpus[1::6]] == [
        ("pci0000:17", 0),
        ("pci0000:9a", 1),
    ]


def test_gb200s_share_identifiers_within_a_board_or_a_node(simulate, discover):
    gpus = discover("--host-root", simulate("gb200:4").root)["gpus"]
    distinct = {
        key: len({gpu[key] for gpu in gpus} - {None})
        for key in gpus[0]
        if key not in ("deviceNodes", "firmware", "partitions")
    }
    assert [distinct[key] for key in ("uuid", "serial", "chassisSerial", "fabricClique")] == [4, 2, 1, 1]


def test_slices_carry_the_neutral_attributes_beside_the_vendors(simulate, discover):
    host = simulate("h100,flex170")
    nvidia, intel = (item["spec"] for item in discover("--host-root", host.root, output="slices")["items"])
    card = host.machine.cards[0].nvml
    assert nvidia["driver"] == "gpu.nvidia.com"
    assert intel["driver"] == "gpu.intel.com"
    assert nvidia["devices"] == [
        {
            "name": GPU[0],
            "capacity": {"memory": {"value": "81559Mi"}},
            "attributes": {
                "type": {"string": "gpu"},
                "uuid": {"string": card["uuid"]},
                "productName": {"string": "NVIDIA H100 80GB HBM3"},
                "brand": {"string": "Nvidia"},
                "architecture": {"string": "Hopper"},
                "cudaComputeCapability": {"version": "9.0.0"},
                "driverVersion": {"version": "570.86.15"},
                "cudaDriverVersion": {"version": "12.8.0"},
                "addressingMode": {"string": "None"},
                "resource.kubernetes.io/pciBusID": {"string": SLOTS[0]},
                "resource.kubernetes.io/pcieRoot": {"string": "pci0000:17"},
                "resource.kubernetes.io/numaNode": {"int": 0},
                "gpuyard.dev/vendor": {"string": "nvidia"},
                "gpuyard.dev/type": {"string": "gpu"},
                "gpuyard.dev/model": {"string": "NVIDIA H100 80GB HBM3"},
                "gpuyard.dev/serial": {"string": card["serial"]},
                "gpuyard.dev/chassisSerial": {"string": ""},
                "gpuyard.dev/pciDeviceID": {"string": "0x2330"},
                "gpuyard.dev/linkGroup": {"string": f"alone-{SLOTS[0]}"},
                "gpuyard.dev/memoryMiB": {"int": 81559},
                "gpuyard.dev/shared": {"bool": False},
                "gpuyard.dev/classes": {"string": ""},
            },
        }
    ]
    (flex,) = intel["devices"]
    assert flex["name"] == "0000-19-00-0-0x56c0"
    assert flex["capacity"] == {"memory": {"value": "16Gi"}, "millicores": {"value": "1k"}}
    assert {name: [*value.values()] for name, value in flex["attributes"].items() if "/" not in name} == {
        "type": ["gpu"],
        "model": ["Flex 170"],
        "family": ["Data Center Flex"],
        "driver": ["i915"],
        "sriov": [True],
        "pciId": ["0x56c0"],
        "health": ["Healthy"],
        "pciAddress": [SLOTS[1]],
        "pciRoot": ["17"],
    }


def test_the_table_says_why_a_gpu_cannot_be_used(simulate, discover):
    host = simulate("l4:2", driver_root=None)
    table = discover("--host-root", host.root, output="table")
    assert "2 on the bus, 0 usable" in table
    assert f"{SLOTS[1]}: libnvidia-ml.so.1 is not under" in table


def test_slices_leave_out_a_gpu_that_cannot_be_used(simulate, discover):
    host = simulate("l4:2", driver_root=None)
    assert discover("--host-root", host.root, output="slices")["items"] == []


def test_labels_describe_a_model_only_where_all_gpus_agree(simulate, discover):
    labels = discover("--host-root", simulate("h100,l4,b60:2").root, output="labels")
    assert "nvidia.com/gpu.product" not in labels
    assert labels["nvidia.com/gpu.count"] == labels["gpu.intel.com/device.count"] == "2"
    assert labels["nvidia.com/cuda.driver-version.revision"] == "15"
    assert labels["gpu.intel.com/product"] == "Arc_Pro_B60"
    assert labels["gpuyard.dev/gpu.count"] == "4"


def test_a_product_name_cannot_write_to_the_terminal(simulate, discover):
    host = simulate("l4")
    with host.change() as machine:
        machine.cards[0].nvml["name"] = "\x1b[2J[bold]L4"
    assert "?[2J[bold]L4" in discover("--host-root", host.root, output="table")


def test_flags_can_come_from_the_environment(simulate, gpuyard):
    env = os.environ | {"GPUYARD_HOST_ROOT": str(simulate("b60").root), "GPUYARD_OUTPUT": "JSON"}
    assert '"pciDeviceID": "0xe211"' in gpuyard("discover", env=env).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["discover", "--host-root", "/nonexistent"], "has no sys folder"),
        (["discover", "--nvidia-smi-xml", "/nonexistent"], "No such file"),
        (["discover", "--host-root", "/tmp", "--nvidia-smi-xml", "x"], "not both"),
        (["discover", "--driver-timeout", "0"], "more than 0"),
        (["agent", "--node-name", "a,b=c"], "not a node's name"),
        (["agent", "--node-name", "a", "--kubeconfig", "/nonexistent"], "there is no kubeconfig at"),
        (["simulate", "create", "/nonexistent"], "give one of"),
        (["simulate", "fault", "/nonexistent", "--gpu", "0000:18:00.0", "lost"], "not a simulated host"),
    ],
)
def test_bad_input_gets_a_message_without_a_traceback(gpuyard, arguments, message):
    done = gpuyard(*arguments)
    assert done.returncode
    assert message in done.stderr
    assert "Traceback" not in done.stderr
