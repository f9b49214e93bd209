"""One caller's costly requests do not hold up another's."""

from engine_support import assert_same, finish
from support import loaded, tiny

import dlmfast
from dlmfast.engine import fairness


def add(engine, owner, prompt, gen_length):
    request = engine.add(prompt, gen_length=gen_length, policy="topk", stop_at_eos=False)
    request.owner = owner
    return request


def passes(engine, count):
    return [(engine.step(), sorted(request.id for request in engine.stepped))[1] for _ in range(count)]


def test_a_caller_that_holds_every_place_lends_one():
    engine = dlmfast.Engine(tiny("llada-tiny"), batch_size=2)
    held = [add(engine, "many", [n], 8) for n in range(2)]
    assert passes(engine, 1) == [[0, 1]]
    for owner in ("one", "another"):
        add(engine, owner, [9], 2)
    assert passes(engine, 5) == [[0, 2], [0, 2], [0, 3], [0, 3], [0, 1]]
    assert_same(finish(engine)[held[1]], dlmfast.decode(tiny("llada-tiny"), [1], 8, policy="topk", stop_at_eos=False))


def test_a_much_larger_caller_rests_after_a_large_pass(monkeypatch):
    monkeypatch.setattr(fairness, "LARGE_PASS", 40)
    monkeypatch.setattr(fairness, "REST", 1e9)
    engine = dlmfast.Engine(tiny("llada-tiny"))
    add(engine, "large", [1] * 40, 8)
    add(engine, "alike", [2] * 30, 8)
    assert passes(engine, 2) == [[0, 1]] * 2
    add(engine, "small", [3], 2)
    assert passes(engine, 3) == [[2], [2], [0, 1]]


def test_costly_constraints_take_turns_and_rest_beside_a_cheap_request(monkeypatch):
    for name, value in {"CHEAP": 0, "PER_PASS": 1, "REST": 1e9}.items():
        monkeypatch.setattr(fairness, name, value)
    model, tokenizer = loaded("llada-tiny")
    options = {"gen_length": 6, "policy": "topk", "stop_at_eos": False}
    digits = options | {"constraint": dlmfast.Constraint(tokenizer, regex="[0-9]+")}
    engine = dlmfast.Engine(model)
    costly, seen = [engine.add([n], **digits) for n in range(3)], []
    for number in range(11):
        if number == 4:
            engine.add([9], **options)
        engine.step()
        seen.append([request.id for request in engine.stepped])
    assert seen == [[0], [1], [2], [0], *[[3]] * 6, [1]]
    results = finish(engine)
    for n, request in enumerate(costly):
        assert_same(results[request], dlmfast.decode(model, [n], **digits))
