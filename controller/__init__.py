"""The controller, which keeps the cluster as the ClusterPolicy and our other custom resources say.

`registry.py` lists the reconcilers. They share the shape in `framework/` and read from `cache/`.
"""
