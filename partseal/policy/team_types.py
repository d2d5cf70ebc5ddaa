"""The types of a team's Rego. The two engines part where a value is undefined, null or of another type than expected.

So every value must have one known type, and nothing that may be undefined or fail may stand where that would show.
tests/policy/test_team_agreement.py holds what is accepted here to one answer on both engines.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from partseal.policy.document import shown
from partseal.policy.source import closest

RULE_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")
NOT_NULL = "partseal_not_null"

_Node = Any  # a lark Tree or Token


class Type(NamedTuple):
    kind: str  # "any" is an item of an empty collection, or an argument of a function that nobody calls
    item: Type | None = None
    fields: tuple[tuple[str, Type], ...] | None = None  # of an object whose keys are known
    nullable: bool = False
    absent: bool = False  # it may be undefined
    written: bool = False  # an array that was written out, whose length OPA knows when it compiles

    def __str__(self) -> str:
        return self.kind + (f" of {self.item}" if self.item else "")


def _object(**fields: Type) -> Type:
    return Type("object", fields=tuple(fields.items()))


ANY, NULL, TEXT, NUMBER, FLAG = map(Type, ("any", "null", "string", "number", "boolean"))
_TEXTS, _OPAQUE = Type("array", TEXT), Type("array", Type("formula"))
_PRINCIPAL = _object(attributes=_TEXTS, known=FLAG)
_INPUT = _object(
    **dict.fromkeys(("blocked", "echo", "forwarded", "oversize"), FLAG),
    **dict.fromkeys(("purpose", "urgency"), TEXT._replace(nullable=True)),
    sender=_PRINCIPAL,
    recipient=_PRINCIPAL,
    nodes=Type("array", _PRINCIPAL),
    transform=_object(operation=TEXT, produces=_TEXTS, took=_TEXTS)._replace(nullable=True),
    label=_object(
        **dict.fromkeys(("compliance", "declarations", "filters", "undeclared"), _TEXTS),
        **dict.fromkeys(("end_to_end", "every_access", "no_cache", "own_readers", "sealed", "signed"), FLAG),
        **dict.fromkeys(("nodes", "readers", "senders"), _OPAQUE),
        confidentiality=TEXT,
        purposes=_TEXTS._replace(nullable=True),
        regions=Type("object", _OPAQUE),
    ),
)
_TESTS = {f"is_{kind}": ("any",) for kind in ("array", "boolean", "null", "number", "object", "set", "string")}
# The kinds that each argument may have. `sprintf`, `regex.*`, `lower`, `min` and `sort` are pure too, but they differ.
BUILT_INS: dict[str, tuple[str, ...]] = {
    **_TESTS,
    **dict.fromkeys(("contains", "endswith", "split", "startswith", "trim_prefix", "trim_suffix"), ("string",) * 2),
    **dict.fromkeys(("intersection", "union"), ("set",)),
    "abs": ("number",),
    "array.concat": ("array", "array"),
    "array.reverse": ("array",),
    "array.slice": ("array", "number", "number"),
    "concat": ("string", "array"),
    "count": ("array or set or object or string",),
    "object.get": ("object", "string", "any"),
    "object.keys": ("object",),
    "set": (),
    "sum": ("array or set",),
}
_KEYWORDS = {"contains", "default", "else", "false", "if", "import", "in", "input", "not", "null", "package", "some"}
_KEYWORDS |= {"true", "array", "object", "partseal", NOT_NULL}
# A function of a team's under one of these names could be taken for the built-in.
_OTHER_BUILT_INS = frozenset(
    """all and any assign cast_array cast_boolean cast_null cast_object cast_set cast_string ceil div eq equal floor
    format_int gt gte indexof indexof_n lower lt lte max min minus mul neq or plus print product re_match rem replace
    round set_diff sort sprintf substring to_number trace trim trim_left trim_right trim_space type_name upper
    walk""".split()  # noqa: SIM905
)
_DENY = 'deny contains "team.rule-name" if { ... }'
_SCALARS = ("any", "null", "string", "number", "boolean")


class _Refused(Exception):
    def __init__(self, node: _Node, cause: str, suggestion: str | None = None) -> None:
        self.finding = (node if isinstance(node, str) else node.meta).start_pos, cause, suggestion  # type: ignore[union-attr]


class Checked(NamedTuple):
    faults: list[tuple[int, str, str | None]]  # the place, cause and suggested spelling of each rule's first
    guarded: set[tuple[int, int]]  # where a value stands that only an earlier condition keeps from being null


def check(rules: Sequence[_Node]) -> Checked:
    module, found = _Module(rules), []
    for name, definitions in module.rules.items():
        for rule in definitions:
            try:
                module.definition(rule, [ANY] * len(_parameters(rule)))
                module.rule(rule.children[0], [ANY] * len(_parameters(rule)))
                if name == "deny" and rule.data != "member":
                    raise _Refused(rule, f"write the rule as: {_DENY}")
            except _Refused as refused:
                found.append(refused.finding)
    if "deny" not in module.rules:
        found.append((0, f"there is no rule of the form: {_DENY}", None))
    return Checked(list(dict.fromkeys(found)), module.guarded)


def text_of(literal: str) -> str:
    return literal[1:-1] if literal[0] == "`" else str(json.loads(literal))


def _parameters(rule: _Node) -> list[_Node]:
    return list(rule.children[1].children) if rule.data == "value" and rule.children[1] else []


def _join(node: _Node, types: Iterable[Type]) -> Type:
    """Return the one type that all of these have."""

    def both(one: Type, other: Type) -> Type:
        if one.kind == "any" or (one.kind == "null" and other.kind != "any"):
            one, other = other, one
        if other.kind in ("any", "null"):
            return one._replace(nullable=one.nullable or other.kind == "null")
        ours, theirs = dict(one.fields or ()), dict(other.fields or ())
        if (one.kind, ours.keys(), bool(one.item)) != (other.kind, theirs.keys(), bool(other.item)):
            raise _Refused(node, f"these must be of one type, and they are {one} and {other}")
        fields = one.fields and tuple((key, both(each, theirs[key])) for key, each in ours.items())
        item = one.item and other.item and both(one.item, other.item)
        return Type(one.kind, item, fields, one.nullable or other.nullable, written=one.written or other.written)

    return reduce(both, types, ANY)._replace(absent=False)


def _item(node: _Node, of: Type) -> Type:
    if of.kind not in ("array", "set", "object", "any"):
        raise _Refused(node, f"expected an array, a set or an object, not {of}")
    return of.item or _join(node, dict(of.fields or ()).values())


def _path(node: _Node) -> str:
    """Return a reference as it is written, or "" for anything else."""
    if node.data == "name":
        return str(node.children[0])
    if node.data not in ("field", "index") or not (base := _path(node.children[0])):
        return ""
    key = node.children[1]
    if node.data == "field":
        return f"{base}{key}"
    return f"{base}[{key.children[0]}]" if key.data in ("string", "number") else ""


def _keys(node: _Node) -> list[_Node]:
    """Return the indexes along one reference."""
    if node.data not in ("field", "index"):
        return []
    return _keys(node.children[0]) + ([node.children[1]] if node.data == "index" else [])


def _null(node: _Node) -> _Refused:
    advice = f"put `{path} != null` on a line before" if (path := _path(node)) else "bind it, and compare it with null"
    return _Refused(node, f"{path or 'this'} may be null here; {advice}")


class _Module:
    def __init__(self, rules: Sequence[_Node]) -> None:
        self.rules: dict[str, list[_Node]] = {}
        for rule in rules:
            self.rules.setdefault(str(rule.children[0]), []).append(rule)
        self._types: dict[tuple[str, tuple[Type, ...]], Type] = {}
        self._open: set[str] = set()
        self.guarded: set[tuple[int, int]] = set()

    def rule(self, name: _Node, arguments: Sequence[Type]) -> Type:
        """Return the type of a rule's value, or of a function's for these arguments."""
        key, rules = (str(name), tuple(arguments)), self.rules[name]
        if key in self._types:
            return self._types[key]
        if name in self._open:
            raise _Refused(name, f'"{name}" refers to itself')
        if any(len(_parameters(rule)) != len(arguments) for rule in rules):
            raise _Refused(name, f'"{name}" is not defined with {len(arguments)} arguments everywhere')
        defaults, others = ([rule for rule in rules if (rule.data == "default") == side] for side in (True, False))
        if len(defaults) > 1 or len({rule.data == "member" for rule in rules}) > 1:
            raise _Refused(name, f'"{name}" is defined in ways that do not go together')
        results = [_result(each) for rule in others if rule.data == "value" for each in rule.children[2:]]
        if len(others) > 1 and results and (len(set(results)) > 1 or None in results):
            raise _Refused(name, f'"{name}" could have two values at once; write one rule, with `else`')
        self._open.add(name)
        try:
            types = [self.definition(rule, arguments) for rule in rules]
        finally:
            self._open.remove(name)
        self._types[key] = _join(name, types)._replace(absent=all(each.absent for each in types))
        return self._types[key]

    def definition(self, rule: _Node, arguments: Sequence[Type]) -> Type:
        name, *rest = rule.children
        if name in _KEYWORDS | BUILT_INS.keys() | {"_"} or (arguments and name in _OTHER_BUILT_INS):
            raise _Refused(name, f'"{name}" is not allowed as a name, since Rego has it already')
        if rule.data == "default":
            if any(
                each.data in ("name", "call", "operation", "comparison", "membership") for each in rule.iter_subtrees()
            ):
                raise _Refused(rule, "a default must be a constant")
            return _Body(self, [], []).type(rest[0])
        if rule.data == "member":
            body = _Body(self, [], []).run(rest[1], denial=name == "deny")
            item = body.head(rest[0])
            if name == "deny" and rest[0].data == "string" and not RULE_NAME.fullmatch(text_of(rest[0].children[0])):
                raise _Refused(rest[0], "a rule's name is up to 64 lower-case letters, digits, dots and dashes")
            if name == "deny" and item.kind != "string":
                raise _Refused(rest[0], f"a denial's name is a string, not {item}")
            return Type("set", item._replace(absent=False))
        types = []
        for branch in rest[1:]:
            value, condition = branch.children if branch.data == "branch" else (None, branch.children[0])
            if value is None and branch is not rest[1]:
                raise _Refused(branch, "give `else` a value, as in: else := true if ...")
            if condition is None and branch is not rest[-1]:
                raise _Refused(branch, "only the last value of a rule can do without `if`")
            body = _Body(self, _parameters(rule), arguments).run(condition)
            found = body.head(value) if value else FLAG
            if body.iterates and _result(branch) is None:
                raise _Refused(branch, f'"{name}" could have two values at once; collect them with `contains`')
            types.append(found._replace(absent=found.absent or condition is not None))
        return _join(rule, types)._replace(absent=types[-1].absent)


def _result(branch: _Node) -> str | None:
    """Return the constant that a branch gives, if it gives one."""
    if branch.data == "flag":
        return "true"
    value = branch.children[0]
    return str(value.children[0]) if value.data in ("string", "number", "constant") else None


class _Body:
    """One rule's conditions, read in order. An earlier one can show that a value is not null."""

    def __init__(self, module: _Module, parameters: Sequence[_Node], arguments: Sequence[Type]) -> None:
        self._module = module
        self._variables: dict[str, Type] = {}
        self._defined: set[str] = set()
        self._not_null: set[str] = set()
        self._negated = self._may_fail = False
        self._wildcards: list[_Node] = []  # the indexes that may be `_`: those of one reference in this condition
        self._risks: dict[str, _Node] = {}  # what may be null, and what may be undefined, in this condition
        self._untyped = {"input", *parameters}
        self.iterates = False
        for parameter, argument in zip(parameters, arguments, strict=True):
            self._bind(parameter, argument)

    def run(self, body: _Node | None, *, denial: bool = False) -> _Body:
        for statement in body.children if body else ():
            # A null makes a built-in fail, which refuses the part. But OPA skips a rule when it sees that a later
            # condition is false, and works out other rules only on demand, and regopy moves conditions out of a loop.
            # So both fail alike only at the end of a denial that has no loop.
            self._may_fail = denial and statement is body.children[-1]  # type: ignore[union-attr]
            self._statement(statement)
        self._may_fail = False
        return self

    def head(self, node: _Node) -> Type:
        self._wildcards = []
        return self.type(node)

    def type(self, node: _Node, *, whole: bool = True) -> Type:
        found: Type = getattr(self, f"_{node.data}")(node, *node.children)
        if path := _path(node):
            if found.nullable and path in self._not_null:
                found = found._replace(nullable=False)
                self._module.guarded.update([(node.meta.start_pos, node.meta.end_pos)] * whole)
            found = found._replace(absent=found.absent and path not in self._defined)
            if not self._negated:
                self._defined.add(path)
        return found

    def _statement(self, node: _Node) -> None:
        first, last = (node.children or [node])[0], (node.children or [node])[-1]
        sides = {"assignment": [last], "some": [last], "comparison": [first, last]}.get(node.data, [node])
        iterating = (keys for keys in map(_keys, sides) if "_" in map(_path, keys))
        self._wildcards, self._risks = next(iterating, []), {}
        if node.data == "some":
            of = self.type(last)
            item, self.iterates = _item(last, of), True
            if node.children[1]:
                self._bind(first, {"array": NUMBER, "object": TEXT}.get(of.kind, item))
            self._bind(node.children[1] or first, item)
        elif node.data == "assignment":
            self._bind(first, self.type(last))
        else:
            self._negated = node.data == "negation"
            condition = first if self._negated else node
            self.type(condition)
            self._not_null.update(map(_path, self._shown_not_null(condition)))
            self._negated = False
        if "null" in self._risks and (self.iterates or "undefined" in self._risks):
            raise _null(self._risks["null"])

    def _shown_not_null(self, node: _Node) -> list[_Node]:
        if node.data == "call" and (name := _path(node.children[0])) in _TESTS:
            return node.children[1:] if (name == "is_null") == self._negated else []
        if node.data == "comparison":
            left, sign, right = node.children
            equal = (sign == "==") != self._negated
            pairs = ((left, right), (right, left)) if sign in ("==", "!=") else ()
            return [one for one, other in pairs if (other.data == "string" if equal else other.children == ["null"])]
        return []

    def _bind(self, name: _Node, found: Type) -> None:
        if name in _KEYWORDS | BUILT_INS.keys() or name in self._variables or name in self._module.rules:
            raise _Refused(name, f'"{name}" is already in use; give the variable another name')
        if name != "_":
            self._variables[str(name)] = found._replace(absent=False)

    def _operand(self, node: _Node, kinds: str = "any", *, plain: bool = False, whole: bool = True) -> Type:
        if node.data in ("comparison", "membership"):
            raise _Refused(node, "a comparison cannot stand inside another expression; bind it first, with :=")
        found, called = self.type(node, whole=whole), _path(node) or "this"
        if found.absent and self._negated and not (plain and _path(node)):
            raise _Refused(
                node,
                f"{called} may be undefined, and `not` then has no one meaning; first make sure of it on a line of "
                "its own, as with `input.transform != null`, or bind it with :=",
            )
        if kinds != "any" and found.kind not in ("any", *kinds.split(" or ")):
            raise _Refused(node, f"expected {kinds}, not {found}")
        if kinds != "any" and found.nullable:
            if not (self._may_fail and _path(node) and found.kind == "string"):
                raise _null(node)
            self._risks["null"] = node
        if found.absent:
            self._risks["undefined"] = node
        return found

    def _made(self, made: Type, *operands: Type) -> Type:
        return made._replace(absent=made.absent or any(each.absent for each in operands))

    def _string(self, node: _Node, literal: _Node) -> Type:
        if re.search("[\ud800-\udfff]", text_of(literal)):
            raise _Refused(node, "this string has half of a surrogate pair")
        return TEXT

    def _number(self, node: _Node, literal: _Node) -> Type:
        if literal == "-0":
            raise _Refused(node, "write 0")
        return NUMBER

    def _constant(self, _: _Node, word: _Node) -> Type:
        return NULL if word == "null" else FLAG

    def _name(self, _: _Node, name: _Node) -> Type:
        if name == "input" or name in self._variables:
            return self._variables.get(name, _INPUT)
        if name not in self._module.rules:
            meant = closest(name, [*self._variables, *self._module.rules, "input"])
            raise _Refused(name, f'"{shown(name)}" is not defined; bind a variable with := or `some ... in`', meant)
        return self._module.rule(name, [])

    def _field(self, node: _Node, base: _Node, field: _Node) -> Type:
        if field[1:] in _KEYWORDS:
            raise _Refused(field, f'write this key as ["{field[1:]}"]')
        return self._keyed(node, self._base(base), field[1:])

    def _base(self, base: _Node) -> Type:
        if base.data == "call" and len(base.children) == 1:
            raise _Refused(base, "an empty set has no items")
        found = self._operand(base, plain=True, whole=False)
        if not self._negated:
            self._not_null.add(_path(base))
        return found._replace(absent=found.absent or found.nullable)

    def _keyed(self, node: _Node, of: Type, key: str) -> Type:
        if of.kind == "any" or (of.kind == "object" and of.item):
            return (of.item or ANY)._replace(absent=True)
        # A misspelt field is undefined, so the rule would silently never deny.
        if key not in (fields := dict(of.fields or ())):
            raise _Refused(node, f'{_path(node.children[0]) or of} has no "{shown(key)}"', closest(key, fields))
        return self._made(fields[key], of)

    def _index(self, node: _Node, base: _Node, key: _Node) -> Type:
        of = self._base(base)
        if key.data == "string" and of.kind == "object":
            return self._keyed(node, of, text_of(key.children[0]))
        item = _item(base, of)
        if _path(key) == "_":
            if not any(key is each for each in self._wildcards):
                raise _Refused(key, '"_" cannot stand here; bind the item first, with `some ... in`')
            self.iterates = True
        elif key.data == "number" and int(key.children[0]) < 0:
            raise _Refused(key, "an index counts from 0")
        elif of.written:
            raise _Refused(node, "an array that is written out cannot be indexed; use an object")
        elif (given := self._operand(key)).nullable or given.kind not in ("any", "string", "number"):
            raise _Refused(key, "an index must be a string or a number, and never null")
        else:
            _join(key, [given, {"array": NUMBER, "object": TEXT}.get(of.kind, item)])
        return item._replace(absent=True)

    def _array(self, node: _Node, *items: _Node) -> Type:
        types = [self._operand(each) for each in items]
        return self._made(Type(node.data, _join(node, types), written=node.data == "array"), *types)

    _set = _array

    def _object(self, node: _Node, *pairs: _Node) -> Type:
        for pair in pairs:
            self.type(pair.children[0])
        fields = {text_of(pair.children[0].children[0]): self._operand(pair.children[1]) for pair in pairs}
        if len(fields) < len(pairs):
            raise _Refused(node, "this object has a key twice")
        present = tuple((key, each._replace(absent=False)) for key, each in fields.items())
        return self._made(Type("object", fields=present), *fields.values())

    def _comparison(self, node: _Node, left: _Node, sign: _Node, right: _Node) -> Type:
        kinds = "any" if sign in ("==", "!=") else "number"
        one, other = (self._operand(each, kinds, plain=sign == "==") for each in (left, right))
        if NULL.kind in (one.kind, other.kind):
            # OPA refuses to compile this for a value whose type it knows.
            roots = {re.split(r"[.\[]", _path(side))[0] for side in (left, right)}
            if not (one.nullable or other.nullable or "any" in (one.kind, other.kind) or roots & self._untyped):
                raise _Refused(node, "this is never null")
        elif (both := _join(node, [one, other])).kind not in _SCALARS:
            self._check_plain(
                node, both.item if both.kind != "object" and not (one.written and other.written) else None
            )
        return self._made(FLAG, one, other)

    def _membership(self, node: _Node, item: _Node, collection: _Node) -> Type:
        one, of = self._operand(item), self._operand(collection)
        if of.kind not in ("array", "set", "any"):
            raise _Refused(collection, f"expected array or set, not {of}; an object has `object.keys`")
        self._check_plain(node, _join(node, [one, _item(collection, of)]))
        return self._made(FLAG, one, of)

    def _check_plain(self, node: _Node, item: Type | None) -> None:
        if item is None or item.kind not in _SCALARS:
            raise _Refused(node, "these cannot be compared whole; compare the strings, numbers or flags in them")

    def _operation(self, node: _Node, left: _Node, sign: _Node, right: _Node) -> Type:
        kinds = {"&": "set", "-": "number or set"}.get(sign, "number")
        if any(each.data == "operation" and (each.children[1] == "&") != (sign == "&") for each in (left, right)):
            raise _Refused(node, "the engines group & and - differently; bind one of them first, with :=")
        operands = [self._operand(each, kinds) for each in (left, right)]
        if (both := _join(node, operands)).item:
            self._check_plain(node, both.item)
        return self._made(both, *operands)

    def _call(self, node: _Node, callee: _Node, *given: _Node) -> Type:
        name = _path(callee)
        if name in self._module.rules and given:
            arguments = [self._operand(each) for each in given]
            present = [each._replace(absent=False) for each in arguments]
            return self._made(self._module.rule(callee.children[0], present), *arguments)
        if name not in BUILT_INS:
            cause = "a decision is cached, so it may use only built-ins that are pure and alike in both engines"
            raise _Refused(node, f'"{shown(name)}" is not allowed: {cause}', closest(name, BUILT_INS))
        if len(given) != len(BUILT_INS[name]):
            raise _Refused(node, f"{name} takes {len(BUILT_INS[name])} arguments")
        arguments = [self._operand(each, kinds) for each, kinds in zip(given, BUILT_INS[name], strict=True)]
        return self._made(self._returned(node, name, given, arguments), *arguments)

    def _returned(self, node: _Node, name: str, given: Sequence[_Node], arguments: Sequence[Type]) -> Type:
        match name:
            case "concat" | "sum":
                wanted = TEXT if name == "concat" else NUMBER
                if _join(node, [wanted, _item(node, arguments[-1])]).nullable:
                    raise _Refused(given[-1], "an item may be null here; compare it with null on a line before")
                return wanted
            case "array.concat" | "array.reverse" | "array.slice":
                return Type("array", _join(node, (each.item for each in arguments if each.item)))
            case "intersection" | "union":
                if (sets := _join(node, [Type("set", ANY), _item(node, arguments[0])])).nullable:
                    raise _Refused(given[0], "an item may be null here")
                self._check_plain(node, sets.item)
                return sets
            case "object.get":
                of, _, default = arguments
                if given[1].data == "string" and of.fields is not None:
                    with suppress(KeyError):
                        return dict(of.fields)[text_of(given[1].children[0])]
                    return default
                return _join(node, [_item(node, of), default])
            case "split" if given[1].data != "string" or not text_of(given[1].children[0]):
                raise _Refused(given[1], "the separator must be written out, and cannot be empty")
        returned = {"abs": NUMBER, "count": NUMBER, "trim_prefix": TEXT, "trim_suffix": TEXT, "split": _TEXTS}
        return (returned | {"set": Type("set", ANY), "object.keys": Type("set", TEXT)}).get(name, FLAG)
