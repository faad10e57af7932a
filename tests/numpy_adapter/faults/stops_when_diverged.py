"""The program tests its loss and leaves quietly."""

import numpy as np

counts, rate = np.array([0.0, 1.0, 0.0]), np.array([0.5, 1.0, 0.5])
for step in range(50):
    loss = np.sum(rate - counts * np.log(rate))  # cause
    if np.isnan(loss):
        print("stopped at", step)
        break
    rate -= 0.2 * (1 - counts / rate)
