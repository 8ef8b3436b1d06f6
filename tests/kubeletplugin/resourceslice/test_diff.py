"""The writes that bring a pool's stored ResourceSlices up to date."""

from copy import deepcopy

from gpuyard.kubeletplugin.resourceslice.diff import Writes, difference
from tests.domain.test_resourceslices import pool


def stored(items, generation):
    items = deepcopy(items)
    for item in items:
        item["spec"]["pool"]["generation"] = generation
        item["metadata"]["resourceVersion"] = "1"
    return items


def test_a_pool_that_is_right_needs_no_write_whatever_its_generation():
    assert difference(pool(65), stored(pool(65), 7)) == Writes()


def test_an_empty_pool_needs_no_write():
    assert difference([], []) == Writes()


def test_a_half_written_pool_is_rewritten_whole_at_a_higher_generation():
    first, second = pool(65)
    writes = difference([first, second], stored([first], 8) + stored([second], 7))
    assert [item["spec"]["pool"]["generation"] for item in writes.put] == [9, 9]


def test_another_drivers_leftover_slice_is_replaced_at_a_higher_generation():
    (leftover,) = stored(pool(2), 4)
    leftover["metadata"]["name"] = "node-gpu.nvidia.com-x7k2p"
    writes = difference(pool(2), [leftover])
    assert writes.delete == [leftover]
    assert writes.put[0]["spec"]["pool"]["generation"] == 5
