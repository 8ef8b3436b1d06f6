"""Reading a capture of `nvidia-smi -q -x`, however it was saved and whatever it lacks."""

import codecs
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.api.errors import GpuyardError
from gpuyard.simulator import replay_capture
from gpuyard.vendors.nvidia.hardware.capture.document import MAX_BYTES
from gpuyard.vendors.nvidia.hardware.capture.parser import parse_capture

SAMPLE = """<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log>
  <driver_version>535.54.03</driver_version>
  <cuda_version>12.2</cuda_version>
  <gpu id="00000001:3B:00.0">
    <product_name>NVIDIA H200</product_name>
    <product_brand>NVIDIA RTX</product_brand>
    <product_architecture>Hopper</product_architecture>
    <addressing_mode>HMM</addressing_mode>
    <mig_mode><current_mig>Disabled</current_mig></mig_mode>
    <serial>0012345678901</serial>
    <uuid>GPU-11111111-2222-3333-4444-555555555555</uuid>
    <minor_number>3</minor_number>
    <platformInfo><chassis_serial_number>1820000000001</chassis_serial_number></platformInfo>
    <pci>
      <pci_bus>3B</pci_bus><pci_device>00</pci_device><pci_domain>0001</pci_domain>
      <pci_sub_class>2</pci_sub_class>
      <pci_device_id>233510DE</pci_device_id>
      <pci_bus_id>00000001:3B:00.0</pci_bus_id>
      <pci_sub_system_id>18BE10DE</pci_sub_system_id>
    </pci>
    <fb_memory_usage><total>143771 MiB</total></fb_memory_usage>
    <fabric>
      <state>Completed</state><status>Success</status>
      <cliqueId>7</cliqueId><clusterUuid>0a1b2c3d-0000-4000-8000-00000000000f</clusterUuid>
    </fabric>
  </gpu>
</nvidia_smi_log>
"""
LEAVES = re.findall(r"<(\w+)>[^<\n]+</\1>", SAMPLE)


def gpus(text):
    return parse_capture(text.encode() if isinstance(text, str) else text).gpus()


def edited(values):
    """None removes the element."""
    text = SAMPLE
    for name, value in values.items():
        text = re.sub(rf"<{name}>[^<]*</{name}>", "" if value is None else f"<{name}>{value}</{name}>", text)
    return text


def test_a_capture_gives_the_gpus_identity():
    (gpu,) = gpus(SAMPLE)
    assert gpu.address == "0001:3b:00.0"
    assert gpu.pci.device_id == 0x2335
    assert gpu.pci.subsystem_device_id == 0x18BE
    assert gpu.serial == "0012345678901"
    assert gpu.chassis_serial == "1820000000001"
    assert gpu.memory_mib == 143771
    assert gpu.driver_version == "535.54.03"
    assert gpu.details["brand"] == "NvidiaRTX"
    assert gpu.fabric_clique == "0a1b2c3d-0000-4000-8000-00000000000f.7"


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.encode("utf-16"),
        SAMPLE.encode("utf-16-le"),
        SAMPLE.encode("utf-16-be"),
        f"root@node:~# nvidia-smi -q -x\n{SAMPLE}root@node:~# ",
        re.sub(r"</?\w+", lambda tag: tag[0].upper(), SAMPLE),
        SAMPLE.replace("NVIDIA H200", "\n  NVIDIA H200\n"),
    ],
    ids=["bom", "crlf", "utf-16", "utf-16-le", "utf-16-be", "prompt", "upper-case", "reindented"],
)
def test_a_capture_as_people_save_it_reads_like_a_clean_one(saved):
    assert gpus(saved) == gpus(SAMPLE)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        f"PS> nvidia-smi -q -x\r\n{SAMPLE}PS> ",
        f"Unable to determine the device handle for GPU 0000:0B:00.0: GPU is lost\r\n{SAMPLE}",
        SAMPLE.replace("</gpu>", "<processes>a & b</processes></gpu>"),
    ],
    ids=["prompt", "lost-gpu", "process-name"],
)
def test_a_capture_in_utf_16_may_have_whatever_one_in_utf_8_may(text, encoding):
    assert gpus(text.encode(encoding)) == gpus(text)


@given(st.dictionaries(st.sampled_from(LEAVES), st.sampled_from([None, "", "N/A", "[N/A]", "Unknown Error"])))
def test_any_element_may_be_missing_empty_or_not_available(values):
    (whole,) = gpus(SAMPLE)
    (gpu,) = gpus(edited(values))
    assert gpu.address == whole.address
    assert gpu.problem is None
    fields = {"serial": "serial", "uuid": "uuid", "product_name": "product_name", "total": "memory_mib"}
    for element, field in fields.items():
        assert getattr(gpu, field) == (None if element in values else getattr(whole, field))


@pytest.mark.parametrize("absent", [None, "[REDACTED]"])
def test_a_capture_with_nothing_but_an_address_replays_as_a_usable_host(tmp_path, scanner, absent):
    path = tmp_path / "capture.xml"
    path.write_text(edited(dict.fromkeys(LEAVES, absent)))
    driver = scanner("nvidia", replay_capture.create(tmp_path / "host", path))
    (gpu,) = driver.scan()
    assert gpu.address == "0001:3b:00.0"
    assert gpu.problem is None
    assert gpu.memory_mib is None
    assert gpu.pci.device_id is None
    assert [node.path for node in driver.backend.device_edits(gpu, admin=False).nodes] == ["/dev/nvidia0"]
    assert driver.backend.shared_edits().mounts


def test_a_replayed_host_reads_through_nvml_as_its_capture_does(tmp_path, scanner):
    path = tmp_path / "capture.xml"
    path.write_text(SAMPLE)
    (gpu,) = scanner("nvidia", replay_capture.create(tmp_path / "host", path)).scan()
    assert [replace(gpu, pci=replace(gpu.pci, binding=None), host_driver=None)] == gpus(SAMPLE)


@pytest.mark.parametrize(
    ("values", "kind"), [({"current_mig": "Enabled"}, "Partitioned"), ({"uuid": "GPU is lost"}, "Lost")]
)
def test_a_gpu_that_was_not_whole_when_captured_is_not_usable(values, kind):
    assert gpus(edited(values))[0].problem.kind == kind


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no nvidia_smi_log element"),
        ("NVIDIA-SMI has failed", "no nvidia_smi_log element"),
        (SAMPLE[:900], "cut short"),
        (SAMPLE.replace("</serial>", ""), "not valid XML (mismatched tag: line 28"),
        (SAMPLE * 2, "more than one capture"),
        ("<nvidia_smi_log><gpu/></nvidia_smi_log>", "GPU number 1 has no PCI address"),
        ("<nvidia_smi_log>" + '<gpu id="0:01:00.0"/>' * 2 + "</nvidia_smi_log>", "two GPUs have"),
        ("<nvidia_smi_log>" + "<gpu/>" * 129 + "</nvidia_smi_log>", "the limit is 128"),
        ("<nvidia_smi_log>" + "<a>" * 100_000, "nest more than 32 deep"),
        (" " * (MAX_BYTES + 1), "16 MiB at most"),
        ('<!DOCTYPE a [<!ENTITY x SYSTEM "/etc/passwd">]><nvidia_smi_log>&x;</nvidia_smi_log>', "undefined"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_capture_is_refused_with_the_cause(text, message):
    with pytest.raises(GpuyardError, match=re.escape(message)):
        gpus(text)


@pytest.mark.parametrize(
    ("name", "count", "serials", "chassis"), [("h100", 8, 8, None), ("gb200", 4, 2, "1821225190819")]
)
def test_real_captures_replay_as_hosts(
    real_capture, gpuyard, discover, tmp_path, name, count, serials, chassis
):
    path = real_capture(name)
    assert gpuyard("simulate", "create", tmp_path / "host", "--nvidia-smi-xml", path).returncode == 0
    found = discover("--host-root", tmp_path / "host")["gpus"]
    assert found == discover("--nvidia-smi-xml", path)["gpus"]
    assert [gpu["uuid"] for gpu in found] == [e.text for e in ElementTree.parse(path).iterfind("gpu/uuid")]
    assert len(found) == count
    assert len({gpu["serial"] for gpu in found}) == serials
    assert {(gpu["chassisSerial"], gpu["linkGroup"]) for gpu in found} == {(chassis, found[0]["linkGroup"])}
