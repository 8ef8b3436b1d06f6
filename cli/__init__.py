"""The two programs: `gpuyard`, and the kubectl plugin `kubectl gpu`."""
