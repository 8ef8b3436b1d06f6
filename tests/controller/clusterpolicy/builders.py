"""Builds the policies, snapshots and nodes that the controller's unit tests start from."""

from decimal import Decimal

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.cache import managed_kinds
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import Installation


def spec(**fields):
    return PolicySpec.model_validate({"resourceRegistration": "dra"} | fields)


def snapshot(policy=None, made=None, **fields):
    made = dict.fromkeys(managed_kinds.MANAGED_KINDS, ()) if made is None else made
    return Snapshot(policy or spec(), Installation("gpuyard", "image"), made, **fields)


def node(name, ready=True, **gpus):
    return {name: NodeView(name, {}, ready, Decimal(1), Decimal(1), gpus)}
