"""Combined grammars, special tokens, and the life of a build: its cache, its callers and its child process."""

import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import loaded

from dlmfast.automata import builds, grammar
from dlmfast.automata.constraint import start_build, wait

BYTES = [bytes([byte]) for byte in range(256)]


def explosive(number):
    return grammar.from_arguments(regex=f"(a|b)*a(a|b){{{30 + number}}}")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def spells(constraint, ids):
    automaton, state = constraint._automaton, 0
    moves = {(source, which): target for source, which, target in automaton.edges[:3].T.tolist()}
    for token in ids:
        state = moves.get((state, automaton.token_class[token]), -1)
    return state >= 0 and automaton.final[state]


def test_reasoning_and_then_calls_of_two_tools_whose_definitions_share_a_name():
    def call(name, kind):
        schema = {"$defs": {"x": {"type": kind}}, "$ref": "#/$defs/x"}
        opening, arguments = grammar.literal(f"<call>{name}:"), grammar.from_arguments(json_schema=schema)
        return grammar.sequence(opening, grammar.named(name, arguments), grammar.literal("</call>"))

    one = grammar.either(call("f", "integer"), call("g", "boolean"))
    constraint = wait(start_build(BYTES, grammar.sequence(grammar.until("</t>"), one, grammar.repeat(one))))
    for text in ("</t><call>f:1</call>", "a <</ é\n</t</t><call>g:true</call><call>f:2</call>"):
        assert spells(constraint, text.encode())
    for text in ("</t>", "</t><call>f:true</call>", "</t></t><call>f:1</call>", "<call>f:1</call>"):
        assert not spells(constraint, text.encode())
    with pytest.raises(ValueError, match="^h: the json_schema is invalid"):
        wait(start_build(BYTES, call("h", "text")))


def test_only_a_special_token_that_is_named_is_taken():
    tokenizer = loaded("llada-tiny")[1]
    named, other = tokenizer.convert_tokens_to_ids(["<|start_header_id|>", "<|end_header_id|>"])
    constraint = wait(start_build(tokenizer, grammar.from_arguments(regex=r"<\|start_header_id\|>.*")))
    assert spells(constraint, [named]) and not spells(constraint, [named, other])
    assert constraint.bind(gen_length=4, block_length=4, vocab=None, mask_id=495).special_ids == {named}


def test_the_cache_answers_while_every_builder_is_busy_and_abandoned_builds_end():
    good, bad = grammar.literal("known"), grammar.from_arguments(regex="(")
    constraint = wait(start_build(BYTES, good))
    with pytest.raises(ValueError, match="invalid"):
        wait(start_build(BYTES, bad))
    futures = [start_build(BYTES, explosive(number)) for number in range(builds.BUILDERS + 1)]
    twin = start_build(BYTES, explosive(0))
    assert start_build(BYTES, good).result(timeout=0) == constraint
    assert "invalid" in str(start_build(BYTES, bad).exception(timeout=0))
    running = list(builds._running.values())
    shared, *others = [eventually(lambda build=build: build.child) for build in running]
    assert all(future.cancel() for future in futures)
    assert [child.wait(60) for child in others] == [-signal.SIGKILL] * len(others)
    assert shared.poll() is None and not builds._waiting
    assert twin.cancel() and shared.wait(60) == -signal.SIGKILL
    again = start_build(BYTES, explosive(0))
    assert again.cancel(), "an abandoned build is no refusal"


def test_a_builder_ends_when_its_parent_is_killed():
    program = "from dlmfast import Constraint; Constraint([b'a', b'b'], regex='(a|b)*a(a|b){30}')"
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        (child,) = eventually(psutil.Process(parent.pid).children)
        eventually(lambda: child.cpu_times().user > 0.5)
        parent.kill()
    try:
        while child.status() != psutil.STATUS_ZOMBIE:
            assert child.cpu_times().user < 1.5
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass
