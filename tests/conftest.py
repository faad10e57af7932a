import os

# Tests run side by side, and thread pools that spin against each other would slow them all.
os.environ.setdefault("OMP_NUM_THREADS", "1")
