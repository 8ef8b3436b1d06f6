"""Which cards a GPURecoveryPlan is for."""

import json

import pytest

from gpuyard.api.gpurecoveryplan.crd import RecoverySpec
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.config import Installation
from gpuyard.controller.gpurecoveryplan import events as incidents
from gpuyard.controller.maintenance.rollout import FleetSnapshot
from gpuyard.domain import physicalgpu_status
from tests.controller.clusterpolicy.components.test_agent import spec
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
    ],
)
def test_a_card_belongs_to_the_oldest_plan_whose_ids_all_match(fields, older, events):
    body = json.loads((SAMPLES / "resources/physicalgpus.json").read_text())
    body["metadata"]["generation"] = 1
    ids = {"subsystemVendor": {"id": "10de"}, "subsystemDevice": {"id": "16c1"}}
    body["status"]["pciInfo"] |= ids
    body["status"]["faults"] = [{"kind": "ResetRequired"}]
    slot = PhysicalGpuView.from_object(body)
    assert ids.items() <= physicalgpu_status.to_status(slot.gpu, "CUDA")["pciInfo"].items()
    view = FleetSnapshot(spec(), Installation("gpuyard", "image"), {}, {"node": [slot]}, {})
    assert len(list(incidents.needed(view, RecoverySpec.model_validate(PLAN | fields), older))) == events
