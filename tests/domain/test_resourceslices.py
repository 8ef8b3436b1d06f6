"""The ResourceSlices that are built for a node's GPUs are within the API server's limits."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.domain import attributes, resourceslices
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.labels import label_value
from gpuyard.domain.pci import PciDevice
from gpuyard.vendors import registry

NVIDIA = registry.vendor_profiles()["nvidia"]


def pool(count, node="node"):
    gpus = [Gpu("nvidia", PciDevice(f"0000:{bus:02x}:00.0", 0x10DE)) for bus in range(count)]
    return resourceslices.build_slices(node, NVIDIA, gpus)


@pytest.mark.parametrize(
    ("raw", "version"),
    [
        ("535.54.03", "535.54.3"),
        ("595.84", "595.84.0"),
        ("6.19.14.31400000", "6.19.14"),
        ("", None),
        ("n/a", None),
    ],
)
def test_a_drivers_version_becomes_semver(raw, version):
    assert attributes.semver(raw) == version


@given(st.text() | st.from_regex(r"v?[0-9.]{0,80}-?\w{0,5}", fullmatch=True))
def test_any_text_becomes_a_value_that_the_api_server_accepts(text):
    encoded = attributes.encode({"text": text, "number": attributes.Version(text)})
    assert len(encoded["text"]["string"].encode()) <= 64
    assert text.startswith(encoded["text"]["string"])
    version = encoded.get("number", {"version": "0.0.0"})["version"]
    assert re.fullmatch(r"((0|[1-9][0-9]{0,17})\.){3}", f"{version}.")
    assert re.fullmatch(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", label_value(text), re.ASCII)


def test_a_large_pool_is_split_evenly():
    assert [len(item["spec"]["devices"]) for item in pool(65)] == [32, 33]


def test_every_slice_counts_all_of_its_pools_slices():
    assert [item["spec"]["pool"]["resourceSliceCount"] for item in pool(65)] == [2, 2]


def test_the_longest_node_names_give_distinct_valid_slice_names():
    names = {pool(1, "a." * 126 + last)[0]["metadata"]["name"] for last in "bc"}
    assert len(names) == 2
    for name in names:
        assert len(name) <= 253
        assert ".-" not in name
