"""The programs in examples/."""

import runpy
import sys
from pathlib import Path

import torch

import dlmfast

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_two_steps_of_grpo_change_the_sampler_and_replay_it_exactly(monkeypatch, capsys):
    update_weights, heads = dlmfast.LLM.update_weights, []

    def spy(llm, weights):
        update_weights(llm, weights)
        heads.append(llm.model.head.state_dict()["weight"].clone())

    monkeypatch.setattr(dlmfast.LLM, "update_weights", spy)
    monkeypatch.setattr(sys, "argv", ["grpo.py", "--steps", "2"])
    runpy.run_path(str(EXAMPLES / "grpo.py"), run_name="__main__")
    step, reward, gap = map(float, capsys.readouterr().out.splitlines()[-1].split())
    assert step == 2 and 0 < reward < 1 and gap < 1e-3
    assert len(heads) == 2 and not torch.equal(*heads)
