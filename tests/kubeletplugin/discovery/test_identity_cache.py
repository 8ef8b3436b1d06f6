"""What the agent remembers of a card that no longer reports its identity."""

from dataclasses import replace

import pytest

from e2e.sandbox.names import SLOTS
from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.discovery import identity_cache

CARD = Gpu("nvidia", PciDevice(SLOTS[0], 0x10DE, 0x2330), uuid="GPU-a", serial="1", product_name="H100")
SILENT = Gpu("nvidia", CARD.pci, problem=Unavailability(UnavailableReason.LOST, "gone"))

VERSION_1 = """{"version": 1, "cards": [{"vendor": "nvidia", "pciAddress": "0000:18:00.0",
"pciVendorID": 4318, "pciDeviceID": 9008, "uuid": "GPU-a", "serial": "1", "chassisSerial": null,
"productName": "H100", "new": 1}]}"""


def test_version_1_of_the_file_opens(tmp_path):
    path = tmp_path / "cards.json"
    path.write_text(VERSION_1)
    assert identity_cache.load(path, "node") == [CARD]


def test_an_unreadable_file_is_set_aside(tmp_path):
    path = tmp_path / "cards.json"
    path.write_text(VERSION_1[:40])
    assert identity_cache.load(path, "node") == []
    assert [kept.read_text() for kept in tmp_path.iterdir()] == [VERSION_1[:40]]


@pytest.mark.parametrize("scanned", [[SILENT], []], ids=["unresponsive", "vanished"])
def test_a_lost_card_keeps_its_identity(scanned):
    (gpu,) = identity_cache.merge_with_scan([CARD], scanned)
    assert gpu.serial == "1"
    assert gpu.problem.kind == "Lost"


def test_a_silent_card_of_another_model_does_not_inherit_the_slots_identity():
    other = replace(SILENT, pci=replace(CARD.pci, device_id=0x27B8))
    assert identity_cache.merge_with_scan([CARD], [other]) == [other]


def test_a_card_that_moved_is_not_lost_from_its_old_slot():
    moved = replace(CARD, pci=replace(CARD.pci, address=SLOTS[1]))
    assert identity_cache.merge_with_scan([CARD], [moved]) == [moved]


def test_cards_that_came_with_a_disk_image_are_not_ours(tmp_path):
    path = tmp_path / "cards.json"
    identity_cache.save(path, "template", [CARD])
    assert identity_cache.load(path, "template") == [CARD]
    assert identity_cache.load(path, "clone") == []


def test_a_serial_that_fails_to_read_once_is_kept_for_the_same_uuid_only():
    assert identity_cache.merge_with_scan([CARD], [replace(CARD, serial=None)]) == [CARD]
    assert (
        identity_cache.merge_with_scan([CARD], [replace(CARD, serial=None, uuid="other")])[0].serial is None
    )


def test_a_dead_card_keeps_its_driver_version_only_until_its_neighbours_have_another():
    dead = replace(CARD, driver_version="570", problem=Unavailability(UnavailableReason.LOST, ""))
    for neighbours, version in (([], "570"), (["570"], "570"), (["580"], None)):
        living = [replace(CARD, driver_version=each) for each in neighbours]
        assert identity_cache.without_outdated(dead, [dead, *living]).driver_version == version


def test_saving_another_card_in_a_slot_reports_the_replacement(tmp_path):
    cache = identity_cache.IdentityCache(tmp_path, "node", ())
    new = replace(CARD, uuid="GPU-b", serial="2")
    assert cache.update({"nvidia": [CARD]}) == []
    assert cache.update({"nvidia": [new]}) == [(CARD, new)]


def test_a_vendor_that_has_not_been_scanned_keeps_its_cards(tmp_path):
    cache = identity_cache.IdentityCache(tmp_path, "node", ())
    cache.update({"nvidia": [CARD]})
    cache.update({"intel": []})
    assert cache.load() == [CARD]
