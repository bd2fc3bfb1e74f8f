"""Matches a phrase as people quote it, in whatever case, and across line breaks, Markdown and quotation marks.

A phrase is its words and its other symbols, in order. The database finds the rows that have those anywhere in their
JSON, and a regular expression then finds the phrase in their text.
"""

import re
import unicodedata
from functools import reduce
from itertools import pairwise
from operator import and_, or_
from typing import Any

import msgspec
from django.db.models import F, Lookup, Q

QUOTES = "\"'`“”„‘’‚«»‹›「」\N{MODIFIER LETTER APOSTROPHE}"  # noqa: RUF001
DASHES = "-\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{EN DASH}\N{EM DASH}"
IGNORED = r"\s" + re.escape(QUOTES + DASHES + "*_~#>|[]•…\\\N{SOFT HYPHEN}\N{ZERO WIDTH SPACE}")
GAP = rf"(?:\]\([^()\s]{{0,500}}\)|[{IGNORED}]|(?<=\s)\d{{1,3}}\.(?=\s))"  # a link's target, a mark, or a list's number
LONGEST_GAP = 60
UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # scripts in which a word may end at any character
TOKEN = re.compile(rf"[^\W{UNSPACED}{IGNORED}]+|[^{IGNORED}]")
ODD_CASES = {"Σ": "ς", "İ": "i"}  # which `lower` doesn't give
FILTERED_TOKENS = 4  # the longest, which the database looks for


class Phrase:
    """What the search box holds."""

    def __init__(self, typed: str) -> None:
        typed = unicodedata.normalize("NFC", typed)
        if typed[0] in QUOTES and typed[-1] in QUOTES:  # a quotation's last stop or comma is often the quoter's
            typed = typed[1:-1].strip(" .,") or typed
        found = list(TOKEN.finditer(typed)) or list(re.finditer(".+", typed, re.DOTALL))
        self._tokens = [token[0] for token in found]
        pattern = _any_spelling(self._tokens[0])
        for before, token in pairwise(found):
            apart = token.start() > before.end() and before[0][-1].isalnum() and token[0][0].isalnum()
            pattern += f"{GAP}{{{int(apart)},{LONGEST_GAP}}}{_any_spelling(token[0])}"
        self.search = re.compile(pattern).search

    def may_be_in(self, *columns: str) -> Q:
        """Returns a filter that every row passes which has the phrase in one of these JSON columns."""
        longest = sorted(dict.fromkeys(self._tokens), key=len, reverse=True)[:FILTERED_TOKENS]
        each = ([_has(name, form) for name in columns for form in _forms(token)] for token in longest)
        return reduce(and_, (reduce(or_, ways) for ways in each))


class _HasInAnyCase(Lookup):
    """`icontains` for letters outside ASCII, whose cases SQLite doesn't know, nor PostgreSQL in some locales."""

    prepare_rhs = False

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, _ = self.process_lhs(compiler, connection)
        return f"{column} ~ %s", [_any_case(self.rhs)]

    def as_sqlite(self, compiler: Any, connection: Any) -> Any:
        column, _ = self.process_lhs(compiler, connection)
        patterns = [f"*{first}{_any_case(self.rhs[1:])}*" for first in _cases(self.rhs[0])]  # "*[" would be slow
        return f"({' OR '.join([f'{column} GLOB %s'] * len(patterns))})", patterns


def _has(column: str, token: str) -> Q:
    if any(len(_cases(letter)) > 1 and not letter.isascii() for letter in token):
        return Q(_HasInAnyCase(F(column), token))
    return Q(**{f"{column}__icontains": msgspec.json.encode(token).decode()[1:-1]})


def _forms(token: str) -> list[str]:
    """Returns a token with its accents composed and not, and as capitals spell it, where ß is SS."""
    longer = [token.upper()] if len(token.upper()) > len(token) else []
    return list(dict.fromkeys([token, unicodedata.normalize("NFD", token), *longer]))


def _cases(letter: str) -> str:
    cases = {letter, letter.lower(), letter.upper(), letter.upper().lower(), *ODD_CASES.get(letter.upper(), "")}
    return "".join(sorted(case for case in cases if len(case) == 1))


def _any_case(letters: str) -> str:
    """Returns a pattern for a word that both GLOB and regular expressions read."""
    return "".join(f"[{cases}]" if len(cases := _cases(letter)) > 1 else letter for letter in letters)


def _any_spelling(token: str) -> str:
    forms = (_any_case(form) if form.upper() != form.lower() else re.escape(form) for form in _forms(token))
    return f"(?:{'|'.join(forms)})"
