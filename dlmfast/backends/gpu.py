"""The `triton` back end: the kernels in kernels/. Importing this fails where Triton is not installed."""

from __future__ import annotations

from ..kernels.decide import decide
from ..kernels.draw import draw
from ..kernels.scan import scan
from ..policies.base import Selector
from ..policies.dico import Dico
from ..policies.rules import Rule
from ..scores import Sheet
from . import host
from .base import Job


class TritonBackend:
    name = "triton"

    def decide(self, job: Job, rule: Rule | None = None) -> Sheet:
        sheet = Sheet.empty(job.shape, job.logits.device)
        if sheet.token.numel():
            given = job.given if job.uniform is None else draw(job)
            decide(job, scan(job), given, rule, sheet)
        return sheet

    def dico(self, params: Dico) -> Selector:
        # The loop reads the block's scores back once a step in any case, so the state machine runs on the host.
        return host().dico(params)
