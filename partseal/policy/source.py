"""Files that people type: read them forgivingly, check them strictly, and point at the place of each problem.

Forgiven: byte-order marks, UTF-16, CRLF, anchors, the letter case of keys and fixed words, `_` for `-` in a key, a
scalar for a list, and a number or `true` where text is wanted. Never forgiven: an unknown or repeated key.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from partseal.model.errors import InputError
from partseal.model.formula import fold
from partseal.policy import lists
from partseal.policy.document import MAX_BYTES, Node, decode, name_odd_space, parse, shown

M = TypeVar("M", bound=BaseModel)
Keys = tuple[str | int, ...]

_MAX_PROBLEMS = 100
_LISTS = (list, tuple, set, frozenset, Sequence)
_EXPECTED = {
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "keys and values"),
    **dict.fromkeys(("list_type", "tuple_type", "set_type", "frozen_set_type"), "a list"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "a number"),
    "string_type": "one piece of text",
}


class Problem(NamedTuple):
    file: str
    line: int
    column: int
    cause: str
    suggestion: str | None = None

    def __str__(self) -> str:
        hint = f'\n  did you mean "{shown(self.suggestion)}"?' if self.suggestion else ""
        return f"{self.file}:{self.line}:{self.column}: {self.cause}{hint}"


class Problems(InputError):
    """Everything that is wrong with a file, in the order of its lines."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(set(problems), key=lambda problem: problem[:4])
        lines = [str(problem) for problem in self.problems[:_MAX_PROBLEMS]]
        if len(self.problems) > _MAX_PROBLEMS:
            lines.append(f"and {len(self.problems) - _MAX_PROBLEMS} more")
        super().__init__("\n".join(lines))


class BadValue(ValueError):
    """What a model's validator raises to suggest a spelling, or to point inside the value."""

    def __init__(self, cause: str, suggestion: str | None = None, offset: int = 0) -> None:
        super().__init__(cause)
        self.suggestion = suggestion
        self.offset = offset


def read_yaml(path: Path) -> Source:
    """Read a YAML or JSON file, or raise InputError as `file:line:column: cause`."""
    source = Source(read_bytes(path), str(path))
    if source.problems:
        raise Problems(source.problems)
    return source


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    """Return the file's bytes, or one byte more than `limit` of them."""
    try:
        with open(path, "rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def closest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(fold(word[:80]), list(known), n=1, cutoff=0.7)), None)


class Source:
    """One parsed file. `problems` holds what the parser could step over, such as duplicate keys."""

    def __init__(self, content: bytes, name: str) -> None:
        self.name = name
        self.text = decode(content, name)
        self._root, found = parse(self.text, name)
        self.problems = [Problem(name, *each) for each in found]
        self.data: Any = self._root.plain()
        self._lines = self.text.split("\n")
        self._splits = False
        self._known: dict[Keys, list[str]] = {}
        self._choices: dict[Keys, list[str]] = {}

    def place(self, *keys: str | int) -> str:
        """Return `file:line:column` of that key, or of its nearest parent."""
        node = self._find(keys)[0]
        return f"{self.name}:{node.line}:{node.column}"

    def problem(self, keys: Keys, cause: str, suggestion: str | None = None) -> Problem:
        node = self._find(keys)[0]
        return Problem(self.name, node.line, node.column, cause, suggestion)

    def validate(self, model: type[M]) -> M:
        """Return the file as `model`, or raise one InputError that lists every problem."""
        return self.check(model, self.shaped(model))

    def shaped(self, model: type[BaseModel]) -> Any:
        """Return the data with each forgivable spelling changed to the one that `model` takes."""
        self._splits = getattr(model, "SPLITS_LISTS", False)
        return {} if self.data is None else self._shape(self._root, model, ())

    def check(self, model: type[M], shaped: Any, others: Iterable[Problem] = ()) -> M:
        """Validate what `shaped` returned. `others` are reported along with what the model finds."""
        problems = [*self.problems, *others]
        try:
            checked = model.model_validate(shaped)
        except ValidationError as error:
            problems += map(self._explain, error.errors()[: 10 * _MAX_PROBLEMS])
        if problems:
            raise Problems(map(self._with_odd_space, problems))
        return checked

    def _with_odd_space(self, problem: Problem) -> Problem:
        odd = name_odd_space(self._lines, problem.line) if problem.file == self.name else ""
        return problem._replace(cause=problem.cause + odd)

    def _items(self, node: Node, keys: Keys) -> list[Node]:
        """Return the items of a list, or of the one value that stands for it."""
        if not self._splits:
            return node.value if isinstance(node.value, list) else [node]
        try:
            return lists.items(node, keys)
        except lists.Ambiguous as error:
            self.problems.append(Problem(self.name, node.line, node.column, f"{_dotted(keys)}: {error}"))
            return [node]

    def _find(self, keys: Keys) -> tuple[Node, Keys]:
        node, found = self._root, []
        for key in keys:
            child = None
            if isinstance(node.value, dict) and not (child := node.value.get(str(key))):
                child = next((each for name, each in node.value.items() if _loose(name) == _loose(str(key))), None)
            elif isinstance(node.value, list) and isinstance(key, int) and key < len(node.value):
                child = node.value[key]
            # A key that is not found may be a list's index on a lone scalar, or pydantic's name for a union's arm.
            if child:
                node = child
                found.append(key)
        return node, tuple(found)

    def _shape(self, node: Node, wanted: Any, keys: Keys) -> Any:
        value = node.value
        if value is None:
            return None
        wanted = _arm(wanted, value)
        origin, arguments = get_origin(wanted), get_args(wanted)
        if origin in _LISTS and arguments:
            listed, items = isinstance(value, list), enumerate(self._items(node, keys))
            return [self._shape(item, arguments[0], (*keys, index) if listed else keys) for index, item in items]
        if isinstance(value, dict):
            if origin in (dict, Mapping):
                return {key: self._shape(child, arguments[1], (*keys, key)) for key, child in value.items()}
            if isinstance(wanted, type) and issubclass(wanted, BaseModel):
                return self._fields(value, wanted, keys)
        if origin is Literal and not isinstance(value, dict | list):
            self._choices[keys] = [str(choice) for choice in arguments]
            return next((each for each in arguments if _loose(str(each)) == _loose(node.spelling)), node.spelling)
        return node.spelling if wanted in (str, Path) and not isinstance(value, dict | list) else node.plain()

    def _fields(self, mapping: dict[str, Node], model: type[BaseModel], keys: Keys) -> dict[str, Any]:
        fields = {
            field.validation_alias if isinstance(field.validation_alias, str) else name: field.annotation
            for name, field in model.model_fields.items()
        }
        self._known[keys] = list(fields)
        spellings = {_loose(name): name for name in fields}
        shaped: dict[str, Any] = {}
        for key, child in mapping.items():
            name = spellings.get(_loose(key), key)
            if name in shaped:
                self.problems.append(Problem(self.name, child.line, child.column, f'duplicate key "{shown(key)}"'))
            else:
                shaped[name] = self._shape(child, fields.get(name, Any), (*keys, name))
        return shaped

    def _explain(self, error: Any) -> Problem:
        keys, kind = tuple(error["loc"]), error["type"]
        node, found = self._find(keys)
        if kind in ("extra_forbidden", "missing"):
            key, parent = str(keys[-1]), self._find(keys[:-1])[1]
            inside = f" in {_dotted(parent)}" if parent else ""
            if kind == "missing":
                return self.problem(keys, f'missing key "{key}"{inside}')
            known = self._known.get(keys[:-1]) or self._known.get(parent, [])
            suggestion = closest(key, known)
            options = "" if suggestion or not known else f"; the keys are {', '.join(known)}"
            return self.problem(keys, f'unknown key "{shown(key)}"{inside}{options}', suggestion)
        cause, suggestion, offset = error["msg"][:1].lower() + error["msg"][1:], None, 0
        if kind == "value_error":
            raised = error["ctx"]["error"]
            cause = str(raised)
            if isinstance(raised, BadValue):
                suggestion, offset = raised.suggestion, raised.offset
        elif kind == "literal_error" and (choices := self._choices.get(found)):
            cause = f'"{shown(error["input"])}" is not one of {", ".join(choices)}'
            suggestion = closest(str(error["input"]), choices)
        elif kind in _EXPECTED:
            cause = f"expected {_EXPECTED[kind]}" + (", but it is empty" if error["input"] is None else "")
        line, column = (node.line, node.column)
        if node.start and node.spelling and "[key]" not in keys:
            line, column = node.start[0], node.start[1] + offset
        return Problem(self.name, line, column, f"{_dotted(found)}: {cause}" if found else cause, suggestion)


def _arm(wanted: Any, value: object) -> Any:
    """Return the type that `value` is meant as, from inside Annotated and unions; Any if that is not clear."""
    if get_origin(wanted) is Annotated:
        return _arm(get_args(wanted)[0], value)
    if get_origin(wanted) not in (Union, UnionType):
        return wanted
    arms = [_arm(arm, value) for arm in get_args(wanted) if arm is not NoneType]
    if len(arms) > 1 and isinstance(value, list):
        arms = [arm for arm in arms if get_origin(arm) in _LISTS]
    elif len(arms) > 1 and isinstance(value, dict):
        arms = [arm for arm in arms if get_origin(arm) in (dict, Mapping) or hasattr(arm, "model_fields")]
    return arms[0] if len(arms) == 1 else Any


def _loose(key: str) -> str:
    return fold(key.strip()).replace("_", "-")


def _dotted(keys: Keys) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{shown(key)}" for key in keys).lstrip(".")
