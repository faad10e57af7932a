"""The program dies in `choice`, long after the line that is to blame."""

import numpy as np

rng = np.random.default_rng(0)
values = np.zeros(3)
for episode in range(400):
    temperature = 0.9**episode
    weights = np.exp(values / temperature)  # cause
    action = rng.choice(3, p=weights / weights.sum())
    values[action] += 0.1 * (action + 1 - values[action])
