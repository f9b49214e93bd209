"""Tokens' bytes, against what each tokenizer's own `decode` gives."""

import random

import pytest
import tokenizers
import transformers
from support import CHECKPOINTS, FAMILIES, loaded
from tokenizers import decoders

import dlmfast
from dlmfast.automata.vocabulary import read_vocabulary, token_bytes
from dlmfast.bundled import FOLDER
from dlmfast.loading.tokenizer import load_tokenizer

PIECES = ["</s>", "▁", "▁yes", "yes", "▁é", "no", *(f"<0x{byte:02X}>" for byte in range(256))]
LLAMA = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]


def with_decoder(decoder):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(PIECES)}, []))
    if decoder is not None:
        backend.decoder = decoder
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


TOKENIZERS = {
    **{name: lambda name=name: loaded(name)[1] for name in FAMILIES},
    "Qwen2Tokenizer": lambda: transformers.Qwen2Tokenizer.from_pretrained(CHECKPOINTS / "dream-tiny"),
    "bundled": lambda: load_tokenizer(FOLDER),
    "Llama": lambda: with_decoder(decoders.Sequence(LLAMA)),
    "Gemma": lambda: with_decoder(decoders.Sequence(LLAMA[:3])),
    "Metaspace": lambda: with_decoder(decoders.Metaspace()),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_bytes_add_up_to_the_decoded_text(name):
    tokenizer, generator, compared = TOKENIZERS[name](), random.Random(0), 0
    vocabulary = read_vocabulary(tokenizer)
    assert all(vocabulary.tokens[index] is None for index in tokenizer.all_special_ids)
    ordinary = [index for index, token in enumerate(vocabulary.tokens) if token]
    for _ in range(500):
        ids = [generator.choice(ordinary[:5]), *generator.choices(ordinary, k=2)]
        text = b"".join(vocabulary.tokens[index] for index in ids).decode(errors="replace")
        if "\ufffd" not in text:
            expected = text.removeprefix(" ") if vocabulary.drops_first_space else text
            assert tokenizer.decode(ids, clean_up_tokenization_spaces=False) == expected
            compared += 1
    assert compared > 50


def test_a_token_added_later_is_seen():
    tokenizer = load_tokenizer(CHECKPOINTS / "llada-tiny")
    before = token_bytes(tokenizer)
    assert token_bytes(tokenizer) is before
    tokenizer.add_tokens(["two words"])
    assert token_bytes(tokenizer) == (*before, b"two words")


def test_the_space_that_decode_drops_is_no_part_of_a_match():
    tokenizer = TOKENIZERS["Llama"]()
    for choice, least in (("yes", 1), ("é", 1), (" yes", 2)):
        constraint = dlmfast.Constraint(tokenizer, choices=[choice])
        assert constraint.bind(gen_length=4, block_length=4, vocab=None, mask_id=999).shortest == least
        assert constraint.matches(choice) and not constraint.matches(f" {choice}")


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (lambda: with_decoder(decoders.WordPiece()), "cannot be recovered: its WordPiece decoder"),
        (lambda: with_decoder(decoders.BPEDecoder()), "cannot be recovered: its BPEDecoder decoder"),
        (lambda: with_decoder(decoders.Strip(" ", 1, 0)), "cannot be recovered: its Strip decoder"),
        (lambda: with_decoder(None), "cannot be recovered: it has no decoder"),
        (lambda: "gpt2", "must be a transformers tokenizer .* not str"),
        (lambda: [b"a", "b"], "token 1 is 'b'"),
    ],
)
def test_bytes_that_cannot_be_recovered_are_refused(tokenizer, message):
    with pytest.raises(ValueError, match=message):
        dlmfast.Constraint(tokenizer(), regex="a")
