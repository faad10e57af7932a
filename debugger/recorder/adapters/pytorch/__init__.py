"""Records PyTorch through a dispatch mode."""
