"""Tells whether other threads may still be in an operator that they began earlier."""

import sys
import threading
import time
from pathlib import Path

_LOOKS = 5
_PAUSE_SECONDS = 0.001


def others_have_moved_on() -> bool:
    """True once each has gone on to another instruction, or is asleep. It waits only a moment."""
    others = [thread for thread in threading.enumerate() if thread.ident != threading.get_ident()]
    if not others:
        return True
    start = _places()
    for _ in range(_LOOKS):
        now = _places()
        others = [
            thread
            for thread in others
            if thread.ident in now
            and now[thread.ident] == start.get(thread.ident)
            and not _is_asleep(thread)
        ]
        if not others:
            return True
        time.sleep(_PAUSE_SECONDS)
    return False


def others_are_asleep() -> bool:
    """None of them is computing, though each may go on soon. It waits only a moment."""
    others = [thread for thread in threading.enumerate() if thread.ident != threading.get_ident()]
    for _ in range(_LOOKS):
        if all(map(_is_asleep, others)):
            return True
        time.sleep(_PAUSE_SECONDS)
    return False


def _places() -> dict[int, tuple[int, int]]:
    return {thread: (id(frame), frame.f_lasti) for thread, frame in sys._current_frames().items()}


def _is_asleep(thread: threading.Thread) -> bool:
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    except OSError:  # it has ended
        return True
    return status.rpartition(b")")[2].split()[0] == b"S"
