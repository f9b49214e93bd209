"""From ids to text: control tokens, tags, split characters and stop strings. No model runs here."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FAMILIES, loaded

from dlmfast import bundled
from dlmfast.text.settled import SettledText
from dlmfast.utils import text


def ids_of(tokenizer, words):
    return tokenizer(words, add_special_tokens=False)["input_ids"]


def follow(tokenizer, ids, stops=(), sizes=(1,)):
    """Feeds the ids in chunks, and returns the answer with its text after each chunk."""
    answer, seen, count = SettledText(text.Detokenizer(tokenizer), [tokenizer.eos_token_id], stops), [], 0
    while count < len(ids) and not answer.ended:
        count += sizes[len(seen) % len(sizes)]
        answer.update(ids[:count])
        seen.append(answer.text)
    answer.update(ids, last=True)
    return answer, seen


@pytest.mark.parametrize("name", FAMILIES)
def test_tags_stay_and_control_tokens_go(name):
    tokenizer = copy.deepcopy(loaded(name)[1])
    tokenizer.add_tokens(["<answer>", "</answer>", "<unused0>"], special_tokens=True)
    ids = ids_of(tokenizer, f"{tokenizer.bos_token}<answer>7</answer><unused0> in 3 steps , no ?")
    assert text.Detokenizer(tokenizer)(ids) == follow(tokenizer, ids)[0].text == "<answer>7</answer> in 3 steps , no ?"
    assert text.to_plain_text(tokenizer, ids).replace(" ", "") == "7in3steps,no?"


@pytest.mark.parametrize(
    "tags", [("[THINK]", "[/THINK]"), ("◁think▷", "◁/think▷"), ("<|begin_of_thought|>", "<|end_of_thought|>")]
)
def test_tags_of_any_spelling_stay_and_those_that_frame_a_turn_go(tags):
    tokenizer = copy.deepcopy(loaded("llada-tiny")[1])
    frames = ["<|im_start|>", "<|im_end|>", "<|begin_of_text|>", "<|end_of_text|>", "<start_of_turn>", "<end_of_turn>"]
    tokenizer.add_tokens([*tags, *frames], special_tokens=True)
    ids = ids_of(tokenizer, f"{tags[0]}12{tags[1]}7{''.join(frames)}<|start_header_id|><|end_header_id|>")
    assert text.Detokenizer(tokenizer)(ids) == f"{tags[0]}12{tags[1]}7"


@given(st.data())
def test_a_stop_string_with_a_special_token_cuts_where_it_would_in_the_spelled_text(data):
    tokenizer, special = loaded("llada-tiny")[1], "<|eot_id|>"
    pieces = st.sampled_from(["a", "b", "é", special])
    words = data.draw(st.lists(pieces, max_size=12))
    stop = "".join([*data.draw(st.lists(pieces, max_size=2)), special, *data.draw(st.lists(pieces, max_size=2))])
    ids = [token for word in words for token in ids_of(tokenizer, word)]
    answer, seen = follow(tokenizer, ids, [stop], data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)))
    kept = text.before_stop("".join(words), [stop])
    assert answer.text == kept.replace(special, "") and all(map(answer.text.startswith, seen))
    assert tokenizer.decode(answer.token_ids()).startswith(kept) and answer.stopped == (stop in "".join(words))


def test_a_character_is_held_until_it_is_whole():
    tokenizer = loaded("llada-tiny")[1]
    ids = ids_of(tokenizer, "é中🙂")
    assert len(ids) == 9
    assert follow(tokenizer, ids)[1] == ["", "é", "é", "é", "é中", "é中", "é中", "é中", "é中🙂"]
    assert follow(tokenizer, ids[:-1])[0].text == "é中\ufffd"


@pytest.mark.parametrize(
    ("words", "stops", "expected", "stopped"),
    [
        ("one two three", ["wo"], "one t", True),
        ("one two three", ["three", " t"], "one", True),
        ("xabcd", ["abcd", "bc"], "x", True),
        ("xabce", ["abcd", "bc"], "xa", True),
        ("aaab", ["aab"], "a", True),
        ("a STO", ["STOP"], "a STO", False),
        ("a STO<|endoftext|>P", ["STOP"], "a STO", False),
        ("a中文", ["文"], "a中", True),
        ("a<|start_header_id|>b", ["<|start_header_id|>"], "a", True),
        ("a<|start_header_id|>user b", ["<|start_header_id|>user"], "a", True),
        ("a<|start_header_id|>use b", ["<|start_header_id|>user"], "ause b", False),
        ("a user", ["<|start_header_id|>user"], "a user", False),
        ("a\n<|eot_id|><|eot_id|>b", ["\n<|eot_id|><|eot_id|>"], "a", True),
        ("a\n<|eot_id|>b", ["\n<|eot_id|><|eot_id|>"], "a\nb", False),
        ("é.<|endoftext|>", [".<|endoftext|>"], "é", True),
        ("xa<|eot_id|>b", ["ab", "<|eot_id|>c"], "x", True),
    ],
)
def test_stop_strings(words, stops, expected, stopped):
    tokenizer = loaded("llada-tiny")[1]
    for sizes in [(1,), (100,)]:
        answer, seen = follow(tokenizer, ids_of(tokenizer, words), stops, sizes)
        assert (answer.text, answer.stopped) == (expected, stopped) and all(map(expected.startswith, seen))


@given(st.sampled_from(FAMILIES), st.data())
def test_any_chunks_give_the_text_of_the_whole(name, data):
    tokenizer = loaded(name)[1]
    words = st.text("ab é中\n", max_size=4).map(lambda each: ids_of(tokenizer, each))
    parts = data.draw(st.lists(words | st.lists(st.integers(0, 511), max_size=3), max_size=12))
    ids = [token for part in parts for token in part]
    stops = data.draw(st.lists(st.text("ab é中\n", min_size=1, max_size=3), max_size=3))
    answer, seen = follow(tokenizer, ids, stops, data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4)))

    before_end = text.before_end(ids, [tokenizer.eos_token_id])
    whole = text.to_plain_text(tokenizer, before_end)
    assert answer.text == text.before_stop(whole, stops) and all(map(answer.text.startswith, seen))
    assert answer.stopped == (answer.text != whole) and answer.ended == (answer.stopped or before_end != ids)
    fitting = (n for n in range(len(before_end) + 1) if answer.text.startswith(text.Detokenizer(tokenizer)(ids[:n])))
    assert answer.token_ids() == ids[: max(fitting)]


@pytest.mark.parametrize(
    "prompt",
    [
        "Solve this Sudoku: 0030400002000001",
        "Please solve the 4x4 sudoku 0030400002000001. Thanks!",
        "Solve this Sudoku.\n..3.\n4...\n.2..\n...1",
        "Here is a Sudoku, where 0 is a blank:\n0 0 3 0\n4 0 0 0\n0 2 0 0\n0 0 0 1\nWhat is the solution?",
    ],
)
def test_the_bundled_model_reads_a_sudoku_inside_a_sentence(prompt):
    assert bundled.read_prompt(prompt) == (bundled.sudoku_prompt(bundled.EXAMPLE), bundled.SUDOKU_LENGTH)
    with pytest.raises(ValueError, match="cannot read"):
        bundled.read_prompt(f"{prompt} And this Sudoku: {bundled.EXAMPLE}")
