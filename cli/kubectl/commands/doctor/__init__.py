"""`kubectl gpu doctor`: checks that a cluster is set up for gpuyard, and says how to fix what is not."""
