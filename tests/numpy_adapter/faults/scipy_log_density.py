"""A library computes the NaN, and then scikit-learn refuses it."""

import numpy as np
from scipy import stats
from sklearn.linear_model import Ridge

rng = np.random.default_rng(0)
X = rng.normal(size=(30, 3))
X[:, 1] = 0
features = stats.zscore(X)  # cause
Ridge().fit(np.hstack([X, features]), X[:, 0])
