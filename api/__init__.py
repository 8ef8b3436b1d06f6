"""The custom resources' models, the names that users see, and the kubelet's gRPC stubs. It does no I/O."""
