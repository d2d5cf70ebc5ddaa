"""A route as a picture, in the languages of Mermaid and Graphviz. Names are only ever labels, and are escaped."""

from collections.abc import Iterator
from itertools import pairwise

from partseal.routing.network import OWN_PROTOCOL, Link, Network
from partseal.routing.planner import Explanation

_TAKEN, _RULED_OUT = "#15803d", "#b91c1c"


class Drawing:
    """The path is bold and numbered. A node or link that ruled a cheaper path out is red, and names the rules."""

    def __init__(self, network: Network, found: Explanation) -> None:
        self._links = network.links
        self._plan = found.plan
        self._path = found.plan.path if found.plan else ()
        self._ids = {name: f"n{index}" for index, name in enumerate(network.neighbours)}
        self._against: dict[tuple[str, ...], dict[str, None]] = {}
        for reason in (*found.reasons, *(reason for each in found.ruled_out for reason in each.reasons)):
            self._against.setdefault(reason.at, {})[reason.rule] = None

    def mermaid(self) -> str:
        def label(lines: list[str]) -> str:
            safe = ("".join(c if c.isalnum() or c in " .,-/" else f"#{ord(c)};" for c in line) for line in lines)
            return '"' + "<br>".join(safe) + '"'

        rows = ["flowchart LR"]
        for name, lines, colour in self._nodes():
            rows.append(f"{name}[{label(lines)}]")
            rows += [f"style {name} stroke:{colour},stroke-width:2px"] if colour else []
        for index, (one, other, lines, colour) in enumerate(self._edges()):
            rows.append(f"{one} {'==>' if colour == _TAKEN else '-.-'}|{label(lines)}| {other}")
            rows += [f"linkStyle {index} stroke:{colour}"] if colour else []
        return "\n  ".join(rows)

    def dot(self) -> str:
        def look(lines: list[str], colour: str | None) -> str:
            safe = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
            return 'label="' + "\\n".join(safe) + '"' + (f', color="{colour}", penwidth=2' if colour else "")

        rows = ["digraph route {", "rankdir=LR;", "node [shape=box];"]
        rows += [f"{name} [{look(lines, colour)}];" for name, lines, colour in self._nodes()]
        for one, other, lines, colour in self._edges():
            unused = "" if colour == _TAKEN else ", style=dashed, dir=none"
            rows.append(f"{one} -> {other} [{look(lines, colour)}{unused}];")
        return "\n  ".join(rows) + "\n}"

    def _nodes(self) -> Iterator[tuple[str, list[str], str | None]]:
        for name, node in self._ids.items():
            if name not in self._path:
                rules = [*self._against.get((name,), ())]
                yield node, [name, *rules], _RULED_OUT if rules else None
            elif self._plan and name == self._plan.transformer:
                yield node, [name, f"{self._plan.operation} to {self._plan.produces[0]}"], _TAKEN
            else:
                yield node, [name], _TAKEN

    def _edges(self) -> Iterator[tuple[str, str, list[str], str | None]]:
        taken = self._plan.links if self._plan else ()
        for hop, ((one, other), link) in enumerate(zip(pairwise(self._path), taken, strict=True), 1):
            yield self._ids[one], self._ids[other], [f"hop {hop}, {_about(link)}"], _TAKEN
        for link in self._links:
            if link not in taken:
                rules, (one, other) = [*self._against.get(link.between, ())], link.between
                yield self._ids[one], self._ids[other], [_about(link), *rules], _RULED_OUT if rules else None


def _about(link: Link) -> str:
    return f"cost {link.cost:g}" + ("" if link.protocols == (OWN_PROTOCOL,) else f", {'/'.join(link.protocols)}")
