"""Where a tool that passes data on would send it. Each destination is a principal, named by the policy's pattern."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from partseal.model.formula import fold
from partseal.model.part import Json
from partseal.model.principal import Principal
from partseal.policy import addresses
from partseal.policy.addresses import Address
from partseal.policy.origins import patterns_met

PUBLIC = Principal("the public")

MAX_TEXTS = 256

_CACHED_LENGTH = 256


class Destination(NamedTuple):
    pattern: Address
    principal: Principal


class Outlet:
    """One service's entry under `passes-on`."""

    def __init__(
        self,
        tools: Mapping[str, tuple[str, ...]],
        destinations: Sequence[Destination],
        discloses: Mapping[str, tuple[str, ...]] | None = None,
    ) -> None:
        self.tools = tools  # for each pattern, its arguments; an optional one ends with "?"
        self.destinations = destinations
        self.discloses = discloses or {}  # for some of the patterns, the declarations of stored data that they send
        self._remembered = lru_cache(1024)(self._named_in)

    def reached(self, tool: str, arguments: Json) -> tuple[Principal, ...] | None:
        if not (patterns := patterns_met(self.tools, tool)):
            return None
        found: list[Principal] = []
        for argument in sorted({each for pattern in patterns for each in self.tools[pattern]}):
            texts = [None] if argument == "public" else [*_texts(arguments, argument.removesuffix("?").split("."))]
            if len(texts) > MAX_TEXTS:
                # The public may be let in where a listed destination that caches is not, so nobody is left out.
                found += [PUBLIC, *(each.principal for each in self.destinations)]
                continue
            for text in texts or [""]:
                if text:
                    found += (self._remembered if len(text) <= _CACHED_LENGTH else self._named_in)(text)
                elif text is None or not argument.endswith("?"):
                    found.append(PUBLIC)
        return tuple(dict.fromkeys(found))

    def disclosed_by(self, tool: str) -> tuple[str, ...]:
        return tuple(
            sorted({name for pattern in patterns_met(self.discloses, tool) for name in self.discloses[pattern]})
        )

    def principals_at(self, *meanings: Address) -> list[Principal]:
        """Return whom the most exact patterns name, or the public."""
        fitting = [each for each in self.destinations if any(map(each.pattern.fits, meanings))]
        best = {
            each.pattern.kind: each.pattern.precision for each in sorted(fitting, key=lambda e: e.pattern.precision)
        }
        return [each.principal for each in fitting if each.pattern.precision == best[each.pattern.kind]] or [PUBLIC]

    def _named_in(self, text: str) -> tuple[Principal, ...]:
        found = []
        for meanings in addresses.read(text):
            found += self.principals_at(*meanings)
            # Most mail servers deliver ada+tag to ada, who may have a stricter pattern of her own.
            tagged = (each for each in meanings if each.kind == "mailbox" and "+" in each.local)
            found += [
                who for each in tagged for who in self.principals_at(each._replace(local=each.local.split("+")[0]))
            ]
        return tuple(found)


def _texts(value: Json, path: Sequence[str]) -> Iterator[str | None]:
    """Yield each text at the path: "" where it is absent or blank, and None where something else stands."""
    if isinstance(value, list):
        for each in value:
            yield from [None] if isinstance(each, list) else _texts(each, path)
    elif path and isinstance(value, dict):
        # Some servers take a key in any letter case.
        for each in [inner for key, inner in value.items() if fold(key) == path[0]] or [None]:
            yield from _texts(each, path[1:])
    elif value is None:
        yield ""
    else:
        yield str(value).strip(" ") if not path and type(value) in (str, int) else None
