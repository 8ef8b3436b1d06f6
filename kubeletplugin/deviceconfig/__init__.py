"""Changes GPUs to suit claims and layouts: partitions, time slices, MPS and VFIO bindings."""
