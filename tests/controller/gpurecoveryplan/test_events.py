"""Which GPUs a GPURecoveryPlan is for."""

import json

import pytest

from gpuyard.api.gpurecoveryplan.crd import RecoverySpec
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.config import Installation
from gpuyard.controller.gpurecoveryplan.events import needed_events
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.domain.physicalgpu_status import to_status
from tests.controller.clusterpolicy.builders import spec
from tests.controller.gpuremediation.fleet import Fleet
from tests.samples import SAMPLES

PLAN = {"deviceId": "0x2330", "defaultResetType": "nvidia"}


@pytest.mark.parametrize(
    ("fields", "older", "events"),
    [
        ({}, [], 1),
        ({"subDeviceId": "0x16c1", "subVendorId": "0x10de"}, [], 1),
        ({"subDeviceId": "0x16c0"}, [], 0),
        ({"subVendorId": "0x1028"}, [], 0),
        ({}, [PLAN], 0),
        ({}, [PLAN | {"subDeviceId": "0x16c1"}], 0),
        ({}, [PLAN | {"subDeviceId": "0x16c0"}], 1),
        ({}, [PLAN | {"defaultResetType": "sbr"}], 1),
    ],
)
def test_a_gpu_belongs_to_the_oldest_plan_whose_ids_all_match(fields, older, events):
    body = json.loads((SAMPLES / "resources/physicalgpus.json").read_text())
    body["metadata"]["generation"] = 1
    ids = {"subsystemVendor": {"id": "10de"}, "subsystemDevice": {"id": "16c1"}}
    body["status"]["pciInfo"] |= ids
    body["status"]["faults"] = [{"kind": "ResetRequired"}]
    view = PhysicalGpuView.from_object(body)
    assert ids.items() <= to_status(view.gpu, "CUDA")["pciInfo"].items()
    snapshot = FleetSnapshot(spec(), Installation("gpuyard", "image"), {}, {"node": [view]}, {})
    assert len(list(needed_events(snapshot, RecoverySpec.model_validate(PLAN | fields), older))) == events


@pytest.mark.parametrize(
    ("faults", "events"),
    [
        ([("Reset", "Xid")], 1),
        ([("Reboot", "Xid")], 0),
        ([("Reset", "DoubleBitECC"), ("Reboot", "Lost")], 0),
    ],
)
def test_no_reset_is_offered_where_a_reboot_is_advised(faults, events):
    fleet = Fleet()
    for action, kind in faults:
        fleet.card.fail(action, kind)
    assert len(list(needed_events(fleet.snapshot(), RecoverySpec.model_validate(PLAN), []))) == events
