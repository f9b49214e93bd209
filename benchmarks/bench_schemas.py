"""How many real JSON schemas a constraint passes, why the others fail, and how long they take to build.

`--schemas FILE` names JSON lines, gzipped or not. A row is one of MaskBench's: `name`, `schema` and `tests`, each test
with `valid` and `data`. A schema passes if it is built, accepts its valid instances and refuses the others.
"""

import collections
import gzip
import json
import re
import resource
import warnings

import numpy as np
import pytest
from transformers import AutoTokenizer

import dlmfast

TOKENIZER = "openai-community/gpt2"
PASSED, MISSED, UNSOUND = "passed", "refused a valid instance", "accepted an invalid instance"
# The first that fits a refusal's message names its cause.
CAUSES = {
    "too large": "too many states",
    "no value was found": "matches nothing|none of its values",
    "unsupported pattern": "the pattern .* not supported",
    "unsupported keyword or reference": "not supported",
    "invalid schema": "invalid|leads nowhere",
    "other": "",
}
TINY = [{"name": "tiny", "schema": {"type": "integer"}, "tests": [{"valid": True, "data": 1}]}]


def read_rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def outcome(tokenizer, row):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            constraint = dlmfast.Constraint(tokenizer, json_schema=row["schema"])
    except ValueError as error:
        return "not built: " + next(cause for cause, pattern in CAUSES.items() if re.search(pattern, str(error)))
    wrong = {
        test["valid"]
        for test in row["tests"]
        if constraint.matches(json.dumps(test["data"], ensure_ascii=False)) != test["valid"]
    }
    return UNSOUND if False in wrong else MISSED if wrong else PASSED


def test_pass_rate(request, keep, tiny, on_a_cpu):
    path = request.config.getoption("--schemas")
    if path is None and not tiny:
        pytest.skip("needs --schemas, with a file of schemas and their instances")
    rows = TINY if tiny else read_rows(path)
    tokenizer = [bytes([byte]) for byte in range(256)] if tiny else AutoTokenizer.from_pretrained(TOKENIZER)
    counts, seconds = collections.Counter({PASSED: 0, UNSOUND: 0}), []
    for row in rows:
        before = children_seconds()
        counts[result := outcome(tokenizer, row)] += 1
        seconds.append(children_seconds() - before)
        if result != PASSED:
            print(f"{row['name']}: {result}")
    quantiles = dict(zip(["median", "90%", "99%", "longest"], np.quantile(seconds, [0.5, 0.9, 0.99, 1]), strict=True))
    print(*(f"{name}: {count} ({count / len(rows):.1%})" for name, count in counts.most_common()), sep="\n")
    print("processor time to build:", ", ".join(f"{name} {value:.2f} s" for name, value in quantiles.items()))
    facts = {"group": "schemas", "device": "cpu", "case": "MaskBench", "schemas": len(rows)}
    keep({**facts, "outcomes": dict(counts), "values": quantiles})
    assert not counts[UNSOUND]
