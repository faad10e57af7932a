"""Translates TensorFlow's dumps and bare streams of executions into our format, for all else to read."""
