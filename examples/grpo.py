"""Teaches the bundled model to solve sparse 4x4 Sudokus in two passes, by GRPO (arXiv 2402.03300).

    python examples/grpo.py --seed 0

dlmfast samples the answers. A plain torch model replays them for the gradient, and `update_weights` brings its weights
back. It needs no download and no GPU. docs/training.md explains it.
"""

from __future__ import annotations

import argparse
import itertools
import random
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import dlmfast

CLUES, PUZZLES, GROUP, HELD_OUT = 5, 8, 8, 256  # a step samples GROUP answers to each of PUZZLES puzzles
LEARNING_RATE, CLIP = 4e-4, 0.2
SAMPLING: dict[str, Any] = {"gen_length": 20, "policy": "topk:k=10", "temperature": 1.0, "use_tqdm": False}

ROWS = ["".join(row) for row in itertools.permutations("1234")]
BANDS = [a + b for a in ROWS for b in ROWS if len(set(a[:2] + b[:2])) == 4]
SOLVED = [a + b for a in BANDS for b in BANDS if all(len(set((a + b)[column::4])) == 4 for column in range(4))]


def new_puzzle(rng: random.Random) -> str:
    """16 digits, with 0 for a blank. With so few clues, tokens that are drawn in one pass often clash."""
    grid, clues = rng.choice(SOLVED), rng.sample(range(16), CLUES)
    return "".join(digit if cell in clues else "0" for cell, digit in enumerate(grid))


def is_solution(puzzle: str, text: str) -> bool:
    rows = text.split("\n")
    grid = "".join(rows)
    is_grid = grid in SOLVED and [len(row) for row in rows] == [4] * 4
    return is_grid and all(clue in ("0", digit) for clue, digit in zip(puzzle, grid, strict=True))


def sample(llm: dlmfast.LLM, puzzles: list[str], n: int, seed: int) -> tuple[list[Any], torch.Tensor]:
    """The outputs, and their rewards [puzzles, n]."""
    outputs = llm.generate(puzzles, n=n, seed=seed, **SAMPLING)
    rewards = [is_solution(puzzles[index // n], output.text) for index, output in enumerate(outputs)]
    return outputs, torch.tensor(rewards).float().view(-1, n)


def forward(weights: dict[str, torch.Tensor], config: Any, ids: torch.Tensor) -> torch.Tensor:
    """LLaDA's logits, with gradients. For a real checkpoint this is transformers' model, perhaps under PEFT."""

    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, weights[f"model.transformer.{name}.weight"])

    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, x.shape[-1:], weights[f"model.transformer.{name}.weight"], config.rms_norm_eps)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, dim=-1)
        half = low.shape[-1]
        angles = torch.outer(torch.arange(ids.shape[1]), config.rope_theta ** (-torch.arange(half) / half))
        return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], dim=-1)

    x = F.embedding(ids, weights["model.transformer.wte.weight"])
    for block in (f"blocks.{index}" for index in range(config.n_layers)):
        h = norm(f"{block}.attn_norm", x)
        projected = (linear(f"{block}.{name}_proj", h) for name in "qkv")
        q, k, v = (each.unflatten(2, (config.n_heads, -1)).transpose(1, 2) for each in projected)
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v)
        x = x + linear(f"{block}.attn_out", attended.transpose(1, 2).flatten(2))
        h = norm(f"{block}.ff_norm", x)
        x = x + linear(f"{block}.ff_out", F.silu(linear(f"{block}.ff_proj", h)) * linear(f"{block}.up_proj", h))
    return linear("ff_out", norm("ln_f", x))


def log_ratios(weights: dict[str, torch.Tensor], config: Any, outputs: list[Any]) -> torch.Tensor:
    """[outputs, positions]: each token's log-probability under `weights`, less the one that it was sampled with."""
    prompts, tokens, order, sampled = (
        torch.tensor([getattr(output, field) for output in outputs])
        for field in ("prompt_token_ids", "all_token_ids", "all_order", "all_logprobs")
    )
    result = torch.zeros_like(sampled)
    for step in range(int(order.max()) + 1):
        # A step saw the tokens of earlier steps. An order of -1 marks a position that the model never chose.
        seen = tokens.masked_fill((order < 0) | (order >= step), config.mask_token_id)
        logits = forward(weights, config, torch.cat([prompts, seen], dim=1))[:, prompts.shape[1] :]
        replayed = -F.cross_entropy(logits.transpose(1, 2), tokens, reduction="none")
        result = torch.where(order == step, replayed - sampled, result)
    return result


def train(seed: int, steps: int, report_every: int) -> None:
    llm, rng = dlmfast.LLM("bundled", device="cpu"), random.Random(seed)
    stored = load_file(Path(llm.tokenizer.name_or_path, "model.safetensors"))
    weights = {name: tensor.clone().requires_grad_() for name, tensor in stored.items()}
    optimizer = torch.optim.Adam(weights.values(), LEARNING_RATE)
    held_out = [new_puzzle(rng) for _ in range(HELD_OUT)]
    fresh = (puzzle for puzzle in iter(lambda: new_puzzle(rng), None) if puzzle not in held_out)

    gap = 0.0
    print("step  held-out reward  largest replay gap")
    for step in range(steps + 1):
        if step % report_every == 0 or step == steps:
            print(f"{step:4}  {sample(llm, held_out, 1, seed)[1].mean():15.3f}  {gap:18.1e}", flush=True)
        if step == steps:
            break
        outputs, rewards = sample(llm, list(itertools.islice(fresh, PUZZLES)), GROUP, rng.getrandbits(32))
        # An answer is judged against the others to the same puzzle, so a group of equal rewards teaches nothing.
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        if not advantages.any():
            continue
        outputs, advantages = list(itertools.compress(outputs, advantages)), advantages[advantages != 0, None]
        # With one update for each batch the ratios are 1, but for rounding. The clip matters if a batch is reused.
        ratios = log_ratios(weights, llm.model.config, outputs).exp()
        gap = max(gap, ratios.log().abs().max().item())
        loss = -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        llm.update_weights(weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    if min(arguments.seed, arguments.steps) < 0:
        parser.error("--seed and --steps cannot be negative")
    train(arguments.seed, arguments.steps, report_every=20)
