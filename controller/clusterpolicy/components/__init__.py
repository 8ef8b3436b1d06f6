"""The policy's features. Each is a `Component`, and `registry` lists them."""
