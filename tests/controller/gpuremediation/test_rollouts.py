"""Which attempts become work for maintenance."""

from gpuyard.api.maintenance import MaintenanceStep
from tests.controller.gpuremediation.fleet import faulty


def test_a_reset_is_called_off_as_soon_as_another_card_is_in_the_slot():
    """Maintenance may reconcile before the remediation has been brought up to date."""
    fleet = faulty()
    fleet.start(MaintenanceStep.RELEASING)
    assert len(fleet.rollouts()) == 1
    fleet.card.change(uuid="GPU-new", serial="new")
    fleet.card.faults = []
    assert fleet.rollouts() == []
