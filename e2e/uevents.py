"""Kernel events for simulated hardware."""

import os
import socket
import struct


def send_uevent(action: str, slot: str) -> None:
    """Have the kernel broadcast an event, in this thread's network, which must be the sandbox's."""
    path = f"/devices/pci0000:17/{slot}"
    event = (
        f"{action}@{path}\0ACTION={action}\0DEVPATH={path}\0SUBSYSTEM=pci\0PCI_SLOT_NAME={slot}\0".encode()
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15) as kernel:
        kernel.sendto(struct.pack("=IHHII", 16 + len(event), 16, 1, 0, os.getpid()) + event, (0, 0))
