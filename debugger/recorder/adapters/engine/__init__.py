"""Records programs that run on our own engine."""
