"""What the user evaluates at a breakpoint is not recorded, is no damage and hits no breakpoint."""

import os
import pty

import pytest
from support import cli, write_script

import eagerdbg

IMPORTS = {
    "numpy": "from numpy import log, ones",
    "torch": "from torch import log, ones",
    "tensorflow": "from tensorflow import ones; from tensorflow.math import log",
    "engine": "from eagerdbg.engine import log, tensor; ones = lambda n: tensor([1.0] * n)",
}


@pytest.mark.parametrize("framework", IMPORTS)
def test_the_users_own_function_is_tried_at_a_breakpoint(framework, tmp_path):
    script = write_script(tmp_path, f"{IMPORTS[framework]}\ndef f(x):\n    return log(x)\nprint(f(ones(2)))\n")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"p f(-x)\ncontinue\ncontinue\n")
    done = cli("run", "-o", tmp_path / "trace", "--break-on", "op=log", script, stdin=terminal, timeout=120)
    assert "nan" in done.stdout and done.stderr.count("break at") == 1
    run = eagerdbg.open(tmp_path / "trace")
    assert (len(run.query(op="log")), run.explain().verdict) == (1, "healthy")
