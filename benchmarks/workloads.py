"""Random models, checkpoints and prompts that several benchmarks share, and the loops that time an `Engine`.

bench_release.py also imports this beside an earlier release, so it may use only what that release has.
"""

import json
import time

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from dlmfast.models.synthetic import RandomWeights, llada_config, qwen3_config
from dlmfast.models.transformer import Transformer

CPU = torch.device("cpu")
TINY_LLADA = llada_config(64, 2, 2, 96, 300)
# Qwen3-0.6B's shape with SDAR's blocks, which count from the first token, so a turn of any length can share a prefix.
SDAR_06B = qwen3_config("sdar", 1024, 28, 16, 8, 128, 3072, 151936) | {"tie_word_embeddings": True}
TINY_SDAR = qwen3_config("sdar", 64, 2, 4, 2, 16, 96, 300)


def llada_8b_layers(layers):
    """Some of LLaDA-8B's 32 layers, and the same share of its vocabulary."""
    return llada_config(4096, layers, 32, 12288, 126464 * layers // 32)


class TiledWeights(RandomWeights):
    """Matrices that repeat one run of random numbers, since drawing billions would take minutes."""

    def tensor(self, name):
        shape = torch.Size(self.shapes[name])
        if len(shape) == 1:
            return super().tensor(name)
        # The run's length is a prime, so that no two rows are equal.
        generator = torch.Generator().manual_seed(self.seeds[name])
        run = torch.randn(min(1_000_003, shape.numel()), generator=generator) / shape[1] ** 0.5
        return run.to(self.dtype).repeat(shape.numel() // len(run) + 1)[: shape.numel()].view(shape)


def tiled_model(config, dtype=torch.float32, int8=False):
    return Transformer(config, TiledWeights(config, CPU, dtype, int8))


def write_random_checkpoint(folder, config):
    """In bf16, with one shard for each tensor, so that writing needs little memory."""
    weights = TiledWeights(config, CPU, torch.bfloat16)
    shards = {name: f"model-{index:05}.safetensors" for index, name in enumerate(weights.shapes)}
    for name, shard in shards.items():
        save_file({name: weights.tensor(name)}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text(json.dumps(config))
    # Random weights predict any id, so each needs a text. Token 7 is the word "7".
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(config["vocab_size"])}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }} {% endfor %}")


def random_prompt(length, seed):
    """Ids that are ordinary tokens in every model here. Prompts of different seeds share no prefix to speak of."""
    return torch.randint(200, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def add_requests(engine, prompts, **options):
    """Random weights make end tokens meaningless, so every answer runs to its full length."""
    return [engine.add(prompt, stop_at_eos=False, **options) for prompt in prompts]


def step_times(engine, until=lambda: False):
    """Steps until `until()` holds or all requests have finished, and returns each step's seconds."""
    times = []
    while engine.busy and not until():
        started = time.perf_counter()
        finished = engine.step()
        times.append(time.perf_counter() - started)
        for _, result in finished:
            if result.error is not None:
                raise result.error
    return times
