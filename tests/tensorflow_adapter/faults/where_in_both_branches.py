"""`where` drops the logarithm of 0, and its gradient does not."""

import tensorflow as tf

w = tf.Variable([1.0, 0.0, 2.0])
optimizer = tf.keras.optimizers.Adam(0.1)
for _ in range(2):
    with tf.GradientTape() as tape:
        logs = tf.math.log(w)  # cause backward
        loss = tf.reduce_sum(tf.where(w > 0, logs, 0.0))
    optimizer.apply_gradients([(tape.gradient(loss, w), w)])
