"""The sysfs files and device nodes that Intel's kernel drivers, i915 and xe, have for a GPU."""

from gpuyard.simulator.machine import SimulatedDevice
from gpuyard.simulator.tree import CharacterDevice, Tree, text

MEI_MAJOR = 511  # On a real host, the kernel chooses this number at run time.
INTEGRATED_ADDRESS = "0000:00:02.0"


def tree(card: SimulatedDevice, folder: str) -> Tree:
    is_xe = card.driver == "xe"
    hot = "overheat" in card.faults
    hwmon = f"hwmon/hwmon{card.drm}"
    clock = "tile0/gt0/freq0/{}_freq" if is_xe else f"drm/card{card.drm}/gt_{{}}_freq_mhz"
    reason = (
        "tile0/gt0/freq0/throttle/reason_{}" if is_xe else f"drm/card{card.drm}/gt/gt0/throttle_reason_{{}}"
    )
    sensors = _xe_hwmon(hot) if is_xe else _i915_hwmon(hot)
    # An integrated GPU has neither sensors nor a firmware interface of its own.
    discrete = card.address != INTEGRATED_ADDRESS
    values: dict[str, object] = {f"{hwmon}/{name}": value for name, value in sensors.items() if discrete}
    if card.drm is not None:
        values |= {clock.format(word): mhz for word, mhz in (("act", 400), ("cur", 450), ("max", 2050))}
        values |= {
            reason.format(word): int(hot and word == "thermal") for word in ("pl1", "thermal", "prochot")
        }
    files: Tree = {f"{folder}/{name}": text(value) for name, value in values.items()}
    if card.drm is not None and discrete:
        mei = f"{folder}/{card.driver}.mei-gscfi.{int(card.address[-7:-5], 16) << 8}/mei/mei{card.drm}"
        files[f"{mei}/dev"] = text(f"{MEI_MAJOR}:{card.drm}")
        files[f"dev/mei{card.drm}"] = CharacterDevice(MEI_MAJOR, card.drm, 0o600)
    if "hang" in card.faults:
        files[f"{folder}/survivability_mode"] = text("Runtime")
    return files


def _i915_hwmon(hot: bool) -> dict[str, object]:
    return {
        "name": "i915",
        "temp1_input": 110_000 if hot else 40_000,
        "power1_max": 150 * 10**6,
        "energy1_input": 10**9,
    }


def _xe_hwmon(hot: bool) -> dict[str, object]:
    """As on real Battlemage GPUs, the board's energy counter stays at 0, and there is only a burst limit."""
    return {
        "name": "xe",
        "temp2_label": "pkg",
        "temp2_input": 110_000 if hot else 40_000,
        "temp3_label": "vram",
        "temp3_input": 44_000,
        "power1_label": "card",
        "power1_cap": 150 * 10**6,
        "power1_crit": 300 * 10**6,
        "energy1_label": "card",
        "energy1_input": 0,
        "energy2_label": "pkg",
        "energy2_input": 10**9,
    }
