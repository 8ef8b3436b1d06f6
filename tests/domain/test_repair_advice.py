"""The action that is advised for a GPU."""

from gpuyard.api.health import Action, FaultKind
from gpuyard.domain.repair_advice import advised_action


def test_the_most_serious_fault_decides():
    faults = {FaultKind.CORE_TEMPERATURE, FaultKind.ROW_REMAP_FAILURE}
    assert advised_action(faults, in_use=False, cordoned=True) == "replace it"


def test_a_gpu_in_use_is_drained_first():
    assert advised_action({FaultKind.XID}, in_use=True, cordoned=False) == "drain it, then reset it or reboot"


def test_a_healthy_cordoned_gpu_only_needs_uncordoning():
    assert advised_action((), in_use=False, cordoned=True) == "uncordon it when done"


def test_a_healthy_gpu_needs_nothing():
    assert advised_action((), in_use=True, cordoned=False) is None


def test_an_xid_that_no_reset_repairs_calls_for_an_inspection():
    assert advised_action({FaultKind.XID}, [Action.INSPECT], in_use=False, cordoned=False) == "inspect it"
