"""tensorflow_mlp.py STEPS REPEATS [FOLDER MODE]: prints the CPU seconds of eager training, then of a `tf.function`.

With a folder, TensorFlow's own recorder writes to it.
"""

import sys

import keras
import tensorflow as tf
from measuring import best, cpu_timed

STEPS, REPEATS = map(int, sys.argv[1:3])
if sys.argv[3:]:
    tf.debugging.experimental.enable_dump_debug_info(*sys.argv[3:], circular_buffer_size=-1)
model = keras.Sequential([keras.layers.Dense(width, activation="relu") for width in (128, 128, 10)])
optimizer, x, y = keras.optimizers.SGD(0.01), tf.random.normal((64, 64)), tf.range(64) % 10


def train():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


def work(take_step, steps):
    for _ in range(steps):
        take_step()


for take_step, steps in [(train, STEPS), (tf.function(train), 6 * STEPS)]:
    take_step()
    print(best(REPEATS, cpu_timed, work, take_step, steps)[0])
