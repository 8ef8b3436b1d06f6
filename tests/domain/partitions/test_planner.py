"""The partition planner, checked against an exhaustive search of an H100's placements."""

from collections import Counter
from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import Partition, Partitioning, PartitionProfile
from gpuyard.domain.partitions import geometry, names
from gpuyard.domain.partitions.layouts import MIG, DesiredLayout
from gpuyard.domain.partitions.planner import LayoutPhase, PartsInUse, plan
from gpuyard.domain.pci import PciDevice
from gpuyard.vendors.nvidia.profile import mig_parted

# These are an H100's profiles, from a real listing.
PROFILES = [
    PartitionProfile(name, id_, mib, slices, most, {"multiprocessors": sms, "ofa-engines": ofa}, starts, size)
    for name, id_, mib, slices, most, sms, ofa, starts, size in (
        ("1g.10gb", 19, 9984, 1, 7, 16, 0, range(7), 1),
        ("1g.10gb+me", 20, 9984, 1, 1, 16, 1, range(7), 1),
        ("1g.20gb", 15, 20096, 1, 4, 26, 0, (0, 2, 4, 6), 2),
        ("2g.20gb", 14, 20096, 2, 3, 32, 0, (0, 2, 4), 2),
        ("3g.40gb", 9, 40448, 3, 2, 60, 0, (0, 4), 4),
        ("4g.40gb", 5, 40448, 4, 1, 64, 0, (0,), 4),
        ("7g.80gb", 0, 81152, 7, 1, 132, 1, (0,), 8),
    )
]
PLACEMENTS = [Partition(p, start, f"MIG-{p.id}-{start}") for p in PROFILES for start in p.starts]


def memory_slices(partition):
    return set(range(partition.start, partition.start + partition.profile.size))


def exhaustive(chosen=(), rest=tuple(PLACEMENTS)):
    yield chosen
    for position, one in enumerate(rest):
        room = sum(other.profile == one.profile for other in chosen) < one.profile.max_instances
        if room and not any(memory_slices(one) & memory_slices(other) for other in chosen):
            yield from exhaustive((*chosen, one), rest[position + 1 :])


def counts(partitions):
    return Counter(partition.name for partition in partitions)


VALID = list(exhaustive())
FEASIBLE = {frozenset(counts(one).items()) for one in VALID}


def h100(partitions=(), **fields):
    parts = Partitioning(MIG, True, False, 7, PROFILES, partitions, switchable=True)
    return Gpu("nvidia", PciDevice("0000:18:00.0", 0x10DE, 0x2330), partitioning=replace(parts, **fields))


@given(st.dictionaries(st.sampled_from([p.name for p in PROFILES]), st.integers(1, 4), max_size=4))
def test_the_planner_finds_a_layout_exactly_when_exhaustive_search_does(wanted):
    found = plan(h100(), DesiredLayout("", 0, MIG, wanted), PartsInUse())
    assert (found.phase is not LayoutPhase.IMPOSSIBLE) == (frozenset(wanted.items()) in FEASIBLE)


def test_every_feasible_layout_has_an_arrangement():
    assert all(any(geometry.arrangements(PROFILES, dict(wanted))) for wanted in FEASIBLE if wanted)


@given(st.sampled_from(VALID), st.sampled_from(VALID), st.data())
def test_a_plan_spares_what_is_busy_whenever_any_arrangement_could(now, goal, data):
    busy = {p.key for p in now if data.draw(st.booleans())}
    found = plan(h100(now), DesiredLayout("", 0, MIG, counts(goal)), PartsInUse(placements=busy))
    could = any(counts(one) == counts(goal) and busy <= {p.key for p in one} for one in VALID)
    assert (found.phase is not LayoutPhase.BLOCKED) == could
    if could:
        after = [*found.keep, *found.change.create]
        assert counts(after) == counts(goal)
        assert not any(memory_slices(one) & memory_slices(other) for one, other in combinations(after, 2))
        assert busy.isdisjoint(p.key for p in found.change.destroy)


def test_names_overlap_exactly_where_their_partitions_do():
    named = {names.device_name("gpu-a", p): p for p in PLACEMENTS}
    for (one, a), (other, b) in combinations(named.items(), 2):
        assert names.overlap(one, f"{other}-share-1") == bool(memory_slices(a) & memory_slices(b))


@pytest.mark.parametrize("whole", ["gpu-a", "gpu-a-vfio", "gpu-a-share-0"])
def test_every_partition_overlaps_its_whole_gpu(whole):
    assert all(names.overlap(names.device_name("gpu-a", partition), whole) for partition in PLACEMENTS)


def test_a_replica_overlaps_only_itself():
    assert names.overlap("gpu-a-share-0", "gpu-a-share-0")
    assert not names.overlap("gpu-a-share-0", "gpu-a-share-1")
    assert not names.overlap("gpu-a-share-0", "gpu-b")


def test_taking_the_first_free_placement_leaves_room_for_the_largest_that_could_remain():
    small = [p for p in geometry.placements(PROFILES) if p.name == "1g.10gb"]
    assert {p.start for p in small[:3]} == {4, 5, 6}


FILE = """\
version: v1
mig-configs:
  mine:
    - devices: all
      mig-enabled: false
    - devices: [1]
      device-filter: 0x233010DE
      mig-enabled: true
      mig-devices: {3g.40gb: 2}
"""


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("all-1g.10gb", {"1g.10gb": 7}),
        ("all-1g.10gb.me", {"1g.10gb+me": 1}),
        ("all-1g.20gb", {"1g.20gb": 4}),
        ("all-balanced", {"1g.10gb": 2, "2g.20gb": 1, "3g.40gb": 1}),
        ("all-enabled", {}),
        ("all-disabled", None),
        ("mine", {"3g.40gb": 2}),
    ],
)
def test_a_label_value_gives_the_layout_that_mig_parted_would(name, wanted):
    gpus = [replace(h100(), pci=PciDevice(address, 0x10DE, 0x2330)) for address in "ab"]
    desired = mig_parted.desired_layouts(name, FILE, gpus)["b"]
    assert desired.error is None
    assert (desired.profiles if desired.technology else None) == wanted


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("v1", "v2", "version must be v1"),
        ("devices: all", "device: all", "unknown key 'device'"),
        ("mig-enabled: true", "mig-enabled: false", "must be empty"),
        ("0x233010DE", "h100", "device-filter"),
        (": 2}", ": -2}", "must be a count"),
        (": 2}", ": 1, 3g.40gb: 1}", "the key '3g.40gb' twice, at line 9"),
        ("  mine:", "  mine: [{devices: all, mig-enabled: false}]\n  mine:", "the key 'mine' twice"),
        ("{3g", "[" * 500, "MIG configuration"),
    ],
)
def test_a_bad_file_makes_the_layout_impossible(old, new, why):
    gpu = h100(PLACEMENTS[:1])
    (desired,) = mig_parted.desired_layouts("all-disabled", FILE.replace(old, new), [gpu]).values()
    found = plan(gpu, desired, PartsInUse())
    assert found.phase is LayoutPhase.IMPOSSIBLE
    assert not found.change
    assert why in found.message
