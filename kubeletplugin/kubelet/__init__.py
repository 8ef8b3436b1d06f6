"""What the agent reads from the kubelet, and how it finds and dials the kubelet's sockets."""
