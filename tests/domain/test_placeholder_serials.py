"""A placeholder is no identity, wherever it comes from."""

import pytest

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.serials import none_if_placeholder
from gpuyard.kubeletplugin.discovery import identity_cache
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.hardware.capture.parser import raw_serials
from tests.vendors.nvidia.captures import capture, card, element, gpus_of

ZERO_UUID = "GPU-00000000-0000-0000-0000-000000000000"
PLACEHOLDERS = [
    *("0000000000000", "FFFFFFFFFFFFF", "0x0000", "N/A", "[Not Supported]", "Default string", "None"),
    *("To Be Filled By O.E.M.", "Not Specified", "0123456789", "[REDACTED]", "xxxxxxxx", ZERO_UUID),
]


@pytest.mark.parametrize("text", PLACEHOLDERS)
def test_a_captures_placeholder_is_unknown_to_discovery(text):
    serials = element("serial", text) + element("platformInfo/chassis_serial_number", text)
    (gpu,) = gpus_of(card(serials, element("uuid", text)))
    assert gpu.serial is None
    assert gpu.chassis_serial is None
    assert gpu.uuid is None
    assert gpu.identity == "slot"


@pytest.mark.parametrize("text", PLACEHOLDERS)
def test_a_captures_placeholder_is_unknown_to_the_collector(text):
    serials = element("serial", text) + element("platformInfo/chassis_serial_number", text)
    assert raw_serials(capture(card(serials)).encode()) == [("N/A", "N/A")]


@pytest.mark.parametrize("text", ["0322218049033", "0000000000001", "F0F0F0", "7", "PowerEdge XE9680"])
def test_a_real_value_is_kept(text):
    assert none_if_placeholder(text) == text


def test_nvmls_placeholders_are_unknown(simulate, scanner):
    host = simulate("gb200")
    with host.change() as machine:
        blanks = {"serial": "0" * 13, "chassis_serial": "F" * 13, "uuid": ZERO_UUID, "cluster_uuid": "f" * 32}
        machine.cards[0].nvml |= blanks
    (gpu,) = scanner("nvidia", host).scan()
    assert gpu.serial is None
    assert gpu.chassis_serial is None
    assert gpu.uuid is None
    assert gpu.fabric_clique is None
    assert gpu.problem is None


def test_a_placeholder_that_an_earlier_agent_stored_is_not_recalled(tmp_path):
    stored = Gpu("nvidia", PciDevice("0000:00:1e.0", 0x10DE), uuid="GPU-1", serial="0" * 13)
    identity_cache.save(tmp_path / "cards.json", "node", [stored])
    assert [(gpu.uuid, gpu.serial) for gpu in identity_cache.load(tmp_path / "cards.json", "node")] == [
        ("GPU-1", None)
    ]


def test_dmis_placeholder_is_no_product_name(simulate):
    assert Host(simulate("b60", product_name="To be filled by O.E.M.").root).machine().product_name is None
