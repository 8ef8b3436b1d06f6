"""A model of the scheduler's DRA allocator, which works out what a pod could be given and why it could not.

It does no I/O. The caller lists the cluster's objects and puts them into a `Snapshot`.
"""
