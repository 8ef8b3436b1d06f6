"""Judges what is done to the fleet by the hidden truth. It reads none of the product's records or ledgers."""

from tests.controller.fleet_model.clock import DAY, HOUR, START
from tests.controller.fleet_model.hardware import INCURABLE, Truth

# A cured card may still wait for the circuit breaker, for room in the budget and for its validation.
_RETURN_SECONDS = 4 * HOUR
_MAINTENANCE_SECONDS = HOUR


class Violation(AssertionError):
    pass


class Oracle:
    def __init__(self, clock, max_unavailable):
        self.most_unavailable = 0
        self.nothing_may_start = False
        self._clock = clock
        self._limit = max_unavailable
        self._unavailable = {}
        """When each node that is cordoned or down became so."""
        self._out = set()

    def node_seen(self, node, *, is_cordoned):
        if is_cordoned or not node.is_up:
            is_new = node not in self._unavailable
            self._require(not (is_new and self.nothing_may_start), f"{node.name} is taken out amid the burst")
            self._unavailable.setdefault(node, self._clock.now)
        else:
            self._unavailable.pop(node, None)
        count = len(self._unavailable)
        self.most_unavailable = max(self.most_unavailable, count)
        self._require(count <= self._limit, f"the budget is exceeded: {count} nodes are unavailable")

    def card_seen(self, card, *, is_out, is_offered):
        (self._out.add if is_out else self._out.discard)(card)
        is_known_bad = card.symptom or card.is_marked or card.truth in (Truth.NEVER, Truth.HIDDEN)
        self._require(not (is_offered and is_known_bad), "a bad card is offered", card)

    def resetting(self, slot):
        self._require(not slot.pod, "a GPU is reset under its pod", slot.card)
        self._require(self._may_be_out(slot.card), "a healthy card is reset", slot.card)

    def rebooting(self, node):
        self._require(not any(slot.pod for slot in node.slots), f"{node.name} is rebooted under its pods")
        cards = [slot.card for slot in node.slots]
        is_needed = any(card.truth in (Truth.REBOOT, *INCURABLE) for card in cards)
        self._require(is_needed, f"{node.name} is rebooted for a healthy card")

    def marked(self, card):
        self._require(card.truth in INCURABLE, "a healthy card is marked for replacement", card)

    def after_step(self):
        for node, since in self._unavailable.items():
            self._require(self._clock.now - since < _MAINTENANCE_SECONDS, f"{node.name} does not return")
        self._out = {card for card in self._out if card.slot}
        for card in self._out:
            self._require(self._may_be_out(card), "a healthy card is out of service", card)

    def at_end(self, cards):
        for card in cards:
            is_settled = card.is_marked or card.truth is None
            self._require(is_settled, "a bad card is neither repaired nor marked", card)
        self._require(not self._unavailable, f"{len(self._unavailable)} nodes are still unavailable")
        for card in self._out:
            self._require(card.is_marked, "a card is still out of service", card)

    def _may_be_out(self, card):
        return card.trouble or (card.cured_at and self._clock.now - card.cured_at < _RETURN_SECONDS)

    def _require(self, condition, violation, card=None):
        if not condition:
            about = f": {card.uuid} in {card.slot and card.slot.name}, {card.trouble}" if card else ""
            raise Violation(f"on day {(self._clock.now - START) / DAY:.3f}, {violation}{about}")
