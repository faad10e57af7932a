"""The analyses. Each returns plain data and prints nothing."""
