"""Keeps cuDNN out of the passes that use torch's attention on a GPU."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

_lock = threading.Lock()
_users = 0
_was_enabled = False


@contextlib.contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """From torch 2.11 an H100 prefers cuDNN's attention, which builds a plan for every new sequence length.

    torch's switch is one for the whole process, so it is off only while a pass runs, and the last thread to leave
    puts back the program's own setting.
    """
    global _users, _was_enabled
    if device.type != "cuda":
        yield
        return
    with _lock:
        if not _users:
            _was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
            torch.backends.cuda.enable_cudnn_sdp(False)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                torch.backends.cuda.enable_cudnn_sdp(_was_enabled)
