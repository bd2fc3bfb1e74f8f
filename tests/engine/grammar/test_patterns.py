import random
import re
from itertools import product

import pytest

from engine.grammar.rewriting.patterns import plain_patterns
from engine.grammar.rewriting.regex_syntax import UnsupportedPattern


def matches(patterns, text):
    spelled = (re.sub(r"\\x\{(\w+)\}", lambda code: f"\\U{int(code[1], 16):08x}", pattern) for pattern in patterns)
    return all(re.search(pattern, text) for pattern in spelled)


def random_pattern(chooser, depth=0):
    def item():
        kind = chooser.randrange(10 if depth < 2 else 6)
        if kind == 5:
            return chooser.choice(["^", "$", r"\b", "(?<=a)", "(?<!-)", "(?<!ab)", "(?!-)"])
        if kind > 7:
            return f"(?{'=!'[kind - 8]}{random_pattern(chooser, depth + 1)})"
        inner = f"({random_pattern(chooser, depth + 1)})" if kind > 5 else ["a", "b", "-", ".", "[a-]"][kind]
        return inner + chooser.choice(["", "", "*", "+", "?", "{1,2}", "*?"])

    return "|".join("".join(item() for _ in range(chooser.randint(1, 3))) for _ in range(chooser.choice([1, 1, 2])))


def test_an_anchored_pattern_keeps_its_meaning_and_no_other_gains_a_text():
    texts = ["".join(letters) for size in range(5) for letters in product("ab-", repeat=size)]
    chooser = random.Random(0)
    for _ in range(120):
        anchored = chooser.random() < 0.5
        pattern = f"^(?:{random_pattern(chooser)})$" if anchored else random_pattern(chooser)
        plain = plain_patterns(pattern)
        assert not re.search(r"\(\?[=!<]|\\b", "".join(plain))
        found, expected = ({text for text in texts if matches(one, text)} for one in (plain, [pattern]))
        assert found == expected if anchored else found <= expected, pattern


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{8,64}$", "Passw0rds", "Passwords"),
        (
            r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
            "a.b@c.de",
            "a..b@c.de",
        ),
        (r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)", "123.45", "-."),
        (
            r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
            "P1DT2H",
            "P1DT",
        ),
        (r"^((?!-)[A-Za-z0-9-]{1,63}(?<!-)\.)+[A-Za-z]{2,6}$", "a-b.c.org", "a-.org"),
        (r"^(?<year>\d{4})[\w-.]\/[^]{[a[]}\u00e9$", "2024-/\n{[}é", "2024,/\n{[}é"),
        (r"\bcat\b", "a cat.", "cats"),
    ],
)
def test_patterns_as_libraries_write_them(pattern, good, bad):
    assert matches(plain_patterns(pattern), good) and not matches(plain_patterns(pattern), bad)


@pytest.mark.parametrize(
    "pattern", [r"(a)\1", "(a", "a)", "[a", "[b-a]", "(" * 100, r"^(a(?!.{20}a)|b)*$", r"^a(?!b).{999999}"]
)
def test_a_pattern_that_is_not_regular_or_too_complex_is_refused(pattern):
    with pytest.raises(UnsupportedPattern):
        plain_patterns(pattern)
