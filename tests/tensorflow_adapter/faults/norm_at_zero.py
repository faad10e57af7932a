"""The gradient of a Euclidean distance where two points coincide, with updates by hand."""

import numpy as np
import tensorflow as tf

points = tf.Variable(np.random.default_rng(0).normal(size=(6, 3)), dtype=tf.float32)
for _ in range(3):
    with tf.GradientTape() as tape:
        squares = tf.reduce_sum((points[:, None] - points[None]) ** 2, axis=-1)
        distance = tf.sqrt(squares)  # cause backward
        loss = tf.reduce_mean(distance)
    points.assign_sub(0.1 * tape.gradient(loss, points))
