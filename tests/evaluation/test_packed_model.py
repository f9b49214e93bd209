"""On a CPU, a real model's weights are packed for oneDNN. The tiny checkpoints' are too small for that."""

from dlmfast import bundled, load
from dlmfast.evaluation import evaluate
from dlmfast.models.formats import float as linear


def test_a_loaded_model_with_packed_weights_is_the_same_model(monkeypatch):
    plain = evaluate("sudoku", load(bundled.FOLDER, "cpu"), limit=2, policy="threshold")
    monkeypatch.setattr(linear, "PACK_FROM", 1)
    packed = evaluate("sudoku", load(bundled.FOLDER, "cpu"), limit=2, policy="threshold")
    assert packed["config"]["model_digest"] == plain["config"]["model_digest"]
    assert packed["accuracy"] == plain["accuracy"] == 100
