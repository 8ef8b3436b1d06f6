import re
from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.domain import attributes, resourceslices
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.labels import label_value
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.resourceslice.diff import Writes, difference
from gpuyard.vendors import registry

NVIDIA = registry.vendor_profiles()["nvidia"]


def pool(count, node="node"):
    gpus = [Gpu("nvidia", PciDevice(f"0000:{bus:02x}:00.0", 0x10DE)) for bus in range(count)]
    return resourceslices.build_slices(node, NVIDIA, gpus)


def stored(items, generation):
    items = deepcopy(items)
    for item in items:
        item["spec"]["pool"]["generation"] = generation
        item["metadata"]["resourceVersion"] = "1"
    return items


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


def test_a_large_pool_is_split_and_every_slice_counts_them_all():
    assert [(len(s["spec"]["devices"]), s["spec"]["pool"]["resourceSliceCount"]) for s in pool(65)] == [
        (32, 2),
        (33, 2),
    ]


def test_the_longest_node_names_give_valid_and_distinct_slice_names():
    names = {pool(1, "a." * 126 + last)[0]["metadata"]["name"] for last in "bc"}
    assert [len(name) <= 253 and ".-" not in name for name in names] == [True, True]


def test_a_pool_that_is_right_needs_no_write_whatever_its_generation():
    assert difference(pool(65), stored(pool(65), 7)) == Writes()
    assert difference([], []) == Writes()


def test_a_half_written_pool_is_rewritten_whole_at_a_higher_generation():
    first, second = pool(65)
    writes = difference([first, second], stored([first], 8) + stored([second], 7))
    assert [item["spec"]["pool"]["generation"] for item in writes.put] == [9, 9]


def test_another_drivers_leftover_slice_is_deleted_and_outranked():
    (leftover,) = stored(pool(2), 4)
    leftover["metadata"]["name"] = "node-gpu.nvidia.com-x7k2p"
    writes = difference(pool(2), [leftover])
    assert (writes.delete, writes.put[0]["spec"]["pool"]["generation"]) == ([leftover], 5)
