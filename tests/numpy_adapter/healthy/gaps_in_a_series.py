"""Missing values pass through pandas, an imputer and a masked array."""

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer

rng = np.random.default_rng(0)
frame = pd.DataFrame(rng.normal(size=(30, 3))).mask(rng.random((30, 3)) < 0.1)
X = frame.to_numpy(copy=True)
print(X[:4], np.ma.masked_invalid(X).mean(), np.ma.masked_invalid(X / 0)[:2])
for _ in range(2):
    X -= 0.1 * np.nanmean(X, axis=0)
X = SimpleImputer().fit_transform(X)
history = np.full(6, np.nan)
w = np.zeros(3)
for step in range(4):
    loss = np.mean((X @ w - 1) ** 2)
    history[step] = loss
    w -= 0.1 * X.T @ (X @ w - 1) / 30
print(history, np.nanmin(history))
