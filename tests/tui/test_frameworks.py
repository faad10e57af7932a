"""Traces of NumPy and TensorFlow programs."""

import importlib.util
import re

import pytest
from support import cli, write_script

NUMPY = """
    import numpy as np
    x, w = np.ones((40, 5)), np.zeros(5)
    for step in range(6):
        loss = np.log(4 - x @ w).mean()
        w += x.T @ np.full(40, 0.005)
        print(loss)
"""
KERAS = """
    import keras, tensorflow as tf
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, name="head")], name="net")
    optimizer = keras.optimizers.SGD()
    for step in range(3):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.ones((4, 6))))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
"""


def recorded(folder, source):
    cli("run", "-o", folder / "trace", write_script(folder, source), check=True)
    return folder / "trace"


async def test_a_numpy_fault(browse, tmp_path):
    async with browse(recorded(tmp_path, NUMPY), (120, 35)) as user:
        assert " log " in user.cursor_line and "●" in user.cursor_line and "f64[5,40]" in user.screen
        await user.press("7")
        assert "the formula fails" in user.screen


async def test_a_leak_is_listed_right_after_the_peak_and_earlier_tensors_say_what_made_them(browse, tmp_path):
    source = """
        import numpy as np
        kept = []
        for turn in range(8):
            kept.append(np.ones(999).cumsum())
        scores = np.exp(np.full(9999, -999.0))
        print(np.log(scores * 2).sum())
    """
    async with browse(recorded(tmp_path, source), (120, 35)) as user:
        await user.press("4")
        assert "from exp " in user.screen
        await user.press("8", "tab", "down", "enter")
        assert user.tab == "Ops" and "cumsum" in user.cursor_line


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="TensorFlow is not installed")
async def test_a_keras_layer_has_its_gradient_and_a_short_device(browse, tmp_path):
    async with browse(recorded(tmp_path, KERAS), (160, 35)) as user:
        await user.press("2", "end")
        assert " CPU:0 " in user.cursor_line and "job:" not in user.screen
        await user.press("3")
        assert re.search(r"▾ net +18\.3 .*\n.* head +18\.3 ", user.screen)  # 21 elements, each of them 4.
