"""A sequence that is all padding, in a compiled function."""

import tensorflow as tf


@tf.function(jit_compile=True)
def attend(scores, lengths):
    masked = tf.where(tf.sequence_mask(lengths, 4), scores, float("-inf"))
    return tf.nn.softmax(masked)  # cause


print(tf.reduce_mean(attend(tf.ones((3, 4)), tf.constant([2, 0, 4]))))
