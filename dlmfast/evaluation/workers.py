"""The processes that torchrun started, or this one alone. They exchange data between a run's phases only."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from ..utils.checks import describe_error

T = TypeVar("T")

# How long the quickest worker waits for the slowest. A worker that dies is noticed at once, by its closed connection.
PATIENCE = datetime.timedelta(days=14)


class WorkerLost(ConnectionError):
    """Ends a whole sweep, unlike a run's own failure."""


@dataclass(frozen=True)
class Workers:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    def device(self, device: Any) -> Any:
        """Gives each worker of a machine a GPU of its own."""
        if self.size == 1 or device not in ("auto", "cuda"):
            return device
        import torch

        if not (count := torch.cuda.device_count()):
            return device
        # Slurm may show each worker its own GPU alone.
        if self.local_rank >= count > 1:
            raise ValueError(f"this machine has {count} GPUs, and more workers than that; lower --nproc-per-node")
        torch.cuda.set_device(index := min(self.local_rank, count - 1))
        return f"cuda:{index}"

    def each(self, function: Callable[[], T]) -> list[T]:
        """Calls `function` on every worker, and returns all their results. If it raises on one, this raises on all."""
        if self.size == 1:
            return [function()]
        import torch.distributed

        result = failure = None
        try:
            result = function()
        except Exception as error:
            failure = error
        replies: list[Any] = [None] * self.size
        try:
            torch.distributed.all_gather_object(
                replies, (result, failure and (describe_error(failure) or repr(failure)))
            )
        except RuntimeError as error:
            raise WorkerLost("a worker was lost. Nothing finished is lost with it; the same command resumes") from error
        if failure is not None:
            raise failure
        for rank, (_, message) in enumerate(replies):
            if message is not None:
                raise OSError(f"worker {rank}: {message}")
        return [result for result, _ in replies]

    def first(self, function: Callable[[], T]) -> T:
        """Calls `function` on the first worker only, and returns its result on all."""
        return self.each(lambda: None if self.rank else function())[0]  # type: ignore[return-value]


@contextlib.contextmanager
def joined() -> Iterator[Workers]:
    """Under torchrun, joins the other workers. Only small Python objects pass between them, so gloo serves GPUs too."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield Workers()
        return
    import torch.distributed as distributed

    try:
        store, rank, size = next(distributed.rendezvous("env://", timeout=datetime.timedelta(minutes=30)))
        # torchrun keeps one store over its restarts, with the addresses of the dead workers still in it.
        store = distributed.PrefixStore(f"dlmfast/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
    except RuntimeError as error:
        raise WorkerLost(
            f"the workers could not reach each other (GLOO_SOCKET_IFNAME picks the network): {error}"
        ) from None
    try:
        yield Workers(rank, size, int(os.environ.get("LOCAL_RANK", 0)))
    finally:
        distributed.destroy_process_group()
