"""The DRA driver: it registers with the kubelet, and prepares and unprepares claims."""
