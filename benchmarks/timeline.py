"""Which kernels a device ran, and for how long, from torch's profiler. On a CPU, operators stand in for them."""

import contextlib
import re
import time
from collections import Counter

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

# Idle seconds at each end of a part. The device's clock is only aligned to the host's, so a kernel at a part's very
# edge could be counted on the wrong side.
MARGIN = 0.02


@contextlib.contextmanager
def profile_parts(device):
    """Yields `part` and `kernels`. Afterwards `kernels[name]` lists what ran within `with part(name)`.

    Each entry is a kernel's start and end in nanoseconds, and its name. Kernels inside a CUDA graph are listed too.
    """
    on_gpu, kernels = device.type == "cuda", {}

    def idle():
        if on_gpu:
            torch.cuda.synchronize(device)
            time.sleep(MARGIN)

    @contextlib.contextmanager
    def part(name):
        kernels[name] = []
        idle()
        with torch.profiler.record_function(name):
            idle()
            yield
            idle()
        idle()

    with torch.profiler.profile(activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * on_gpu) as profile:
        yield part, kernels

    spans = {DeviceType.CPU: [], DeviceType.CUDA: []}
    for event in profile.profiler.kineto_results.events():
        spans[event.device_type()].append((event.start_ns(), event.start_ns() + event.duration_ns(), event.name()))
    # A part also appears on the device's timeline, as a span over its kernels.
    ran = [span for span in spans[DeviceType.CUDA if on_gpu else DeviceType.CPU] if span[2] not in kernels]
    for start, end, name in spans[DeviceType.CPU]:
        if name in kernels:
            kernels[name] += [span for span in ran if start <= span[0] < end]
    if empty := [name for name, found in kernels.items() if not found]:
        raise RuntimeError(f"the profiler saw nothing run on {device} in {', '.join(empty)}")


def seconds_by_kernel(kernels):
    """The longest first. They add up to the time in which the device was busy.

    On an H100 a kernel starts before the one before it ends, and waits for it. That overlap counts for the earlier.
    """
    seconds, busy_until = Counter(), 0
    for start, end, name in sorted(kernels):
        if end > busy_until:
            seconds[short_name(name)] += (end - max(start, busy_until)) / 1e9
            busy_until = end
    return dict(seconds.most_common())


def short_name(name):
    """Without a C++ signature's return type, template arguments and parameters."""
    return re.split(r"[<(]", name.removeprefix("void ").replace("(anonymous namespace)::", ""))[0].strip()
