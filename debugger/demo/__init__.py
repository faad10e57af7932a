"""The training script that `eagerdbg demo` records."""
