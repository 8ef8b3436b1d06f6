"""Which free GPUs the device plugin prefers for a container."""

from dataclasses import replace
from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from gpuyard.domain.attributes import link_group
from gpuyard.domain.gpu import Gpu, Sharing
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.deviceplugin.preferred_allocation import preferred_gpus


def gpus(*places):
    """Each argument has two characters: a link group, or "-" for none, and a NUMA node."""
    return [
        Gpu(
            "any", PciDevice(f"0000:{n:02x}:00.0", 1, numa_node=int(numa)), link_group=link.strip("-") or None
        )
        for n, (link, numa) in enumerate(places)
    ]


def picked(free, size, required=()):
    return sorted(map(free.index, preferred_gpus(free, [free[n] for n in required], size)))


def test_a_link_counts_for_more_than_a_numa_node():
    assert picked(gpus("-0", "a0", "-0", "a1"), 2) == [1, 3]


def test_among_linked_or_unlinked_gpus_one_numa_node_is_preferred():
    assert picked(gpus("a0", "a1", "a1"), 2) == picked(gpus("-0", "-1", "-1"), 2) == [1, 2]


def test_a_small_request_leaves_the_large_group_whole():
    free = gpus("a0", "a0", "a0", "b0", "b0", "-0")
    assert picked(free, 1) == [5]
    assert picked(free, 2) == [3, 4]
    assert picked(free, 3) == [0, 1, 2]


def test_what_the_kubelet_requires_is_completed_by_its_neighbour():
    assert picked(gpus("a0", "b0", "a0", "b0"), 2, required=[3]) == [1, 3]


@given(st.lists(st.tuples(st.sampled_from("-abc"), st.sampled_from("01")), max_size=8), st.data())
def test_no_other_choice_spans_fewer_link_groups(places, data):
    free = gpus(*places)
    size = data.draw(st.integers(0, len(places)))
    required = data.draw(st.permutations(free))[: data.draw(st.integers(0, size))]
    chosen = preferred_gpus(free, required, size)
    assert len({gpu.address for gpu in chosen}) == size
    assert [gpu for gpu in required if gpu not in chosen] == []
    options = [option for option in combinations(free, size) if all(gpu in option for gpu in required)]
    assert len(set(map(link_group, chosen))) == min(len(set(map(link_group, option))) for option in options)


def test_a_gpu_with_warnings_is_taken_only_if_the_others_are_too_few():
    free = gpus("a0", "a0", "-1", "a0")
    warned = {free[0].address, free[1].address}

    def picked_despite_warnings(size, required=()):
        return sorted(map(free.index, preferred_gpus(free, [free[n] for n in required], size, warned)))

    assert picked_despite_warnings(2) == [2, 3]
    assert picked_despite_warnings(3) == [0, 2, 3]
    assert picked_despite_warnings(2, required=[1]) == [1, 3]


def test_replicas_come_from_the_least_used_gpu_or_when_packed_from_the_most_used():
    busy, idle = (replace(gpu, sharing=Sharing(4)) for gpu in gpus("-0", "-0"))
    free = [replace(gpu, replica=n) for gpu, left in ((busy, 2), (idle, 4)) for n in range(left)]

    def addresses(size, **options):
        return [gpu.address for gpu in preferred_gpus(free, [], size, **options)]

    assert addresses(2) == [idle.address, busy.address]
    assert addresses(3, packs=True) == [busy.address, busy.address, idle.address]
