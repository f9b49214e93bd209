"""The strings and the numbers of one case of a schema."""

from __future__ import annotations

import functools
import itertools
import math
from fractions import Fraction

from . import dfa, json_text, numbers, regex
from .dfa import Dfa
from .formats import FORMATS, WIDER_FORMATS
from .logic import Case, NoValue
from .numbers import Bound


def string(case: Case) -> Dfa:
    inside = [regex.json_string(pattern) for pattern in case.each("pattern")]
    refused = [regex.json_string(pattern, False) for pattern in case.each("notPattern")]
    refused += [dfa.texts(json_text.spell(each)[1:-1] for each in values) for values in case.each("notEnum")]
    if refused:
        inside.append(functools.reduce(dfa.subtract, refused, regex.json_string("")))
    for table in (FORMATS, FORMATS | WIDER_FORMATS) if inside else (FORMATS,):
        formats = [regex.json_string(f"^({table[name]})$") for name in case.each("format")]
        if not (strings := json_text.quoted((*inside, *formats), *case.sizes("string"))).empty:
            return strings
    given = [f"{keyword} {each!r:.80}" for keyword in ("pattern", "format") for each in case.each(keyword)]
    lengths = [keyword for keyword in ("minLength", "maxLength") if case.each(keyword)]
    within = f" within {' and '.join(lengths)}" if lengths else ""
    raise NoValue(f"no match of the {' and '.join(given) or 'keyword not'} was found{within}", certain=False)


def number(case: Case) -> Dfa:
    lower, upper = (
        (*map(Bound, case.each(end.lower())), *(Bound(each, True) for each in case.each(f"exclusive{end}")))
        for end in ("Minimum", "Maximum")
    )
    whole = any("number" not in names for names in case.each("type"))
    divisors = [numbers.exact(each) for each in case.each("multipleOf")]
    divisor = None
    if divisors:
        divisor = Fraction(
            math.lcm(*(each.numerator for each in divisors)),
            1 if whole else math.gcd(*(each.denominator for each in divisors)),
        )
    holes = [(Bound(each, True),) for each in sorted(set(itertools.chain(*case.each("notEnum"))))]
    found = dfa.union(
        numbers.numbers(lower + low, upper + high, whole, divisor) for low, high in itertools.pairwise([(), *holes, ()])
    )
    if case.each("notWhole"):
        found = dfa.intersect(found, numbers.fractions())
    for each in case.each("notMultipleOf"):
        multiples = numbers.multiples(numbers.exact(each))
        found = dfa.subtract(dfa.intersect(found, numbers.precise()), multiples or found)
    if found.empty:
        keywords = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
        given = " and ".join(keyword for keyword in keywords if case.each(keyword)) or "the keyword not"
        raise NoValue(f"no {'integer' if whole else 'number'} fits {given}", certain=whole and not case.each("not"))
    return found
