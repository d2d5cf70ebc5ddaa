"""The routes that the settings list. A `*` or `{name}` stands for one segment of the path."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

from partseal.model.errors import Malformed, NotFound


class Route(NamedTuple):
    listed: str
    method: str
    segments: tuple[str, ...]

    @property
    def variables(self) -> list[str]:
        return [each.strip("{}") for each in self.segments if _is_variable(each)]

    def path(self, values: Iterable[str]) -> str:
        """Return the path, with `values` in the variable segments."""
        left = iter(values)
        return "/".join(quote(_checked(next(left)), "@:,") if _is_variable(each) else each for each in self.segments)


def parse_routes(listed: Iterable[str]) -> list[Route]:
    """Return the routes with fixed segments first, so that `/items/export` is never taken for `/items/*`."""
    routes = [Route(each, each.partition(" ")[0], tuple(each.partition(" ")[2].split("/"))) for each in listed]
    return sorted(routes, key=lambda route: [*map(_is_variable, route.segments)])


def find_route(routes: Sequence[Route], method: str, path: str) -> tuple[Route, list[str]]:
    """Return the route, and the text of its variable segments."""
    try:
        given = [unquote(each, errors="strict") for each in path.split("/")]
    except UnicodeDecodeError:
        raise Malformed("request.malformed", "a path must be UTF-8") from None
    for route in routes:
        if route.method == method and len(route.segments) == len(given):
            pairs = [*zip(route.segments, given, strict=True)]
            if all(text if _is_variable(each) else unquote(each) == text for each, text in pairs):
                return route, [_checked(text) for each, text in pairs if _is_variable(each)]
    raise NotFound("route.unknown", "this service's routes are: " + ", ".join(each.listed for each in routes[:40]))


def _is_variable(segment: str) -> bool:
    return segment.startswith(("*", "{"))


def _checked(text: str) -> str:
    """Some servers decode a path before they split it, or twice, or cut a segment at its semicolon."""
    for each in (text, unquote(text)):
        if each.partition(";")[0].strip() in ("", ".", "..") or "/" in each or "\\" in each or not each.isprintable():
            raise Malformed(
                "request.ambiguous", "a path's segment cannot be . or .., or hold a slash or a control code"
            )
    return text
