"""SciPy, scikit-learn, pandas and Numba, which check types, look at their callers and read bytecode."""

import joblib
import numba
import numpy as np
import pandas as pd
from scipy import linalg, optimize, sparse, special
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 4))
y = (X[:, 0] + rng.normal(size=60) > 0).astype(int)

model = make_pipeline(FunctionTransformer(lambda x: x * 2), StandardScaler(), LogisticRegression())
print(model.fit(X, y).predict_proba(X[:2]).tolist(), cross_val_score(model, X, y, cv=2))
best = optimize.minimize(lambda w: np.mean((special.expit(X @ w) - y) ** 2), np.zeros(4), method="L-BFGS-B")
print(best.x.tolist(), linalg.solve(X.T @ X, X.T @ y), sparse.csr_matrix(X > 1) @ best.x)


def frames():
    limit = X.mean()
    frame = pd.DataFrame(X, columns=list("abcd"))
    frame["e"] = np.log1p(frame["a"].abs()) * X[:, 1]
    frame.loc[X[:, 0] > 1, "b"] += 1
    frame["c"][0] = 5.0  # It warns, by counting references.
    print(limit, frame.query("a > @limit").groupby(frame["b"] > 0).mean(), frame.values.sum())


frames()


@numba.njit
def decorated(x):
    for i in range(len(x)):
        x[i] = x[i] * 2 + 1


def wrapped(x):
    return sum([x[i] ** 2 for i in range(len(x))])


halve, double = numba.njit(lambda x: x / 2), numba.njit(lambda x: x * 2)
decorated(best.x)
print(numba.njit(wrapped)(best.x), wrapped(best.x), halve(3.0), double(3.0))
print(joblib.Parallel(n_jobs=2)(joblib.delayed(wrapped)(row) for row in X[:2]))
