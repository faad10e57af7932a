"""One adapter for each framework. Each has `attach(recorder, undo)`, and knows nothing of files."""
