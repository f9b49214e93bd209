"""What decides whether an answer is right: the readers of a model's text, math-verify's worker and the sandbox."""

from __future__ import annotations


class GraderError(Exception):
    """One answer could not be judged. It becomes that sample's error, and the run goes on."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind

    def as_dict(self) -> dict[str, str]:
        return {"kind": self.kind, "message": str(self)}
