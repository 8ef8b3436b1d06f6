from pathlib import Path

SAMPLES = Path(__file__).parent / "stored/v1"
"""Of each format that is stored."""
