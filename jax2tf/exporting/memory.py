"""Handing freed memory back between the steps of an export, each of which copies the weights."""

import ctypes
import sys


def release() -> None:
    """Returns freed memory to the system. glibc would keep it from the runtime's process."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
