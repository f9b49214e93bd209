"""`TransducedLM` against enumeration, its beam, and its bad input."""

import gzip
import importlib.util
import itertools
import math
import os
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
from transducer_support import (
    AMINO_ACIDS,
    BASES,
    EOS,
    TOKENS,
    TRANSDUCERS,
    TREEBANK,
    codon_lines,
    copying,
    enumerate_outputs,
    next_masses,
    outputs_of,
    random_model,
    random_transducer,
    treebank_lines,
    write,
)

import dlmfast
from dlmfast.transducer import fst, lm, next_token, search, subsets


@pytest.fixture
def build(tmp_path):
    def make(model, lines=None, beam=None, tokens=TOKENS):
        path = None if lines is None else write(tmp_path / "fst.txt", lines)
        return dlmfast.TransducedLM(model, tokens, path, beam, len(tokens) - 1)

    return make


def unigram(*probabilities):
    with np.errstate(divide="ignore"):
        row = np.log(probabilities)
    return lambda contexts: np.tile(row, (len(contexts), 1))


def check(model, outputs, count, seed=0):
    """Queries prefixes in a random order, and a byte that cannot follow each."""
    generator = random.Random(seed)
    prefixes = sorted({output[:length] for output in outputs for length in range(len(output) + 1)})
    for prefix in [*generator.sample(prefixes, min(count, len(prefixes))), b""]:
        masses = next_masses(outputs, prefix)
        np.testing.assert_allclose(
            np.exp(model.logp_next(prefix)), masses / masses.sum(), rtol=1e-9, err_msg=str(prefix)
        )
        assert model.logp(prefix) == pytest.approx(math.log(masses.sum()), abs=1e-9)
        for byte in b"abcxy":
            assert masses[byte] or model.logp(prefix + bytes([byte])) == -math.inf


@pytest.mark.parametrize("beam", [None, 10_000])
@pytest.mark.parametrize("name", [None, *TRANSDUCERS])
def test_equals_enumeration(build, name, beam):
    model = random_model()
    check(build(model, TRANSDUCERS.get(name), beam), enumerate_outputs(model, TRANSDUCERS[name or "identity"]), 25)


@pytest.mark.parametrize("seed", range(25))
def test_random_functions_equal_enumeration(build, seed):
    lines, model = random_transducer(random.Random(seed)), random_model(seed, longest=3)
    check(build(model, lines), enumerate_outputs(model, lines), 12, seed)


@pytest.mark.parametrize("name", ["identity", "deletes", "rejects bb"])
def test_tiny_probabilities_keep_their_precision(build, name):
    model = random_model(longest=3, spread=30)
    check(build(model, TRANSDUCERS[name]), enumerate_outputs(model, TRANSDUCERS[name]), 40)


def test_a_long_text_does_not_underflow(build):
    model = build(unigram(0.001, 0.899, 0.1), tokens=[b"a", b"b", None])
    assert model.logp(b"a" * 300) == pytest.approx(300 * math.log(0.001))


def test_sums_over_unbounded_inputs_converge(build):
    tokens, model = [b"a", b"b", None], unigram(0.2, 0.7, 0.1)
    deleting = build(model, TRANSDUCERS["deletes"], tokens=tokens)
    assert np.exp(deleting.logp_next(b"a")[[97, 256]]) == pytest.approx([2 / 3, 1 / 3], rel=1e-9)
    # Of the inputs a...a, which alone are accepted, each goes on with probability 0.2.
    rejecting = build(model, [*copying(0, "a"), 0], tokens=tokens)
    assert np.exp(rejecting.logp_next(b"aa")[[97, 256]]) == pytest.approx([0.2, 0.8], rel=1e-9)


def test_a_long_run_of_certain_output(build):
    lines = [*((state, state + 1, "", "xyz"[state % 3]) for state in range(150)), *copying(150), 150]
    model = random_model(longest=2)
    check(build(model, lines), enumerate_outputs(model, lines), 20)


@pytest.mark.filterwarnings("ignore:beam=")
@pytest.mark.parametrize("name", ["identity", "deletes", "replaces ab", "rejects bb"])
def test_any_order_gives_what_a_fresh_object_gives(build, name, monkeypatch):
    model, queries = random_model(longest=30), [b"aacaac", b"aa", b"aacc", b"", b"aacaaca", b"ca", b"aac"]
    expected = [build(model, TRANSDUCERS[name], 2).logp_next(query) for query in queries]
    roomy = build(model, TRANSDUCERS[name], 2)
    for module, budget in ((lm, "_PREFIX_CACHE_BYTES"), (lm, "_EXPANSION_CACHE_BYTES"), (next_token, "_CACHE_BYTES")):
        monkeypatch.setattr(module, budget, 0)
    for shared in (roomy, build(model, TRANSDUCERS[name], 2)):
        for query, answer in zip(queries, expected, strict=True):
            shared.logp_next(query)[:] = 0  # the caller owns the result
            np.testing.assert_array_equal(shared.logp_next(query), answer)


@pytest.mark.parametrize("name", ["identity", "deletes", "delays", "replaces ab", "two paths", "rejects bb"])
def test_the_default_beam_is_close(tmp_path, name):
    model, lines = random_model(), TRANSDUCERS[name]
    beamed = dlmfast.TransducedLM(model, TOKENS, write(tmp_path / "fst.txt", lines), eos_id=EOS)
    outputs = enumerate_outputs(model, lines)
    for prefix in (b"", b"a", b"ca", b"aac"):
        masses = next_masses(outputs, prefix)
        np.testing.assert_allclose(np.exp(beamed.logp_next(prefix)), masses / masses.sum(), atol=0.03)


def test_a_byte_takes_one_batch_of_new_contexts(build):
    calls, model = [], random_model(longest=100)
    counted = build(lambda contexts: calls.append(contexts) or model(contexts), beam=4)
    text = b"abcaabcab" * 3
    counted.logp(text)
    contexts = [tuple(context) for call in calls for context in call]
    assert calls[0] == [[]] and len(calls) == len(text) and max(map(len, calls)) == 4
    assert len(set(contexts)) == len(contexts)


def test_a_rare_byte_that_needs_a_look_ahead_survives_the_beam(build):
    """Each letter waits for the next byte, which chooses its case. A beam of one expands only the likeliest."""
    lines = [(0, ord(letter), letter, "") for letter in "abc"]
    lines += [
        (ord(letter), 0, *arc) for letter in "abc" for arc in (("a", letter), ("b", letter.upper()), ("c", letter))
    ]
    model = build(unigram(0.9, 0.09, 0.001, 0.009), [*lines, 0], 1, [b"a", b"b", b"c", None])
    assert -math.inf < model.logp(b"aCa") < math.log(0.001)


def test_a_beam_that_decides_little_warns(build):
    with pytest.warns(UserWarning, match="beam=1 leaves over 25%"):
        build(random_model(), TRANSDUCERS["writes at the end"], 1).logp_next(b"")


def test_lost_and_impossible_prefixes_are_told_apart(build):
    # After "aa", the beam keeps the token "aab" begun at the first byte, and drops "ac" begun at the second.
    tokens, model = [b"a", b"aab", b"ac", None], unigram(0.1, 0.7, 0.1, 0.1)
    narrow = build(model, beam=1, tokens=tokens)
    for query in (narrow.logp, narrow.logp_next):
        with pytest.raises(ValueError, match="the beam lost the prefix b'aac'"):
            query(b"aaca")
    assert build(model, tokens=tokens).logp(b"aac") == pytest.approx(math.log(0.01))
    for each in (narrow, build(model, tokens=tokens)):
        for prefix in (b"aaz", b"aabb", b"c"):
            assert each.logp(prefix) == -math.inf
            with pytest.raises(ValueError, match=f"{prefix!r} is impossible"):
                each.logp_next(prefix + b"a")
    assert narrow.logp(b"aab") > -math.inf


def test_an_impossible_prefix_is_found_among_deleted_input(build):
    model = build(random_model(longest=30), TRANSDUCERS["deletes"], 1)
    assert model.logp(b"aacab") == -math.inf < model.logp(b"aaca")


@pytest.mark.skipif(not importlib.util.find_spec("pynini") and not os.environ.get("CI"), reason="needs pynini")
def test_the_stored_treebank_transducer_is_the_scripts():
    script = runpy.run_path(str(Path(__file__).parent.parent / "scripts/penn_treebank.py"))
    assert script["build"]().print().encode() == gzip.decompress(TREEBANK.read_bytes())


def test_the_treebank_transducer_equals_enumeration():
    tokens = [b"can", b"n", b"'t", b"not", b" ", b".", b'"', b",", b"1", None]
    model = random_model(longest=4, vocab=len(tokens))
    outputs = enumerate_outputs(model, treebank_lines(), tokens)
    check(dlmfast.TransducedLM(model, tokens, TREEBANK, None, len(tokens) - 1), outputs, 30)
    beamed = dlmfast.TransducedLM(model, tokens, TREEBANK, eos_id=len(tokens) - 1)
    assert max(error(beamed, outputs, prefix) for prefix in (b"", b"ca", b"can ", b"1,", b"n .", b"`` ")) < 0.1
    assert beamed.transduce(b'"I can\'t," she\n said.') == b"`` I ca n't , '' she said ."


def error(model, outputs, prefix):
    """The largest error of a log-probability, among the symbols that are possible."""
    masses = next_masses(outputs, prefix)
    return np.abs(model.logp_next(prefix)[masses > 0] - np.log(masses[masses > 0] / masses.sum())).max()


@pytest.mark.parametrize("whole_codons", [False, True])
def test_the_codon_transducer_equals_enumeration(build, whole_codons):
    tokens, lines = [*BASES, b"TG", b"GCA", None], codon_lines(whole_codons)
    model = random_model(longest=4)
    outputs = enumerate_outputs(model, lines, tokens)
    check(build(model, lines, tokens=tokens), outputs, 15)


@pytest.mark.parametrize("end", [0, 1e-3, 0.2])
@pytest.mark.parametrize("whole_codons", [False, True])
def test_codons_under_a_uniform_model(build, whole_codons, end):
    model = build(unigram(*[(1 - end) / 4] * 4, end), codon_lines(whole_codons), 16, [*BASES, None])
    goes_on = (1 - end) ** 3
    for prefix in (b"", b"LSRLA"):
        logp = model.logp_next(prefix)
        for acid in set(AMINO_ACIDS):
            assert logp[ord(acid)] == pytest.approx(math.log(goes_on * AMINO_ACIDS.count(acid) / 64), abs=0.01)
        assert math.exp(logp[256]) == pytest.approx(1 - goes_on, rel=0.01, abs=1e-5)


def test_codons_that_tokens_straddle(build):
    tokens = [*BASES, b"AT", b"GC", b"ATG", b"TGG", b"GGCA", None]
    exact, beamed = (build(unigram(*[0.1] * 10), codon_lines(False), beam, tokens) for beam in (None, 16))
    np.testing.assert_allclose(beamed.logp_next(b"LSR"), exact.logp_next(b"LSR"), atol=0.02)


def test_the_error_falls_as_the_beam_grows(build):
    """Each base depends on the five before it, so the hypotheses that the beam drops differ from those it keeps."""
    rows = np.random.default_rng(0).normal(0, 0.5, (4**5, 5))

    def model(contexts):
        return rows[[sum(base * 4**place for place, base in enumerate(context[-5:])) for context in contexts]]

    exact, *beamed = (
        build(model, codon_lines(False), beam, [*BASES, None]).logp_next(b"LSR") for beam in (None, 4, 16, 64, 256)
    )
    errors = [np.abs(each[exact > -np.inf] - exact[exact > -np.inf]).max() for each in beamed]
    assert errors == sorted(errors, reverse=True) and errors[-1] < 0.01 < errors[0]


@pytest.mark.parametrize("beam", [None, 16])
@pytest.mark.parametrize(("count", "probability"), [(20, 0.01), (60, 1e-9)])
@pytest.mark.parametrize("writes_first", [False, True])
def test_a_byte_behind_many_unlikely_ones_is_possible(build, beam, count, probability, writes_first):
    """Only a run of a's gives x, and the ways out of the run give y or are rejected."""
    lines = [(0, 1, "a", "x" * writes_first), *((at, at + 1, "a", "") for at in range(1, count - 1))]
    lines += [(count - 1, count, "a", "" if writes_first else "x"), *copying(count, "ab"), count]
    lines += [(at, count, "b", "y") for at in range(1 if writes_first else count)]
    model = build(unigram(probability, 0.5, 0.5 - probability), lines, beam, [b"a", b"b", None])
    odds = model.logp(b"x") - model.logp(b"y")
    assert odds == pytest.approx(count * math.log(probability) + math.log(2), abs=0.02)


def test_a_byte_that_the_exact_search_cannot_reach_is_not_called_impossible(build, monkeypatch):
    monkeypatch.setattr(search, "MAX_TRANSDUCER_WORK", 40_000)
    lines = [arc for at in range(30) for arc in ((at, at + 1, "a", ""), (at, at + 1, "b", ""), (at, 31, "c", "y"))]
    lines += [(30, 31, "c", "x"), *copying(31), 31]
    arguments = {"model": unigram(0.01, 0.01, 0.9, 0.08), "lines": lines, "tokens": [b"a", b"b", b"c", None]}
    with pytest.raises(ValueError, match="passed its limit before it found the prefix b'x'"):
        build(**arguments).logp(b"x")
    assert build(**arguments, beam=16).logp(b"x") == pytest.approx(30 * math.log(0.02), abs=0.1)


def test_a_loop_does_not_look_for_ever_for_a_byte_that_the_model_rules_out(build):
    model = build(unigram(0.5, 0.1, 0, 0.4), TRANSDUCERS["deletes"], tokens=[b"a", b"b", b"c", None])
    assert model.logp(b"ac") == -math.inf


@pytest.mark.parametrize("name", TRANSDUCERS)
def test_transduce(build, name):
    # The vocabulary cannot spell "c", and the transducer's output does not depend on that.
    model, apply = build(random_model(), TRANSDUCERS[name], tokens=[b"a", b"b", None]), outputs_of(TRANSDUCERS[name])
    for text in ("".join(each) for length in range(4) for each in itertools.product("abc", repeat=length)):
        if apply(text):
            assert {model.transduce(text.encode()).decode()} == apply(text)
        else:
            with pytest.raises(ValueError, match="fst.txt rejects the text: it cannot (end there|read b'.' at byte)"):
                model.transduce(text.encode())


def test_surprisal_equals_enumeration():
    tokens, bits = [b"I", b" can", b"'t", b" ", b",", b".", None], []
    model = random_model(longest=4)
    outputs = enumerate_outputs(model, treebank_lines(), tokens)
    for before, after in itertools.pairwise([b"", b"I ", b"I ca ", b"I ca n't "]):
        bits.append(math.log2(next_masses(outputs, before).sum() / next_masses(outputs, after).sum()))
    bits[-1] -= math.log2(1 + outputs[b"I ca n't"] / next_masses(outputs, b"I ca n't ").sum())
    words = dlmfast.TransducedLM(model, tokens, TREEBANK, None, EOS).surprisal("I can't")
    assert words == [(word, pytest.approx(each)) for word, each in zip(["I", "ca", "n't"], bits, strict=True)]


def test_surprisal_without_a_transducer(build):
    model = build(unigram(0.25, 0.5, 0.25), tokens=["é".encode(), b" ", None])
    assert model.transduce(b"\0x") == b"\0x" and model.surprisal("") == model.surprisal(" ") == []
    assert model.surprisal(" é  éé ") == [("é", pytest.approx(4)), ("éé", pytest.approx(6))]
    with pytest.raises(ValueError, match="b' x' is impossible"):
        model.surprisal(" x")
    with pytest.raises(ValueError, match="must be a str, not bytes"):
        model.surprisal(b" ")


def test_a_long_text_is_cached_sparsely_and_gives_the_same(build, monkeypatch):
    model, text = random_model(longest=1000), b"abcaabcab" * 10
    queries = [text, text[:50], text[:77] + b"c", text[:-1], text + b"a"]
    expected = [build(model, beam=2).logp_next(query) for query in queries]
    for module, name in ((lm, "_DENSE_LENGTH"), (lm, "_LOOK_BACK"), (next_token, "_LONGEST_TAIL")):
        monkeypatch.setattr(module, name, 4)
    sparse = build(model, beam=2)
    for query, answer in zip(queries, expected, strict=True):
        np.testing.assert_array_equal(sparse.logp_next(query), answer)


def test_tokens_without_bytes_are_never_drawn(build):
    tokens, model = [b"a", None, b"", b"\0", None], unigram(0.1, 0.2, 0.2, 0.2, 0.1, 0.2)
    assert np.exp(build(model, tokens=tokens).logp_next(b"a\0")[[0, 97, 256]]) == pytest.approx([0.5, 0.25, 0.25])
    assert np.exp(build(model, [*copying(0), 0], tokens=tokens).logp_next(b"a")[[97, 256]]) == pytest.approx([0.5, 0.5])


def test_several_end_tokens_add_up():
    model = dlmfast.TransducedLM(unigram(0.5, 0.3, 0.2), [b"a", b"<eos>"], eos_id=[1, 2])
    assert np.exp(model.logp_next(b"a")[[97, 256]]) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("name", ["deletes all", "rejects odd lengths"])
def test_an_endless_search_is_refused(build, name, monkeypatch):
    monkeypatch.setattr(search, "MAX_TRANSDUCER_WORK", 40_000)
    monkeypatch.setattr(search, "MAX_TRANSDUCER_DEPTH", 50)
    lines = TRANSDUCERS[name] + ([(0, 0, "d", "d")] if name == "deletes all" else [])
    tokens = [b"a", b"b", b"d", None]
    with pytest.raises(ValueError, match="limit of 2,000 hypotheses.*give a beam"):
        build(unigram(0.45, 0.45, 0.05, 0.05), lines, tokens=tokens).logp_next(b"")
    with pytest.raises(ValueError, match="limit of 50 bytes of input"):
        build(unigram(1, 0, 0, 0), lines, tokens=tokens).logp_next(b"")


NOT_FUNCTIONS = {
    "two outputs": [(0, 0, "a", "x"), (0, 0, "a", "y"), 0],
    "two final states": [(0, 1, "a", "x"), (0, 2, "a", "y"), 1, 2],
    "late": [*copying(0), (0, 1, "a", "a"), (1, 2, "b", "b"), (2, 3, "c", ""), 0, 3],
    "a loop that reads nothing": [*copying(0), (0, 0, "", "x"), 0],
}


@pytest.mark.parametrize("name", NOT_FUNCTIONS)
def test_a_relation_is_refused(build, name):
    with pytest.raises(ValueError, match="fst.txt is not a function"):
        build(random_model(), NOT_FUNCTIONS[name])


def test_a_relation_that_the_first_check_misses_is_refused_by_the_query(build, monkeypatch):
    monkeypatch.setattr(subsets, "_CHECKED_SUBSETS", 1)
    model = build(random_model(), NOT_FUNCTIONS["late"])
    with pytest.raises(ValueError, match="not a function"):
        model.logp_next(b"abc")


def test_two_outputs_on_a_dead_end_are_no_relation(build):
    lines, model = [*copying(0), (0, 1, "a", "x"), (0, 1, "a", "y"), 0], random_model(longest=2)
    check(build(model, lines), enumerate_outputs(model, lines), 5)


def test_exponentially_many_subsets_are_refused(build, monkeypatch):
    monkeypatch.setattr(subsets, "MAX_TRANSDUCER_SUBSETS", 500)
    lines = [*copying(0), (0, 1, "a", "a"), *(arc for at in range(1, 30) for arc in copying(at, target=at + 1)), 0, 30]
    with pytest.raises(ValueError, match="too non-deterministic"):
        build(random_model(), lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0 97 97\n0 0 98\n0", "line 2: expected `source target input output`"),
        ("0 0 97 97\n\n0 0 b b\n0", "line 3: .* not 'b'; print without symbol tables"),
        ("0 -1 97 97\n0", "line 1: .* not '-1'"),
        ("0 0 97 8364\n0", "line 1: label 8364 is not a byte"),
        ("0 0 97 97 0.5\n0", "line 1: the weight is 0.5, and weighted"),
        ("0 0 97 97\n0 1", "line 2: the weight is 1, and weighted"),
        ("0 0 97 97\n0 final", "line 2: the last field must be a weight"),
        ("0 0 97 97\n", "accepts no text"),
        ("0 1 122 122\n1", "accepts no text that the vocabulary can spell"),
        ("\n", "is empty"),
        ("0 0 97 97\n" * 20, "longer than the limit"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(fst, "MAX_TRANSDUCER_LENGTH", 100)
    (tmp_path / "fst.txt").write_text(text)
    with pytest.raises(ValueError, match=f"fst.txt.*{message}"):
        dlmfast.TransducedLM(random_model(), TOKENS, tmp_path / "fst.txt", eos_id=EOS)


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16"))]
)
def test_a_file_as_openfst_may_print_it(tmp_path, encode):
    """The start is final and has the first line, weights of 0 are shown, and a dead end has the weight Infinity."""
    (tmp_path / "fst.txt").write_bytes(encode("7\t0\n3  7 98 121\n 7\t3\t97\t120\t0.0 \n\n7 5 98 98\n5\tInfinity"))
    model = dlmfast.TransducedLM(unigram(0.5, 0.4, 0.1), [b"a", b"b"], str(tmp_path / "fst.txt"), None, 2)
    assert model.logp(b"xy") == pytest.approx(math.log(0.2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"beam": 0}, "beam must be an integer of at least 1"),
        ({"eos_id": None}, "give eos_id"),
        ({"eos_id": -1}, "eos_id must be an integer"),
        ({"eos_id": 7}, "scores 7 tokens, but .* id 7"),
        ({"vocabulary": ["a"]}, "must hold bytes"),
        ({"transducer": 3}, "must be the path"),
        ({"block_length": 4}, "for diffusion models"),
        ({"model": "gpt2"}, "must be a loaded model"),
        ({"model": lambda contexts: np.zeros(7)}, r"shape \[1, V\]"),
        ({"model": lambda contexts: None}, "returned a NoneType"),
        ({"model": lambda contexts: np.full((1, 7), 1 / 7)}, "must return their logarithms"),
        ({"model": lambda contexts: np.full((1, 7), np.nan)}, "hold NaN"),
        ({"model": lambda contexts: np.full((1, 7), -np.inf)}, "-inf for every token"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        dlmfast.TransducedLM(**{"model": random_model(), "vocabulary": TOKENS, "eos_id": EOS, **arguments}).logp(b"a")


def test_a_missing_file_and_bad_prefixes_are_named(build, tmp_path):
    with pytest.raises(OSError, match="absent.txt"):
        dlmfast.TransducedLM(random_model(), TOKENS, tmp_path / "absent.txt", eos_id=EOS)
    with pytest.raises(ValueError, match=r"must be bytes, not str; call .encode\(\)"):
        build(random_model()).logp("a")
    with pytest.raises(ValueError, match="longer than the limit"):
        build(random_model()).logp_next(b"a" * 1_000_001)
