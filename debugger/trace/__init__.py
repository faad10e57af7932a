"""Reads a trace: its index, its executions and tensors, and queries over them."""
