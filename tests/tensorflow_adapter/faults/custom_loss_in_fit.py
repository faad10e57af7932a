"""A loss that divides by the number of positives, and a batch with none."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
x, y = np.random.normal(size=(32, 4)), np.ones((32, 1))
y[16:24] = 0


def missed_positives(truth, p):
    return tf.reduce_sum(truth * (1 - p)) / tf.reduce_sum(truth)  # cause


model = keras.Sequential([keras.layers.Dense(1, activation="sigmoid")])
model.compile("sgd", missed_positives)
model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
