"""engine_calls.py OPS: calls a computation of the engine again and again."""

import sys

import numpy as np

from eagerdbg import engine

OPS_PER_CALL = 5


@engine.computation
def block(x):
    return x + engine.tanh(x @ x)


x = np.eye(4, dtype=np.float32)
for _ in range(int(sys.argv[1]) // OPS_PER_CALL):
    block(x)
