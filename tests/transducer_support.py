"""Small models and transducers, and the enumeration that `TransducedLM` must equal."""

import functools
import gzip
import itertools
import random
from collections import defaultdict
from pathlib import Path

import numpy as np

# "a" twice, since two ids may spell the same bytes. The last is the end token.
TOKENS = [b"a", b"b", b"c", b"ab", b"bca", b"a", None]
EOS = len(TOKENS) - 1


def copying(state, letters="abc", target=None):
    return [(state, state if target is None else target, letter, letter) for letter in letters]


# Arcs are (source, target, input, output), and an integer is a final state.
TRANSDUCERS = {
    "identity": [*copying(0), 0],
    "deletes": [*copying(0, "ac"), (0, 0, "b", ""), 0],
    "deletes all": [*((0, 0, letter, "") for letter in "abc"), 0],
    "inserts": [
        (9, 0, "", "<"),
        *copying(0, "bc"),
        (0, 1, "a", "a"),
        (1, 2, "", "x"),
        (2, 0, "", "a"),
        (0, 3, "", ">"),
        3,
    ],
    "delays": [
        *(
            (source, 1 + "abc".index(letter), letter, held)
            for source, held in enumerate(["", *"abc"])
            for letter in "abc"
        ),
        *((source, 4, "", held) for source, held in enumerate("abc", 1)),
        *(0, 4),
    ],
    "replaces ab": [
        *copying(0, "bc"),
        *[
            (0, 1, "a", ""),
            (1, 0, "b", "X"),
            (1, 1, "a", "a"),
            (1, 2, "c", "a"),
            (2, 0, "", "c"),
            (1, 3, "", "a"),
            0,
            3,
        ],
    ],
    # Writes x for each byte if the last is a, and else y. No deterministic transducer does that.
    "guesses": [
        *((0, state, "", "") for state in (1, 2)),
        *((state, state, letter, output) for state, output in ((1, "x"), (2, "y")) for letter in "abc"),
        *[(1, 3, "a", "x"), (2, 3, "b", "y"), (2, 3, "c", "y"), 0, 3],
    ],
    "two paths": [
        *copying(0, "abca"),
        *[(0, 1, "a", ""), (1, 2, "b", "a"), (2, 0, "", "b"), (0, 3, "", ""), (3, 0, "", ""), 0],
    ],
    "rejects c": [*copying(0, "ab"), (0, 1, "c", "c"), 0],
    "rejects odd lengths": [*copying(0, target=1), *copying(1, target=0), 0],
    "rejects bb": [*copying(0, "ac"), (0, 1, "b", "b"), *copying(1, "ac", 0), 0, 1],
    "writes at the end": [
        *((state, 1 - state, letter, "") for state in (0, 1) for letter in "abc"),
        *[(0, 2, "", "e"), (1, 2, "", "o"), 2],
    ],
}


# What scripts/penn_treebank.py writes, since pynini has no wheel for most platforms.
TREEBANK = Path(__file__).parent / "data/penn_treebank.fst.txt.gz"
# The standard genetic code, with the codons in the order of TCAG. A star is a stop.
AMINO_ACIDS = "FFLLSSSSYY**CC*WLLLLPPPPHHQQRRRRIIIMTTTTNNKKSSRRVVVVAAAADDEEGGGG"
BASES = [b"T", b"C", b"A", b"G"]


def treebank_lines():
    rows = (list(map(int, line.split())) for line in gzip.decompress(TREEBANK.read_bytes()).splitlines())
    return [row[0] if len(row) == 1 else (*row[:2], *(chr(each) if each else "" for each in row[2:])) for row in rows]


def codon_lines(whole_codons):
    """DNA to amino acids. A last codon that is not whole is rejected, or else dropped."""
    starts = ["".join(each) for length in range(3) for each in itertools.product("TCAG", repeat=length)]
    state, acids = starts.index, iter(AMINO_ACIDS)
    arcs = [
        (state(start), 0, base, next(acids)) if len(start) == 2 else (state(start), state(start + base), base, "")
        for start in starts
        for base in "TCAG"
    ]
    return [*arcs, *range(1 if whole_codons else len(starts))]


def write(path, lines):
    def fields(line):
        return [line] if isinstance(line, int) else [*line[:2], *(ord(label) if label else 0 for label in line[2:])]

    path.write_text("".join("\t".join(map(str, fields(line))) + "\n" for line in lines))
    return path


def outputs_of(lines):
    """A function from a text to the outputs of all accepting paths, by plain search."""
    arcs, finals = defaultdict(list), {line for line in lines if isinstance(line, int)}
    for source, target, label, output in (line for line in lines if not isinstance(line, int)):
        arcs[source, label].append((target, output))

    def outputs(text):
        pending, seen = [(lines[0][0], 0, "")], set()
        while pending:
            if (item := pending.pop()) not in seen:
                seen.add(item)
                state, read, written = item
                for label in {"", text[read : read + 1]}:
                    pending += [(target, read + len(label), written + output) for target, output in arcs[state, label]]
        return {written for state, read, written in seen if read == len(text) and state in finals}

    return outputs


def random_model(seed=0, longest=4, spread=1.0, vocab=EOS + 1):
    """Every context has its own distribution. The end token is the last, and is certain after `longest` tokens."""

    @functools.cache
    def row(context):
        generator = random.Random(f"{seed} {context}")
        logits = np.array([generator.gauss(0, spread) for _ in range(vocab)])
        if len(context) >= longest:
            logits[:-1] = -np.inf
        return logits - np.logaddexp.reduce(logits)

    return lambda contexts: np.array([row(tuple(context)) for context in contexts])


def enumerate_outputs(model, lines, tokens=TOKENS):
    """The probability of each whole output, normalised over the accepted inputs."""
    inputs, pending = defaultdict(float), [([], 1.0)]
    while pending:
        context, weight = pending.pop()
        *probabilities, end = np.exp(model([context])[0])
        inputs[b"".join(tokens[token] for token in context).decode()] += weight * end
        pending += [([*context, token], weight * each) for token, each in enumerate(probabilities) if each]
    outputs, apply = defaultdict(float), outputs_of(lines)
    for text, weight in inputs.items():
        found = apply(text)
        assert len(found) <= 1
        for output in found:
            outputs[output.encode()] += weight
    return {output: weight / sum(outputs.values()) for output, weight in outputs.items()}


def next_masses(outputs, prefix):
    masses = np.zeros(257)
    for output, weight in outputs.items():
        if output.startswith(prefix):
            masses[256 if output == prefix else output[len(prefix)]] += weight
    return masses


def random_transducer(generator):
    """A function: one deterministic machine for inputs of even length and one for odd, with some paths doubled."""
    lines, spare = [(0, 100, "", ""), (0, 200, "", "")], iter(range(1000, 10_000))

    def add(source, target, label, output):
        # The arc is spread over a chain, which reads its label at a random place.
        for _ in range(generator.choice([1, 1, 2])):
            steps = [("", letter) for letter in output]
            steps.insert(generator.randint(0, len(steps)), (label, ""))
            states = [source, *(next(spare) for _ in steps[1:]), target]
            lines.extend((states[index], states[index + 1], *step) for index, step in enumerate(steps))

    def random_output():
        return "".join(generator.choices("xy", k=generator.choice([0, 1, 1, 2])))

    for wanted, first in enumerate((100, 200)):
        count, keep = generator.randint(1, 3), generator.choice([1, 1, 0.8])
        for state in range(count):
            for letter in "abc":
                if generator.random() < keep:
                    target, output = generator.randrange(count), random_output()
                    for parity in (0, 1):
                        add(first + 2 * state + parity, first + 2 * target + 1 - parity, letter, output)
            if state == 0 or generator.random() < keep:
                add(first + 2 * state + wanted, 1, "", random_output())
    return [*lines, 1]
