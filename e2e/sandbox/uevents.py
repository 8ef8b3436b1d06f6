"""Sends kernel uevents for simulated hardware."""

import os
import socket
import struct


def send_uevent(action: str, slot: str, drm_card: str | None = None, **more: str) -> None:
    """Have the kernel broadcast an event, in this thread's network, which must be the sandbox's."""
    path = f"/devices/pci0000:17/{slot}" + (f"/drm/{drm_card}" if drm_card else "")
    subsystem = {"SUBSYSTEM": "drm"} if drm_card else {"SUBSYSTEM": "pci", "PCI_SLOT_NAME": slot}
    fields = {"ACTION": action, "DEVPATH": path, **subsystem, **more}
    event = (f"{action}@{path}\0" + "".join(f"{key}={value}\0" for key, value in fields.items())).encode()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15) as kernel:
        kernel.sendto(struct.pack("=IHHII", 16 + len(event), 16, 1, 0, os.getpid()) + event, (0, 0))
