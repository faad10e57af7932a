"""Runs in a process of its own, with TensorFlow: `dump FOLDER` records programs, `read FOLDER...` opens traces."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.debug.lib import debug_events_monitors, debug_events_reader

MODES = ["NO_TENSOR", "SHAPE", "CURT_HEALTH", "CONCISE_HEALTH", "FULL_HEALTH", "FULL_TENSOR"]


def eager():
    x = tf.constant([[4.0, -1.0], [0.0, 9.0]])
    tf.argmax(tf.concat(tf.split(x @ x, 2), 1), 1)
    tf.reshape(tf.range(6.0), [1, 2, 1, 1, 1, 1, 3])
    tf.reduce_sum(tf.identity(tf.sqrt(x)))  # cause: eager


def quirks():
    x = tf.constant([1.5, 0.0])
    for dtype in (tf.float16, tf.bfloat16, tf.float64, tf.int8, tf.uint8, tf.int64, tf.bool, tf.complex64):
        tf.cast(x, dtype), tf.cast(tf.constant(3.0), dtype)
    tf.cast(-x, tf.dtypes.experimental.float8_e4m3fn), tf.cast(-x, tf.dtypes.experimental.float8_e5m2)
    tf.strings.as_string(x), tf.abs(tf.zeros([0, 3])), tf.Variable(x).assign_add(x)
    items = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=tf.constant([], tf.int32))
    tf.raw_ops.TensorListPopBack(input_handle=items, element_shape=-1, element_dtype=tf.float32)
    tf.reduce_sum(tf.math.log(tf.cast(x, tf.bfloat16)))  # cause: quirks


def nested():
    @tf.function
    def inner(x):
        return tf.math.log(x)  # cause: nested

    outer = tf.function(lambda x: tf.reduce_sum(inner(x + 1.0)))
    outer(tf.constant([1.0])), outer(tf.constant([-1.0]))


def loop():
    @tf.function
    def shrink(x):
        for _ in tf.range(4):
            x = tf.sqrt(x) - 1.5  # cause: loop
        return x * 2.0

    shrink(tf.constant([9.0, 16.0]))


def train(loss_of, start, wrap):
    weights = tf.Variable(start)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(loss_of(weights))
        weights.assign_sub(0.01 * tape.gradient(loss, weights))

    step = wrap(step)
    for _ in range(3):
        step()


def roots(weights):
    return tf.sqrt(weights)  # cause: gradient


def masked(weights):
    scores = tf.where([True, False], weights, -np.inf) + tf.constant([0.0, -np.inf])
    return tf.nn.softmax(scores) * weights


def long_gone():
    weights = tf.Variable(tf.math.log([-1.0]))
    for _ in range(1001):
        tf.sqrt(weights)


def bad_data():
    tf.reduce_sum(tf.constant([[1.0, np.nan]]) @ tf.ones([2, 2]))  # cause: bad_data


def dump(home):
    def record(name, program, mode="FULL_HEALTH", circular_buffer_size=-1, **options):
        tf.debugging.experimental.enable_dump_debug_info(f"{home}/{name}", mode, circular_buffer_size, **options)
        program()
        tf.debugging.experimental.disable_dump_debug_info()
        with debug_events_reader.DebugDataReader(f"{home}/{name}") as reader:
            reader.update()
            rows = [
                [each.op_type, each.input_tensor_ids or [], each.output_tensor_ids or []]
                for each in reader.executions()
            ]
        Path(home, f"{name}.json").write_text(json.dumps(rows))

    for mode in MODES:
        record(f"eager-{mode}", eager, mode)
        record(f"nested-{mode}", nested, mode)
    record("quirks", quirks, "FULL_TENSOR")
    record("loop", loop)
    record("bad_data", bad_data)
    record("filtered", eager, tensor_dtypes=[tf.float64])
    record("ring", long_gone, circular_buffer_size=1000)
    for style, wrap in [("eager", lambda step: step), ("graph", tf.function)]:
        record(f"gradient-{style}", lambda wrap=wrap: train(roots, [0.0, 4.0], wrap))
        record(f"masked-{style}", lambda wrap=wrap: train(masked, [1.0, 2.0], wrap))


def read(folder):
    from tensorboard.plugins.debugger_v2 import debug_data_multiplexer

    with debug_events_reader.DebugDataReader(folder) as reader:
        monitor = debug_events_monitors.InfNanMonitor(reader)
        reader.update()
        executions = reader.executions()
        stacks = [reader.read_execution_stack_trace(each)[1] for each in executions]

    # This is what TensorBoard's plugin serves. It loads in a thread that does not say when it is done.
    board, run = debug_data_multiplexer.DebuggerV2EventMultiplexer(folder), "__default_debugger_run__"
    board.Runs()
    deadline = time.monotonic() + 60
    while board.ExecutionDigests(run, 0, 0)["num_digests"] < len(executions) and time.monotonic() < deadline:
        time.sleep(0.02)
    served = board.ExecutionData(run, 0, len(executions))["executions"]
    json.dumps([served, board.StackFrames(run, served[-1]["stack_frame_ids"])], allow_nan=False)
    return {
        "op_types": [each.op_type for each in executions],
        "served": [each["op_type"] for each in served],
        "alerts": [alert.execution_index for alert in monitor.alerts()],
        "last_lines": [line for _, line, _ in stacks[-1]],
    }


if sys.argv[1] == "dump":
    dump(sys.argv[2])
else:
    print(json.dumps([read(folder) for folder in sys.argv[2:]]), flush=True)
os._exit(0)  # TensorBoard's thread never ends.
