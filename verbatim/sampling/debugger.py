"""Noticing that someone has stopped an env at a `breakpoint()`, so that no timeout or progress bar disturbs them."""

import sys
from types import FrameType


def is_debugging() -> bool:
    """Whether any thread waits inside pdb, or another debugger that is built on it."""
    if "pdb" not in sys.modules:
        return False
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame is not None:
            if frame.f_code.co_name == "interaction" and frame.f_globals.get("__name__") == "pdb":
                return True
            frame = frame.f_back
    return False
