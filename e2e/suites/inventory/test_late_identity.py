"""A GPU that was known only by its slot, until a newer kernel gave it a serial."""

import pytest

from e2e.suites.inventory.test_store import (
    ingest,
    place,  # noqa: F401
    timeline,
    writer,  # noqa: F401
)
from gpuyard.domain.journal import EntryKind
from gpuyard.inventory.history import queries
from gpuyard.kubeletplugin.journal.store import JournalStore

SLOT = "0000:18:00.0"
SERIAL = "0x00000000000000a1"
NAMELESS = {"slot": SLOT, "deviceID": "0x674c", "machine": "m1"}


@pytest.fixture
def live(writer, tmp_path):  # noqa: F811
    """Put each GPU in the slot for ten seconds, with a pod of its own."""

    def run(*gpus):
        journal = JournalStore(tmp_path / "journal", "n1")
        for n, gpu in enumerate(gpus, 1):
            holds = {f"ns/pod-{n}": gpu | {"pod": f"ns/pod-{n}"}}
            journal.record({EntryKind.PLACEMENT: {SLOT: gpu | {"run": n}}, EntryKind.HOLD: holds}, 10 * n, {})
        ingest(writer, journal, 50)
        return [what for what, *_ in timeline(writer, 50, SERIAL) if what not in ("placement", "gap")]

    return run


def test_a_gpu_that_gains_a_serial_keeps_its_history(writer, live):  # noqa: F811
    assert live(NAMELESS, NAMELESS, NAMELESS | {"serial": SERIAL}) == ["ns/pod-1", "ns/pod-2", "ns/pod-3"]
    for name in (SERIAL, f"n1/{SLOT}"):
        found = queries.find(writer.database, name, 50)["gpus"]
        assert [(gpu["serial"], gpu["present"]) for gpu in found] == [(SERIAL, True)]


@pytest.mark.parametrize("other", [{"deviceID": "0xe211"}, {"machine": "m0"}, {"serial": "0x0b"}])
def test_it_gets_nothing_from_before_another_gpu_was_there(live, other):
    history = live(NAMELESS, NAMELESS | other, NAMELESS, NAMELESS | {"serial": SERIAL})
    assert [what for what in history if what != "replacement"] == ["ns/pod-3", "ns/pod-4"]
