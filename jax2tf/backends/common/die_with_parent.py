"""A script for Linux: `die_with_parent.py PARENT_ID COMMAND...` becomes the command.

The kernel then kills the command as soon as the thread that started it ends.
"""

import ctypes
import os
import signal
import sys

_SET_PARENT_DEATH_SIGNAL = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() == int(sys.argv[1]):  # Otherwise the parent has died already.
        os.execvp(sys.argv[2], sys.argv[2:])
