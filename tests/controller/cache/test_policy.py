"""Which ClusterPolicy the reconcilers see."""

from itertools import count

import pytest

from gpuyard.api.modes import Mode
from gpuyard.controller.cache.policy import FINALIZER, ActivePolicy
from gpuyard.kube.store import Store

_versions = count(1)


def policy(name="default", mode="dra", **metadata):
    defaults = {"creationTimestamp": "2026-01-01T00:00:00Z", "finalizers": [FINALIZER]}
    metadata = defaults | metadata | {"name": name, "resourceVersion": str(next(_versions))}
    return {"metadata": metadata, "spec": {"resourceRegistration": mode}}


@pytest.fixture
def store():
    return Store(lambda item: item)


def listed(store, *policies, served=True):
    active = ActivePolicy(store, lambda: served)
    store.begin_listing()
    store.add_page(policies)
    store.finish_listing(next(_versions))
    return active


def test_an_empty_listing_means_that_there_is_no_policy(store):
    active = listed(store)
    assert active.has_synced
    assert active.spec is None


def test_a_missing_crd_is_not_taken_for_no_policy(store):
    assert not listed(store, served=False).has_synced


def test_a_policy_counts_only_once_it_has_the_finalizer(store):
    active = listed(store, policy(finalizers=[]))
    assert not active.has_synced
    store.record_write(policy())
    assert active.spec.resource_registration is Mode.DRA


def test_an_invalid_spec_leaves_the_last_valid_one_in_force(store):
    active = listed(store, policy())
    store.apply_event(policy(mode="from-a-later-release"), deleted=False)
    assert active.spec.resource_registration is Mode.DRA


def test_a_deleted_policy_stays_in_force_until_its_teardown_ends(store):
    active = listed(store, policy(deletionTimestamp="2026-01-02T00:00:00Z"))
    assert active.terminating
    assert active.spec.resource_registration is Mode.DRA


def test_a_deleted_policy_gives_way_to_a_younger_one(store):
    younger = policy("younger", "dp", creationTimestamp="2026-06-01T00:00:00Z")
    active = listed(store, policy(deletionTimestamp="2026-07-01T00:00:00Z"), younger)
    assert not active.terminating
    assert active.spec.resource_registration is Mode.DP


def test_a_change_of_status_triggers_nobody(store):
    active = listed(store, policy())
    calls = []
    active.on_change(lambda: calls.append(active.spec))
    store.apply_event(policy() | {"status": {"gpus": 8}}, deleted=False)
    assert calls == []
