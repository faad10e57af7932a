"""A causal mask, and labels that are NaN where they are missing."""

import numpy as np
import tensorflow as tf

tf.random.set_seed(0)
x, w = tf.random.normal((5, 4)), tf.Variable(tf.random.normal((4, 4)))
mask = tf.constant(np.triu(np.full((5, 5), -np.inf, "float32"), 1))
labels = tf.constant([1.0, np.nan, 0.0, np.nan, 1.0])
optimizer = tf.keras.optimizers.Adam(0.01)
for step in range(4):
    with tf.GradientTape() as tape:
        p = tf.reduce_mean(tf.nn.softmax(x @ w @ tf.transpose(x) + mask) @ x, axis=1)
        known = tf.math.is_finite(labels)
        loss = tf.reduce_mean((tf.boolean_mask(p, known) - tf.boolean_mask(labels, known)) ** 2)
    optimizer.apply_gradients([(tape.gradient(loss, w), w)])
    print(step, loss.numpy(), mask[0])
