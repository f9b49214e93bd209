"""`TransducedLM`'s own time for a byte, and GPT-2's bits per byte. It downloads openai-community/gpt2."""

import itertools
import math
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import dlmfast
from dlmfast.automata.vocabulary import token_bytes

GPT2, BEAM = "openai-community/gpt2", 10
PARAGRAPH = (
    "The harbour was quiet when the first boats came in, and the gulls hadn't yet noticed them. A woman in a yellow "
    "coat counted the crates (there were 1,240 of them) and wrote the number in her book. \"We can't sell all of this "
    "today,\" she said. Her brother, who'd been awake since three, only shrugged: the price of cod had fallen by 12% "
    "in a week, and nobody knew why."
)
LONG_TEXT = " ".join([PARAGRAPH] * 3)
TREEBANK = Path(__file__).parent.parent / "tests/data/penn_treebank.fst.txt.gz"


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(GPT2)


class RandomModel:
    """Stands in for a model: Zipf's law over the ids, with noise that depends on the context's last token."""

    def __init__(self, vocab):
        logits = np.random.default_rng(0).normal(-np.log(np.arange(vocab) + 100), 2, (64, vocab))
        self.rows, self.seconds = torch.from_numpy(logits).log_softmax(-1).float().numpy(), 0.0

    def __call__(self, contexts):
        started = time.process_time()
        rows = self.rows[[context[-1] % 64 if context else 0 for context in contexts]]
        self.seconds += time.process_time() - started
        return rows


def byte_times(tokens, text, transducer=None):
    """Yields the processor time of each byte, without the model's."""
    model = RandomModel(len(tokens))
    lm = dlmfast.TransducedLM(model, tokens, transducer, BEAM, eos_id=len(tokens) - 1)
    for length in range(len(text)):
        started = time.process_time() - model.seconds
        assert lm.logp_next(text[:length])[text[length]] > -math.inf
        yield time.process_time() - model.seconds - started


def report(keep, case, values):
    print(f"\n{case}: " + ", ".join(f"{name} {value:.4g}" for name, value in values.items()))
    keep({"group": "transducer", "device": "cpu", "case": case, "values": values})


@pytest.mark.parametrize("vocab", [297, 1023, 5011, 50257])
def test_bytes(keep, tiny, tokenizer, vocab):
    """The first tokens of GPT-2's vocabulary, which include all single bytes, and the end token."""
    tokens, text = [*token_bytes(tokenizer)[: vocab - 1], None], LONG_TEXT.encode()[: 20 if tiny else 1000]
    # The text repeats, so the two stretches that are compared hold the same bytes. A second object takes the early
    # ones in turn with the late ones, so that a drift in the machine's speed affects both alike.
    times, later = byte_times(tokens, text), 0 if tiny else 2 * (len(PARAGRAPH) + 1)
    before = list(itertools.islice(times, later))
    late, early = zip(*zip(times, byte_times(tokens, text), strict=False), strict=True)
    values = {"byte": np.mean([*before, *late]), "early": np.mean(early), "late": np.mean(late)}
    report(keep, f"{vocab} tokens", values)


def test_a_long_text(keep, tiny):
    """With so few tokens the search is cheap, and whatever grows with the text shows."""
    tokens, text = [b"a", b"b", b"c", b"ab", b"bc", None], b"abc" * (3 if tiny else 333)
    # The short text is timed ten times over, in turn with the long one, so that a drift affects both alike.
    short = itertools.chain.from_iterable(byte_times(tokens, text) for _ in range(10))
    long, short = np.mean(list(zip(byte_times(tokens, text * 10), short, strict=True)), 0)
    report(keep, "6 tokens, 10,000 bytes", {"byte": long, "short text": short})


@pytest.mark.filterwarnings("ignore:beam=")  # a random model spreads its mass too thinly for any beam
def test_normalised(keep, tiny, tokenizer):
    tokens = token_bytes(tokenizer)
    text = dlmfast.TransducedLM(RandomModel(len(tokens)), tokenizer, TREEBANK).transduce(LONG_TEXT.encode())
    report(keep, "Penn Treebank", {"byte": np.mean(list(byte_times(tokens, text[: 20 if tiny else 1000], TREEBANK)))})


@pytest.mark.parametrize("normalised", [False, True])
def test_gpt2(keep, tiny, tokenizer, device, normalised):
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2).to(device).eval()
    # The normaliser needs more calls of the model, so it gets only the first sentence. The full stop is left out,
    # because setting it apart would also say that the text ends there.
    text = PARAGRAPH[:11] if tiny else PARAGRAPH.partition(".")[0] if normalised else PARAGRAPH
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text)]], device=device)
    with torch.no_grad():
        canonical = float(model(ids, labels=ids).loss) * (ids.shape[1] - 1)

    lm = dlmfast.TransducedLM(model, tokenizer, TREEBANK if normalised else None, BEAM)
    output = lm.transduce(text.encode())
    # The model's share includes gathering its keys and values, and bringing its logits to the host.
    next_token, calls = lm._search.model, []
    function = next_token.function

    def timed(contexts):
        started = time.perf_counter()
        logits = function(contexts).cpu()
        calls.append((time.perf_counter() - started, len(contexts)))
        return logits

    next_token.function, started = timed, time.perf_counter()
    logp = lm.logp(output)
    seconds, (model_seconds, contexts) = time.perf_counter() - started, np.sum(calls, 0)
    values = {
        "bits": -logp / math.log(2) / len(text),
        "canonical bits": canonical / math.log(2) / len(text),
        "ours": (seconds - model_seconds) / len(output),
        "model": model_seconds / len(output),
        "calls": len(calls) / len(output),
        "contexts": contexts / len(output),
    }
    report(keep, f"GPT-2, {'Penn Treebank' if normalised else 'bytes'}", values)
