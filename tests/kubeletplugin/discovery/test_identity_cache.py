from dataclasses import replace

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
    (path := tmp_path / "cards.json").write_text(VERSION_1)
    assert identity_cache.load(path, "node") == [CARD]


def test_an_unreadable_file_is_kept_and_stops_nothing(tmp_path):
    (path := tmp_path / "cards.json").write_text(VERSION_1[:40])
    assert identity_cache.load(path, "node") == []
    assert [kept.read_text() for kept in tmp_path.iterdir()] == [VERSION_1[:40]]


def test_a_card_that_stops_answering_or_vanishes_keeps_its_identity():
    for scanned in ([SILENT], []):
        assert [
            (gpu.serial, gpu.problem.kind) for gpu in identity_cache.merge_with_scan([CARD], scanned)
        ] == [("1", "Lost")]


def test_a_silent_card_of_another_model_does_not_inherit_the_slots_identity():
    other = replace(SILENT, pci=replace(CARD.pci, device_id=0x27B8))
    assert identity_cache.merge_with_scan([CARD], [other]) == [other]


def test_a_card_that_moved_is_not_lost_from_its_old_slot():
    moved = replace(CARD, pci=replace(CARD.pci, address=SLOTS[1]))
    assert identity_cache.merge_with_scan([CARD], [moved]) == [moved]


def test_cards_that_came_with_a_disk_image_are_not_ours(tmp_path):
    identity_cache.save(path := tmp_path / "cards.json", "template", [CARD])
    assert (identity_cache.load(path, "template"), identity_cache.load(path, "clone")) == ([CARD], [])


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
