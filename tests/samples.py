"""Locates the samples of every format that gpuyard stores. They are never edited."""

from pathlib import Path

SAMPLES = Path(__file__).parent / "stored/v1"
