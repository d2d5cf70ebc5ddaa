"""A team's own Rego, held to the forms that the embedded engine and OPA answer alike.

A module can only add denials, because the library reads nothing of it but `deny`, and it lives in a package of its
own. The grammar here lists the forms, and `team_types` what may stand in them. This is a guard against mistakes by
people who may already change the policy; it is not a sandbox, and a module can still be slow.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from partseal.model.errors import from_extra
from partseal.policy.document import decode, shown
from partseal.policy.source import Problem, Problems
from partseal.policy.team_types import NOT_NULL, check

if TYPE_CHECKING:
    from lark import Lark

MAX_DEPTH = 24
MAX_TOKENS = 20_000

_GRAMMAR = r"""
start: "package" NAME FIELD FIELD _END ("import" "rego.v1" _END)? (_rule _END)*
_rule: default | member | value
default: "default" NAME _IS _primary
member: NAME "contains" expression [body]
value: NAME [parameters] branch (_ELSE branch)*
parameters: _CALL _listed{NAME} ")"
branch: _IS expression [body] | body -> flag
body: _IF_BLOCK _statement ((_END | ";") _statement)* "}" | "if" _statement
_statement: some | assignment | negation | expression
some: "some" NAME ["," NAME] "in" sum
assignment: NAME ":=" expression
negation: "not" expression
?expression: sum | sum COMPARED sum -> comparison | sum "in" sum -> membership
?sum: product | sum (PLUS | MINUS) product -> operation
?product: _primary | product (TIMES | BOTH) _primary -> operation
_primary: _referable | string | number | constant | array | set | object | "(" expression ")"
_referable: name | call | field | index
name: NAME
call: (name | field) _CALL _listed{expression}? ")"
field: _referable FIELD
index: _referable _INDEX expression "]"
string: STRING
number: NUMBER
!constant: "true" | "false" | "null"
array: "[" _listed{expression}? "]"
set: "{" _listed{expression} "}"
object: "{" _listed{pair}? "}"
pair: string ":" expression
_listed{each}: each ("," each)* ","?

NAME: /[A-Za-z_][A-Za-z0-9_]*/
FIELD: /(?<!\s)\.[A-Za-z_][A-Za-z0-9_]*/
STRING: /"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"|`[^`\r]*`/
NUMBER: /-?(0|[1-9][0-9]{0,8})(?![\w.])/
COMPARED: /[=!<>]=|[<>]/
PLUS: "+"
MINUS: "-"
TIMES: "*"
BOTH: "&"
_IS: /:?=(?!=)/
_CALL.2: /(?<=\w)\(/
_INDEX.2: /(?<=[\w)\]])\[/
_IF_BLOCK.2: /if\s*\{/
_ELSE.3: /\s*else\b/
_END.2: /[ \t\r]*\n(?!\s*[\]),}])\s*/
%ignore /[ \t\r\n]+/
"""
_TOKEN = re.compile(
    r'(?P<skip>\s+|#[^\n]*)|(?P<string>"(?:[^"\\\n]|\\.)*"|`[^`]*`)|(?P<number>[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)'
    r"|(?P<name>[A-Za-z_][A-Za-z0-9_]*(?:\.[A-Za-z_][A-Za-z0-9_]*)*)|(?P<sign>.)",
    re.DOTALL,
)
_PACKAGE = re.compile(r"partseal\.teams\.([a-z][a-z0-9_]{0,63})")
_BARRED = {
    **dict.fromkeys(("data", "with", "as"), "a team's rule sees the input and nothing else"),
    **dict.fromkeys(("|", "every"), "the embedded engine gets some uses of it wrong; use `some`"),
    **dict.fromkeys(("/", "%"), "numbers are whole, and take only +, - and *"),
    **dict.fromkeys(("$", "."), "write plain names and calls"),
}


class TeamModule(NamedTuple):
    team: str
    text: str
    name: str  # what to call the file in errors
    rules: tuple[tuple[str, str], ...]  # each rule's name, and its form without comments or layout


def read_team_module(content: bytes, name: str) -> TeamModule:
    """Return the module, or raise one InputError that lists what it may not do."""
    text = decode(content, name)

    def refusal(*found: tuple[int, str, str | None]) -> Problems:
        places = [(text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at), *said) for at, *said in found[:100]]
        return Problems([Problem(name, *each) for each in places])  # type: ignore[arg-type]

    tokens = [token for token in _TOKEN.finditer(text) if not token["skip"]]
    package = len(tokens) > 1 and tokens[0][0] == "package" and _PACKAGE.fullmatch(tokens[1][0])
    if not package:
        raise refusal((0, 'the file must start with "package partseal.teams.NAME"', None))
    if len(tokens) > MAX_TOKENS:
        raise refusal((0, f"a module may have at most {MAX_TOKENS:,} words and signs", None))
    if barred := [*_barred(tokens)]:
        raise refusal(*barred)
    rules = _rules(text, refusal)
    try:
        if found := check(rules).faults:
            raise refusal(*found)
        return TeamModule(package[1], text, name, tuple((str(rule.children[0]), repr(rule)) for rule in rules))
    except RecursionError:
        raise refusal((0, "a rule is too long, or rules refer to one another too deeply", None)) from None


def for_regopy(text: str) -> str:
    """Return a module that means the same, written round two faults of the embedded engine.

    It may try a condition before the one that guards it, so a guarded value is made undefined where it is null. And it
    takes the sign in `n-1` for part of the number.
    """
    rules = _parse(text)
    added = [each for start, end in check(rules).guarded for each in ((start, f"{NOT_NULL}("), (end, ")"))]
    added += [(each.children[1].end_pos, " ") for rule in rules for each in rule.find_data("operation")]
    for at, addition in sorted(added, reverse=True):
        text = text[:at] + addition + text[at:]
    return f"{text}\n{NOT_NULL}(value) := value if value != null\n"


def moved(text: str, root: str) -> str:
    """Return a module with its package, and its references to the others, under `root` instead of `partseal`."""

    def move(token: re.Match[str]) -> str:
        return re.sub(r"^(data\.)?partseal(?=\.)", rf"\g<1>{root}", token[0]) if token["name"] else token[0]

    return _TOKEN.sub(move, text)


def without_comments(text: str, spelt: Callable[[str], str] = str) -> str:
    """Return the text with spaces for its comments, and with each string as `spelt` writes it."""

    def rewritten(token: re.Match[str]) -> str:
        return spelt(token[0]) if token["string"] else " " * len(token[0]) if token[0][0] == "#" else token[0]

    return _TOKEN.sub(rewritten, text)


def _barred(tokens: list[re.Match[str]]) -> Iterator[tuple[int, str, None]]:
    depth, before, end = 0, "", 0
    for token in tokens:
        word = token[0].partition(".")[0] or token[0]
        depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        if depth > MAX_DEPTH:
            yield token.start(), f"brackets may nest at most {MAX_DEPTH} deep", None
            return
        if word in _BARRED and not (word == "." and before in ("]", ")")):
            yield token.start(), f'"{word}" is not allowed: {_BARRED[word]}', None
        elif token["number"] and not re.fullmatch("0|[1-9][0-9]{0,8}", token[0]):
            yield token.start(), "a number must be whole, with at most 9 digits and no leading zero", None
        elif (
            word in "([-"
            and re.search(r"[\w\"`)\]}]$", before)
            and before != "if"
            and "\n" in token.string[end : token.start()]
        ):
            yield token.start(), f'a line cannot start with "{word}", which may go on from the line before', None
        before, end = word, token.end()


def _rules(text: str, refusal: Callable[[tuple[int, str, None]], Problems]) -> list[Any]:
    with from_extra("a policy with Rego of its own", "custom-rego"):
        from lark import UnexpectedInput

    try:
        return _parse(text)
    except UnexpectedInput as error:
        at = error.pos_in_stream or 0
        word = next((token[0] for token in _TOKEN.finditer(text, at) if not token["skip"]), "")
        if getattr(error, "token", None) == "" or not word:
            raise refusal((len(text.rstrip()), "the file ends in the middle of a rule", None)) from None
        hint = {"=": "compare with ==, and bind with :=", "(": "write plain names and calls"}.get(
            word[0] * (text[at : at + 2] != "==")
        )
        hint = hint or 'the manual lists the forms under "Your own Rego"'
        what = "a line break" if text[at] in " \t\r\n" else f'"{shown(word)}"'
        if not text[at].isascii():
            what, hint = f"the character {unicodedata.name(text[at], 'here')}", "outside a string, write plain ASCII"
        raise refusal((at, f"{what} cannot stand here: {hint}", None)) from None


def _parse(text: str) -> list[Any]:
    return _parser().parse(without_comments(text) + "\n").children[3:]


@cache
def _parser() -> Lark:
    from lark import Lark

    return Lark(_GRAMMAR, parser="lalr", propagate_positions=True)
