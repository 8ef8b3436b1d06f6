"""The GPUHealthRecord resource, which remembers the faults of one card wherever it goes."""
