"""The messages of a trace and of an engine snapshot. `make protos` regenerates the code."""
