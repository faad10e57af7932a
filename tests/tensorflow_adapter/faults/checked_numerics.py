"""The program's own check raises, further down."""

import tensorflow as tf

log_variance = tf.constant([1.0, 95.0])
variance = tf.exp(log_variance)  # cause
tf.debugging.check_numerics(variance / tf.reduce_sum(variance), "weights")
