"""A virtual clock that jumps from one event to the next."""

import heapq
import math
from functools import partial
from itertools import count

TICK = 5
MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
START = 1_800_000_000


class Clock:
    def __init__(self):
        self.now = START
        self._events = []
        self._order = count()

    @property
    def next_event(self):
        return self._events[0][0] if self._events else math.inf

    def after(self, seconds, action, *arguments):
        due = self.now + math.ceil(seconds / TICK) * TICK
        heapq.heappush(self._events, (due, next(self._order), partial(action, *arguments)))

    def run_due_events(self):
        while self.next_event <= self.now:
            heapq.heappop(self._events)[2]()
