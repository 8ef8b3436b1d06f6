"""The simulated user-space driver of NVIDIA: its libraries, programs and daemons."""
