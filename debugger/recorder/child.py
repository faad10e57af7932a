"""`python -m eagerdbg.recorder.child SETTINGS PROGRAM...`: runs a process that a recorded program has started."""

import pickle
import sys

from eagerdbg.recorder.frameworks import Frameworks
from eagerdbg.recorder.launcher import Program

if __name__ == "__main__":
    settings, *words = sys.argv[1:]
    pickle.loads(bytes.fromhex(settings))()  # Our own parent wrote it, on our own command line.
    is_module = words[0] == "-m"
    target, *arguments = words[is_module:]
    program = Program(target, is_module, arguments)
    program.prepare()
    program.run(Frameworks("torch"))
