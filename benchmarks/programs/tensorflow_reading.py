"""tensorflow_reading.py TRACE: prints the seconds that TensorFlow's reader takes to find a NaN, and the ops read."""

import sys
import time

from tensorflow.python.debug.lib import debug_events_monitors, debug_events_reader

start = time.perf_counter()
with debug_events_reader.DebugDataReader(sys.argv[1]) as reader:
    monitor = debug_events_monitors.InfNanMonitor(reader)
    reader.update()
    assert monitor.alerts()
    print(time.perf_counter() - start, reader.num_executions())
