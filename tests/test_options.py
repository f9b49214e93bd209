"""The one list of options, and what is derived from it."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest

from dlmfast.cli import options as flags
from dlmfast.options import DecodeParams, EngineConfig, LoadConfig, options_of, split, with_defaults


def parse(line):
    parser = argparse.ArgumentParser()
    flags.add_model_arguments(parser)
    flags.add_decoding_arguments(parser)
    return parser.parse_args(line.split())


def test_every_option_that_text_can_hold_has_a_flag():
    missing = set(options_of(DecodeParams, EngineConfig, LoadConfig)) - set(vars(parse("")))
    assert missing == {"policy", "constraint"}
    assert flags.given(parse(""), DecodeParams, EngineConfig, LoadConfig) == {}


def test_flags_give_checked_keywords():
    arguments = parse("--banned-ids 5 3,9 --banned-ids 3 --eos-id 2 --no-stop-at-eos --lookahead auto --top-p 1")
    expected = {"banned_ids": (3, 5, 9), "eos_id": (2,), "stop_at_eos": False, "lookahead": "auto", "top_p": 1.0}
    assert flags.given(arguments, DecodeParams, EngineConfig) == expected
    assert flags.is_bundled(parse("--model bundled")) and flags.is_bundled(parse(""))
    with pytest.raises(ValueError, match="top_k must be an integer of at least 1"):
        flags.given(parse("--top-k 0"), DecodeParams)


def test_a_config_stored_before_an_option_existed_equals_one_that_leaves_it_alone():
    old, new = {"temperature": 0, "task": "sudoku"}, {"banned_ids": [], "stop_at_eos": True, "lookahead": np.int64(0)}
    filled = with_defaults(new, DecodeParams, EngineConfig)
    assert with_defaults(old, DecodeParams, EngineConfig) == filled == json.loads(json.dumps(filled))


def test_keywords_are_sorted_by_class_and_unknown_ones_refused():
    assert split({"cache": "dual", "seed": 1}, DecodeParams, EngineConfig) == [{"seed": 1}, {"cache": "dual"}]
    with pytest.raises(TypeError, match="did you mean 'top_p'"):
        split({"topp": 1}, DecodeParams)


def test_the_manual_lists_every_option():
    page = (Path(__file__).parent.parent / "docs" / "python.md").read_text("utf-8")
    assert [name for name in options_of(DecodeParams, EngineConfig) if f"`{name}`" not in page] == []
