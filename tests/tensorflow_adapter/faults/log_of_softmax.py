"""Cross-entropy written out, on unscaled pixels."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
x = np.random.uniform(0, 255, (32, 20)).astype("float32")
y = tf.one_hot(np.arange(32) % 4, 4)
model = keras.Sequential([keras.layers.Dense(8, activation="relu"), keras.layers.Dense(4, activation="softmax")])
optimizer = keras.optimizers.SGD(0.01)
for step in range(4):
    with tf.GradientTape() as tape:
        p = model(x)
        loss = -tf.reduce_sum(y * tf.math.log(p))  # cause
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    print(step, float(loss))
