"""The loss scaler skips the first updates, whose float16 gradients overflow."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.normal(size=(64, 4))
model = keras.Sequential([keras.layers.Dense(4, dtype="mixed_float16"), keras.layers.Dense(1)])
model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), initial_scale=2.0**19), "mse")
print(model.fit(x, x[:, :1], batch_size=8, verbose=0).history)
