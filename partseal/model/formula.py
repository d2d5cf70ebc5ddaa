"""Formulas over attributes: the one parser behind both the Rego and the ciphertext.

A formula is `name:value` atoms joined by AND and OR. There is no NOT, since a key cannot prove that it lacks an
attribute. Formulas are kept in a canonical form: flattened, sorted and without repeats.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Set
from functools import lru_cache
from typing import Literal, NamedTuple

from partseal.model.errors import InputError

MAX_LENGTH = 4096
MAX_LEAVES = 64
MAX_DEPTH = 8
MAX_SETS = 256

_BARE = r'[^\s()":]+'
_VALUE = r'[^\s()"]+'
_TOKEN = re.compile(
    rf'(?P<bracket>[()])|(?P<name>{_BARE})\s*:\s*(?:"(?P<quoted>(?:[^"\\]|\\["\\])*)"|(?P<value>{_VALUE}))'
    rf"|(?P<word>{_BARE})|(?P<stray>\S)"
)
_UNSEEN = frozenset({"Cc", "Cs", "Zl", "Zp"})


class FormulaError(InputError):
    """The text is not a formula. `offset` counts characters from its start."""

    def __init__(self, cause: str, offset: int = 0) -> None:
        super().__init__(cause)
        self.offset = offset


class Formula(NamedTuple):
    """An atom, or an AND or OR of two or more formulas. Build one with `parse`, `all_of` or `any_of`."""

    text: str
    operator: Literal["atom", "and", "or"]
    operands: tuple[Formula, ...] = ()
    attribute: str = ""

    def __str__(self) -> str:
        return self.text

    def satisfied_by(self, attributes: Set[str]) -> bool:
        if self.operator == "atom":
            return self.attribute in attributes
        combine = all if self.operator == "and" else any
        return combine(operand.satisfied_by(attributes) for operand in self.operands)

    def leaves(self) -> Iterator[str]:
        """Yield each atom's attribute, left to right, repeats included."""
        if self.operator == "atom":
            yield self.attribute
        for operand in self.operands:
            yield from operand.leaves()

    def conjuncts(self) -> tuple[Formula, ...]:
        return self.operands if self.operator == "and" else (self,)


@lru_cache(maxsize=1024)
def parse(text: str) -> Formula:
    """Return the canonical formula for `text`, or raise FormulaError."""
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"a formula may have at most {MAX_LENGTH} characters")
    tokens = [*_TOKEN.finditer(text)][::-1]
    formula = _either(tokens, 0, len(text))
    if tokens:
        cause = 'this ")" closes nothing' if tokens[-1][0] == ")" else "expected AND or OR; quote a value with spaces"
        raise FormulaError(cause, tokens[-1].start())
    if sum(1 for _ in formula.leaves()) > MAX_LEAVES:
        raise FormulaError(f"a formula may have at most {MAX_LEAVES} attributes")
    # Folding case can lengthen a letter, and the canonical text is what other nodes parse.
    if len(formula.text) > MAX_LENGTH:
        raise FormulaError(f"a formula may have at most {MAX_LENGTH} characters, also in its canonical spelling")
    return formula


def all_of(formulas: Iterable[Formula]) -> Formula:
    return _join("and", formulas)


def any_of(formulas: Iterable[Formula]) -> Formula:
    return _join("or", formulas)


@lru_cache(maxsize=8192)
def implies(strict: Formula, loose: Formula) -> bool:
    """Whether all who satisfy `strict` are sure to satisfy `loose`. It may miss a formula that was multiplied out."""
    if loose.operator == "and":
        return all(implies(strict, each) for each in loose.operands)
    if strict.operator == "or":
        return all(implies(each, loose) for each in strict.operands)
    return (
        strict == loose
        or any(implies(strict, each) for each in loose.operands)
        or any(implies(each, loose) for each in strict.operands)
    )


def simplified(formula: Formula) -> Formula:
    """Return a formula that means the same, without the operands that another makes needless."""
    if formula.operator == "atom":
        return formula
    joined = _join(formula.operator, map(simplified, formula.operands))
    if joined.operator != formula.operator:
        return joined
    kept = [*joined.operands]
    # The longest goes first, so that of two that mean the same the shorter stays.
    for operand in sorted(kept, key=lambda each: -len(each.text)):
        if others := [each for each in kept if each is not operand]:
            rest = _join(formula.operator, others)
            if implies(rest, operand) if formula.operator == "and" else implies(operand, rest):
                kept = others
    return _join(formula.operator, kept)


def least_sets(formulas: Iterable[Formula], *, every: bool = True) -> list[frozenset[str]] | None:
    """Return sets of attributes that satisfy the formulas, every least one among them; None if there are too many."""
    sets = [frozenset[str]()] if every else []
    for formula in formulas:
        inner: list[frozenset[str]] | None = [frozenset({formula.attribute})]
        if formula.operator != "atom":
            inner = least_sets(formula.operands, every=formula.operator == "and")
        if inner is None:
            return None
        sets = list(dict.fromkeys([one | other for one in sets for other in inner] if every else sets + inner))
        if len(sets) > MAX_SETS:
            return None
    return sets


def fold(text: str) -> str:
    """Return the form in which names and values are compared: NFC, without letter case."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())


def atom(name: str, value: str) -> Formula:
    """Return the formula for one attribute. Its `attribute` is the `name:value` string that principals hold."""
    name, value = fold(name.strip()), fold(value.strip())
    if not re.fullmatch(_BARE, name):
        raise FormulaError("an attribute's name cannot be empty, or hold a space, bracket, colon or quote")
    if not value:
        raise FormulaError("an attribute's value cannot be empty")
    if any(unicodedata.category(character) in _UNSEEN for character in name + value):
        raise FormulaError("an attribute cannot hold a control character")
    spelt = value if re.fullmatch(_VALUE, value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return Formula(f"{name}:{spelt}", "atom", attribute=f"{name}:{value}")


def _join(operator: Literal["and", "or"], formulas: Iterable[Formula]) -> Formula:
    flat = {each for formula in formulas for each in (formula.operands if formula.operator == operator else (formula,))}
    operands = tuple(sorted(flat, key=str))
    if not operands:
        raise FormulaError("a formula needs at least one attribute")
    if len(operands) == 1:
        return operands[0]
    spelt = (f"({each})" if each.operator == "or" else each.text for each in operands)
    return Formula(f" {operator.upper()} ".join(spelt), operator, operands)


def _either(tokens: list[re.Match[str]], depth: int, end: int) -> Formula:
    alternatives = [[_term(tokens, depth, end)]]
    while tokens and (word := (tokens[-1]["word"] or "").lower()) in ("and", "or"):
        tokens.pop()
        if word == "or":
            alternatives.append([])
        alternatives[-1].append(_term(tokens, depth, end))
    return any_of(map(all_of, alternatives))


def _term(tokens: list[re.Match[str]], depth: int, end: int) -> Formula:
    if not tokens:
        raise FormulaError("the formula ends where name:value was expected", end)
    token = tokens.pop()
    if token[0] == "(":
        if depth == MAX_DEPTH:
            raise FormulaError(f"brackets may nest at most {MAX_DEPTH} deep", token.start())
        inner = _either(tokens, depth + 1, end)
        if not tokens or tokens.pop()[0] != ")":
            raise FormulaError('this "(" is never closed, or AND or OR is missing inside it', token.start())
        return inner
    if token["name"] is None:
        if token[0].lower() == "not":
            raise FormulaError("there is no NOT, since a key cannot prove that it lacks an attribute", token.start())
        raise FormulaError("expected name:value, such as role:billing", token.start())
    if token["name"].lower() in ("and", "or"):
        raise FormulaError("AND and OR cannot be an attribute's name", token.start())
    if (token["value"] or "").lower() in ("and", "or") and token[0][-len(token["value"]) - 1].isspace():
        raise FormulaError("this attribute has no value", token.start())
    value = token["value"] or re.sub(r"\\(.)", r"\1", token["quoted"])
    try:
        return atom(token["name"], value)
    except FormulaError as error:
        raise FormulaError(str(error), token.start()) from None
