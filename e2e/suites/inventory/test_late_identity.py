"""A card that was known only by its slot, until a newer kernel gave it a serial."""

import pytest

from e2e.suites.inventory.test_store import (
    place,  # noqa: F401
    pull,
    scribe,  # noqa: F401
    told,
)
from gpuyard.domain.journal import EntryKind
from gpuyard.inventory.history import queries
from gpuyard.kubeletplugin.journal.store import JournalStore

SLOT = "0000:18:00.0"
SERIAL = "0x00000000000000a1"
NAMELESS = {"slot": SLOT, "deviceID": "0x674c", "machine": "m1"}


@pytest.fixture
def live(scribe, tmp_path):  # noqa: F811
    """Put each card in the slot for ten seconds, with a pod of its own."""

    def run(*cards):
        journal = JournalStore(tmp_path / "journal", "n1")
        for n, card in enumerate(cards, 1):
            holds = {f"ns/pod-{n}": card | {"pod": f"ns/pod-{n}"}}
            journal.record(
                {EntryKind.PLACEMENT: {SLOT: card | {"run": n}}, EntryKind.HOLD: holds}, 10 * n, {}
            )
        pull(scribe, journal, 50)
        return [what for what, *_ in told(scribe, 50, SERIAL) if what not in ("placement", "gap")]

    return run


def test_it_stays_one_gpu_with_one_history(scribe, live):  # noqa: F811
    assert live(NAMELESS, NAMELESS, NAMELESS | {"serial": SERIAL}) == ["ns/pod-1", "ns/pod-2", "ns/pod-3"]
    for name in (SERIAL, f"n1/{SLOT}"):
        found = queries.find(scribe.database, name, 50)["gpus"]
        assert [(gpu["serial"], gpu["present"]) for gpu in found] == [(SERIAL, True)]


@pytest.mark.parametrize("other", [{"deviceID": "0xe211"}, {"machine": "m0"}, {"serial": "0x0b"}])
def test_it_gets_nothing_from_before_another_card_was_there(live, other):
    history = live(NAMELESS, NAMELESS | other, NAMELESS, NAMELESS | {"serial": SERIAL})
    assert [what for what in history if what != "replacement"] == ["ns/pod-3", "ns/pod-4"]
