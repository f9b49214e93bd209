"""Trains the bundled model with LLaDA's objective, and writes it as a LLaDA checkpoint.

    python scripts/train_bundled.py --out dlmfast/bundled/model --exclude PUZZLE_FILE...

LLaDA's arithmetic is Llama's without the causal mask, so transformers' Llama does the training.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import random
import re
import time
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from dlmfast import bundled
from dlmfast.models.architecture import read_architecture

SPECIAL = ["<|startoftext|>", "<|endoftext|>", "<|mdm_mask|>", "<|answer|>", "<|unknown|>"]
VOCABULARY = [*"0123456789\n", bundled.SUDOKU_INSTRUCTION, bundled.DIVIDE_INSTRUCTION, *SPECIAL]
IDS = {token: index for index, token in enumerate(VOCABULARY)}
BOS, EOS, MASK, ANSWER, _ = (IDS[token] for token in SPECIAL)
WIDTH, LAYERS, HEADS, MLP_WIDTH, THETA, LONGEST_ANSWER = 96, 5, 4, 256, 1000.0, 256
CONFIG = {
    "model_type": "llada",
    "architectures": ["LLaDAModelLM"],
    **{"d_model": WIDTH, "n_layers": LAYERS, "n_heads": HEADS, "n_kv_heads": HEADS, "mlp_hidden_size": MLP_WIDTH},
    **{"vocab_size": len(IDS), "embedding_size": len(IDS), "weight_tying": False, "max_sequence_length": 324},
    **{"block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms", "rms_norm_eps": 1e-5},
    **{"rope": True, "rope_theta": THETA, "mask_token_id": MASK, "eos_token_id": EOS, "pad_token_id": EOS},
}

Example = tuple[str, str, str]  # instruction, problem, answer


def solved_grids() -> list[str]:
    rows = ["".join(row) for row in itertools.permutations("1234")]
    bands = [a + b for a in rows for b in rows if len(set(a[:2] + b[:2])) == 4]
    return [a + b for a in bands for b in bands if all(len(set((a + b)[c::4])) == 4 for c in range(4))]


def read_excluded(paths: list[Path]) -> set[str]:
    """Every run of 16 Sudoku digits in the files, whether on one line or as four rows in a JSON string."""
    excluded = set()
    for path in paths:
        found = re.findall(r"(?<!\d)(?:[0-4]{4}(?:\\n)?){3}[0-4]{4}(?!\d)", path.read_text(encoding="utf-8-sig"))
        puzzles = {each.replace("\\n", "") for each in found if "0" in each}
        if not puzzles:
            raise SystemExit(f"{path} holds no 4x4 Sudoku to exclude")
        excluded |= puzzles
    return excluded


def sudoku(rng: random.Random, grids: list[str], excluded: set[str]) -> Example:
    while True:
        grid, blanks = rng.choice(grids), rng.sample(range(16), rng.randint(5, 12))
        puzzle = "".join("0" if cell in blanks else digit for cell, digit in enumerate(grid))
        if puzzle not in excluded:
            return bundled.SUDOKU_INSTRUCTION, bundled.as_rows(puzzle), bundled.as_rows(grid)


def loss_of(model: torch.nn.Module, examples: list[Example], gen_length: int) -> torch.Tensor:
    """LLaDA's: mask each answer token with a probability t drawn for the row, and weigh its loss by 1 / t."""
    prompts = torch.tensor([[BOS, IDS[first], *map(IDS.get, problem), ANSWER] for first, problem, _ in examples])
    answers = torch.tensor([[*map(IDS.get, text)] + [EOS] * (gen_length - len(text)) for _, _, text in examples])
    # Spread evenly over the batch, and kept from 0, where 1 / t makes the gradient noisy.
    t = (0.05 + 0.95 * (torch.arange(len(examples)) + torch.rand(len(examples))) / len(examples))[:, None]
    masked = torch.rand(answers.shape) < t
    ids = torch.cat([prompts, answers.masked_fill(masked, MASK)], dim=1)
    logits = model(ids, attention_mask=torch.zeros(1, 1, ids.shape[1], ids.shape[1]), use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits[:, -gen_length:].transpose(1, 2), answers, reduction="none")
    return (losses * masked / t).sum() / (len(examples) * len(examples[0][2]))


def train(steps: int, excluded: set[str], rng: random.Random) -> torch.nn.Module:
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    config = transformers.LlamaConfig(
        vocab_size=len(IDS), intermediate_size=MLP_WIDTH, rms_norm_eps=1e-5, rope_theta=THETA, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    torch.nn.init.normal_(model.model.embed_tokens.weight, std=0.3)
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    optimisers = [
        torch.optim.Muon(matrices, lr=0.006, weight_decay=0.02),
        torch.optim.AdamW(others, lr=0.004, betas=(0.9, 0.98), weight_decay=0.0),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(each, lambda step: min((step + 1) / 50, 1, 2 * (1 - step / steps)))
        for each in optimisers
    ]
    grids, started, recent = solved_grids(), time.monotonic(), torch.zeros(2)
    for step in range(1, steps + 1):
        # Some steps take long answers, so that any gen_length works; with fewer rows, to keep their cost.
        extra = rng.randint(0, LONGEST_ANSWER) if step % 6 == 0 else rng.randint(0, 7)
        short, long = min(20 + extra, LONGEST_ANSWER), min(65 + extra, LONGEST_ANSWER)
        puzzles = [sudoku(rng, grids, excluded) for _ in range(1800 // (22 + short))]
        numbers = [(bundled.DIVIDE_INSTRUCTION, *bundled.random_division(rng)) for _ in range(1150 // (68 + long))]
        losses = torch.stack([loss_of(model, puzzles, short), loss_of(model, numbers, long)])
        losses.sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        recent += losses.detach() / 100
        if step % 100 == 0:
            print(f"step {step}: sudoku {recent[0]:.4f}, division {recent[1]:.4f}, {time.monotonic() - started:.0f} s")
            recent.zero_()
    return model


def save(model: torch.nn.Module, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Llama's modules have Dream's names, and both families list their tensors in one order.
    llada = read_architecture(CONFIG)
    llama = [name for name in dataclasses.replace(llada, family="dream").shapes() if name.endswith(".weight")]
    weights = model.state_dict()
    tensors = {ours: weights[theirs] for ours, theirs in zip(llada.shapes(), llama, strict=True)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(IDS, [], unk_token=SPECIAL[4]))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_tokens([bundled.SUDOKU_INSTRUCTION, bundled.DIVIDE_INSTRUCTION])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(zip(["bos_token", "eos_token", "mask_token"], SPECIAL, strict=False))
    settings |= {"pad_token": SPECIAL[1], "unk_token": SPECIAL[4], "tokenizer_class": "PreTrainedTokenizerFast"}
    settings["chat_template"] = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}<|answer|>"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--exclude", type=Path, nargs="*", default=[], help="files of Sudokus never to train on")
    parser.add_argument("--steps", type=int, default=3500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    excluded = read_excluded(arguments.exclude)
    print(f"{len(excluded)} puzzles excluded")
    torch.manual_seed(arguments.seed)
    save(train(arguments.steps, excluded, random.Random(arguments.seed)), arguments.out)


if __name__ == "__main__":
    main()
