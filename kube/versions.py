"""Reads version numbers, for the bugs of Kubernetes that no probe can reveal."""

import json
import re

from gpuyard.kube.client import Client

# An older scheduler checks a device's capacity against another device of the slice (kubernetes#133705).
# No patch release of 1.34 has the fix.
_CAPACITY_FIXED_IN = (1, 35)


def parse_version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]{1,9}", text)[:3]))


async def server_version(client: Client) -> str:
    return str(json.loads(await client.get_text("/version", 2**16))["gitVersion"])


def miscounts_capacity(server: str) -> bool:
    """Return whether the scheduler that goes with this API server mishandles `DRAConsumableCapacity`."""
    return parse_version(server) < _CAPACITY_FIXED_IN
