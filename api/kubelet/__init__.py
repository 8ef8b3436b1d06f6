"""The kubelet's gRPC interfaces. `make stubs` generates the modules from the .proto files."""
