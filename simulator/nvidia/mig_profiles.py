"""The MIG profiles of simulated GPUs, from real listings. The fields are in the order of NVML's structure."""

# NVML's index, profile ID, slices, most instances, and the size and starts in memory slices.
_GEOMETRY = (
    (0, 19, 1, 7, "1 0 1 2 3 4 5 6"),
    (7, 20, 1, 1, "1 0 1 2 3 4 5 6"),
    (9, 15, 1, 4, "2 0 2 4 6"),
    (1, 14, 2, 3, "2 0 2 4"),
    (2, 9, 3, 2, "4 0 4"),
    (3, 5, 4, 1, "4 0"),
    (4, 0, 7, 1, "8 0"),
)

# Multiprocessors, copy engines, decoders, encoders, JPEG and optical flow engines, MiB.
A100 = (
    *("14 1 0 0 0 0 4864", "14 1 1 0 1 1 4864", "14 1 1 0 0 0 9856", "28 2 1 0 0 0 9856"),
    *("42 3 2 0 0 0 19968", "56 4 2 0 0 0 19968", "98 7 5 0 1 1 40192"),
)
H100 = (
    *("16 1 1 0 1 0 9984", "16 1 1 0 1 1 9984", "26 1 1 0 1 0 20096", "32 2 2 0 2 0 20096"),
    *("60 3 3 0 3 0 40448", "64 4 4 0 4 0 40448", "132 8 7 0 7 1 81152"),
)


def answers(sizes: tuple[str, ...]) -> dict[str, str | int]:
    found: dict[str, str | int] = {}
    for (index, id_, slices, most, starts), size in zip(_GEOMETRY, sizes, strict=True):
        found |= {f"profile.{index}": f"{id_} 0 {slices} {most} {size}", f"starts.{id_}": starts}
    return found
