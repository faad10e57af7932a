"""Plain gradient descent on unscaled features diverges."""

import numpy as np
import tensorflow as tf

x = tf.constant(np.random.default_rng(0).normal(size=(40, 2)) * 30, tf.float32)
y = x @ [[1.0], [2.0]]
w = tf.Variable([[0.1], [0.1]])
optimizer = tf.keras.optimizers.SGD(0.1)
for _ in range(30):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.matmul(x, w) - y))
    optimizer.apply_gradients([(tape.gradient(loss, w), w)])  # cause optimizer
