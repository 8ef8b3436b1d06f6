"""The names of the GPUCordon resource and of its conditions."""

KIND = "GPUCordon"
PLURAL = "gpucordons"

CORDONED = "Cordoned"
DRAINED = "Drained"
