"""Waits for each GPU's Xids, which are the driver's error events, and writes them to the agent's pipe."""

import json
import os
import threading
import time
from itertools import takewhile

import pynvml

_WAIT_MILLISECONDS = 5000
_RETRY_SECONDS = 60
_NO_INSTANCE = 2**32 - 1


class XidListener:
    """Has an event set and a thread for each GPU, so that a failing GPU does not hide the others' events."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe
        self._threads: dict[str, threading.Thread] = {}
        self._retry_at: dict[str, float] = {}

    def watch(self, address: str, handle: object) -> bool:
        """Start listening to the GPU unless that is already so, and return whether its Xids are being
        received.
        """
        if address in self._threads and self._threads[address].is_alive():
            return True
        if time.monotonic() < self._retry_at.get(address, 0):
            return False
        self._retry_at[address] = time.monotonic() + _RETRY_SECONDS
        events = None
        try:
            events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
        except pynvml.NVMLError:
            if events:
                pynvml.nvmlEventSetFree(events)
            return False
        self._threads[address] = threading.Thread(target=self._relay, args=(address, events), daemon=True)
        self._threads[address].start()
        return True

    def _relay(self, address: str, events: object) -> None:
        while True:
            try:
                event = pynvml.nvmlEventSetWait_v2(events, _WAIT_MILLISECONDS)
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_TIMEOUT:
                    continue
                pynvml.nvmlEventSetFree(events)
                return
            if event.eventType == pynvml.nvmlEventTypeXidCriticalError:
                ids = takewhile(
                    lambda number: number != _NO_INSTANCE, (event.gpuInstanceId, event.computeInstanceId)
                )
                os.write(self._pipe, json.dumps([address, event.eventData, *ids]).encode() + b"\n")
