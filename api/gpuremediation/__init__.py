"""The GPURemediation resource, which tracks the repair of one faulty GPU."""
