"""Records a running program. Importing this package loads neither NumPy nor a framework."""
