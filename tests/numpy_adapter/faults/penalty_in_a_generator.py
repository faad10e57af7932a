"""The NaN reaches the loss through a generator and the built-in `sum`."""

import numpy as np

weights = [np.array([1.0, 2.0]), np.array([0.5, -0.5])]
penalty = sum(np.sum(w**1.5) for w in weights[:1])
terms = (np.sum(w**1.5) for w in weights)  # cause
penalty = penalty + sum(terms)
print("penalty {:.3f}".format(penalty))  # noqa: UP032
