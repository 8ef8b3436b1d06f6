"""NVML's enumerations and MIG profiles, spelt as NVIDIA's DRA driver publishes them."""

import math

ARCHITECTURES = {
    2: "Kepler",
    3: "Maxwell",
    4: "Pascal",
    5: "Volta",
    6: "Turing",
    7: "Ampere",
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}

BRANDS = {
    1: "Quadro",
    2: "Tesla",
    3: "NVS",
    4: "Grid",
    5: "GeForce",
    6: "Titan",
    7: "NvidiaVApps",
    8: "NvidiaVPC",
    9: "NvidiaVCS",
    10: "NvidiaVWS",
    11: "NvidiaCloudGaming",
    12: "QuadroRTX",
    13: "NvidiaRTX",
    14: "Nvidia",
    15: "GeForceRTX",
    16: "TitanRTX",
}

ADDRESSING_MODES = {0: "None", 1: "HMM", 2: "ATS"}

# The suffix of each MIG profile's name, by the index with which NVML is asked. That is not the profile's ID.
PROFILE_SUFFIXES = (
    *("", "", "", "", "", "", ""),
    *("+me", "+me", ""),
    *("+gfx", "+gfx", "+gfx"),
    *("-me", "-me", "+me.all", "+me.all", "+gfx"),
)


def profile_name(index: int, slices: int, mib: int, gpu_mib: int) -> str:
    """Return a MIG profile's name, such as `1g.10gb`.

    The gigabytes are the whole GPU's, times the profile's share in whole eighths, rounded half up.
    """
    eighths = math.ceil(mib * 8 / gpu_mib)
    gpu_gib = math.ceil(gpu_mib / 1024)
    return f"{slices}g.{(eighths * gpu_gib + 4) // 8}gb{PROFILE_SUFFIXES[index]}"
