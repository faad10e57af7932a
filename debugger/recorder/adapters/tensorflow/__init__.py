"""Records TensorFlow through its op callbacks."""
