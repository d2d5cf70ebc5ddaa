"""The four things that the core cannot do itself. It yields each as a question, and is sent the answer or an error."""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from partseal.audit.entry import Entry
from partseal.model.label import Decision, Facts, Label, PartPath

_T = TypeVar("_T")


class LabelFor(NamedTuple):
    facts: Facts


class DecisionOn(NamedTuple):
    label: Label
    path: PartPath
    size: int
    blocked: bool
    took: tuple[str, ...]


class Commit(NamedTuple):
    entry: Entry


class Spend(NamedTuple):
    """May the context release this many bits more? The same `key` is counted once."""

    release: str
    bits: float
    budget: float
    key: str
    task: str | None  # in a list of tasks, each has a context of its own


Question: TypeAlias = LabelFor | DecisionOn | Commit | Spend
Steps: TypeAlias = Generator[Question, Any, _T]


def label_for(facts: Facts) -> Steps[Label]:
    label: Label = yield LabelFor(facts)
    return label


def decision_on(
    label: Label, path: PartPath, size: int = 0, blocked: bool = False, took: tuple[str, ...] = ()
) -> Steps[Decision]:
    # Without a limit the size cannot matter, and leaving it out makes many parts one question.
    decision: Decision = yield DecisionOn(label, path, 0 if label.max_size is None else size, blocked, took)
    return decision


def commit(entry: Entry) -> Steps[str]:
    """Return the entry's audit id, once it is durable."""
    audit_id: str = yield Commit(entry)
    return audit_id
