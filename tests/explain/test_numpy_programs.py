"""The same rules on traces with no autograd and no optimizer object. The verdicts are model-labelled."""

import pytest
from support import cli, cli_json, line_marked, write_script

DATA = """
import numpy as np
rng = np.random.default_rng(0)
X = rng.normal(size=(64, 4))
y = X @ rng.normal(size=4)
"""
DIVERGES = """
w = {"first": rng.normal(size=(4, 8)), "second": rng.normal(size=(8, 1))}
for step in range(20):
    h = X @ w["first"]
    error = h @ w["second"] - y[:, None]
    print(float((error**2).mean()))
    gradients = {"second": h.T @ error / 64, "first": X.T @ (error @ w["second"].T) / 64}
    for name in w:
        w[name] = w[name] - 0.4 * gradients[name]  # cause
"""
MARKERS_LEAK = """
X[rng.random(X.shape) < 0.05] = np.nan
centre = np.nanmean(X, 0)
spread = X.std(0)  # cause
print(((np.where(np.isnan(X), centre, X) - centre) / spread).sum())
"""
FORWARD_ALGORITHM = """
moves = np.log(np.array([[0.9, 0.1, 0.0], [0.0, 0.9, 0.1], [0.0, 0.0, 1.0]]))
paths = np.log(np.array([1.0, 0.0, 0.0]))[:, None] + moves
top = paths.max(0)
shifted = paths - top  # cause
print((top + np.log(np.exp(shifted).sum(0))).max())
"""
PERFECT_STUMP = """
weights, signs = np.ones(64) / 64, np.sign(y)
error = weights[np.sign(y) != signs].sum()
vote = np.log((1 - error) / error) / 2  # cause
weights = weights * np.exp(-vote * signs * signs)
print(weights / weights.sum())
"""
PIXELS_WRAP = """
a, b = rng.integers(0, 256, (2, 8, 8)).astype(np.int16)
squares = (a - b) ** 2  # cause
print(np.sqrt(squares).mean())
"""
TABLE_UNDERFLOWS = """
paths = np.ones((60, 2))
for t in range(1, 60):
    paths[t] = paths[t - 1] @ np.full((2, 2), 0.5) * np.full(2, 1e-7)
print(paths[-1] / paths[-1].sum())
"""
VITERBI = """
moves = np.log(np.array([[0.9, 0.1], [0.0, 1.0]]))
best = np.log(np.array([1.0, 0.0]))
for t in range(5):
    best = (best[:, None] + moves).max(0)
print(moves, best.max(), (1 / (1 + np.exp(-900 * y))).mean())
"""


def explained(folder, source):
    script = write_script(folder, DATA + source)
    assert cli("run", "-o", folder / "trace", script).returncode == 0
    return script, cli_json("explain", folder / "trace")


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        pytest.param(DIVERGES, "runaway-growth", id="diverges"),
        pytest.param(MARKERS_LEAK, "missing-values-mixed", id="markers leak"),
        pytest.param(FORWARD_ALGORITHM, "inf-minus-inf", id="forward algorithm"),
        pytest.param(PERFECT_STUMP, "division-by-zero", id="perfect stump"),
        pytest.param(PIXELS_WRAP, "overflow", id="pixels wrap"),
    ],
)
def test_fault(tmp_path, source, kind):
    script, found = explained(tmp_path, source)
    assert (found["cause"]["line"], found["cause"]["kind"]) == (line_marked(script), kind)


def test_a_table_of_products_is_to_be_kept_as_logarithms(tmp_path):
    assert "logarithms" in explained(tmp_path, TABLE_UNDERFLOWS)[1]["cause"]["fix"]


def test_impossible_transitions_are_healthy(tmp_path):
    assert explained(tmp_path, VITERBI)[1]["verdict"] == "healthy"
