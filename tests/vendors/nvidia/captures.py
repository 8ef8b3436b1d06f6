"""Builds small captures of `nvidia-smi -q -x`."""

from gpuyard.vendors.nvidia.hardware.capture.parser import parse_capture


def element(path, text):
    for name in reversed(path.split("/")):
        text = f"<{name}>{text}</{name}>"
    return text


def card(*more, bus=0x41, name="NVIDIA A100-SXM4-80GB", memory="81920 MiB"):
    return (
        f'<gpu id="00000000:{bus:02X}:00.0">{"".join(more)}<product_name>{name}</product_name>'
        f"<uuid>GPU-5eed00{bus:02x}-1111-4222-8333-444444444444</uuid><minor_number>{bus % 16}</minor_number>"
        f"{element('fb_memory_usage/total', memory)}</gpu>\n"
    )


def capture(*parts):
    return f"<nvidia_smi_log><driver_version>550.90.07</driver_version>\n{''.join(parts)}</nvidia_smi_log>\n"


def gpus_of(*parts):
    return parse_capture(capture(*parts).encode()).gpus()


def mig(*devices):
    """Each device is its GPU instance, its compute instance, its MiB, and its engines by name."""
    listed = [
        element("gpu_instance_id", instance)
        + element("compute_instance_id", compute)
        + element("device_attributes/shared", "".join(element(f"{k}_count", n) for k, n in engines.items()))
        + element("fb_memory_usage/total", f"{mib} MiB")
        for instance, compute, mib, engines in devices
    ]
    return element("mig_mode/current_mig", "Enabled") + element(
        "mig_devices", "".join(element("mig_device", device) for device in listed)
    )
