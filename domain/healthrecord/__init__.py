"""The rules of GPUHealthRecords, as pure functions that are given the time."""
