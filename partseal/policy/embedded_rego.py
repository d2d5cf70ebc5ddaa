"""Rego in this process, by regopy.

regopy keeps a string as it was spelt, so it counts and searches the letters of an escape sequence. So it is never
given one: each character that needs an escape goes in as one of Unicode's noncharacters, and is turned back after.
"""

import asyncio
import ctypes
import json
import re
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from partseal.model.errors import InputError
from partseal.policy.compiler import INDEX
from partseal.policy.document import shown
from partseal.policy.team_rego import for_regopy, without_comments

ENTRY_POINTS = ("label", "decide")
RESERVED = re.compile("[\ufdd0-\ufdef\ufffe\uffff]")  # no policy or question may hold these, on either engine

_STAND_INS = dict(zip([*range(32), *b'"\\'], [*range(0xFDD0, 0xFDF0), 0xFFFE, 0xFFFF], strict=True))
_ESCAPES = {stand_in: json.dumps(chr(code))[1:-1] for code, stand_in in _STAND_INS.items()}


class EmbeddedRego:
    """One interpreter, on one thread of its own.

    An interpreter that two threads share gives wrong answers. Off the event loop, a cold decision does not hold up the
    cached ones, and a caller can stop waiting for a slow one.
    """

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files
        self._thread = ThreadPoolExecutor(1, "partseal-rego")
        self._built: tuple[Any, Any] | None = None

    async def start(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._build))

    async def evaluate(self, entry_point: str, given: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(self._query, entry_point, given))

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _build(self) -> None:
        regopy = _regopy()
        interpreter = regopy.Interpreter()
        interpreter.log_level = regopy.LogLevel.NONE  # any other level prints the input
        interpreter.strict_built_in_errors = True
        modules = {path: text for path, text in self._files.items() if path != INDEX}
        modules |= {path: for_regopy(text) for path, text in modules.items() if path.startswith("partseal/teams/")}
        # regopy lets a comment swallow the end of its line, which joins two statements into one.
        modules = {path: without_comments(text, _unescaped) for path, text in modules.items()}
        try:
            interpreter.add_data_json(_spelt({"partseal": {"index": json.loads(self._files[INDEX])}}))
            for path, text in modules.items():
                interpreter.add_module(path, text)
            bundle = interpreter.build(None, [f"partseal/{name}/result" for name in ENTRY_POINTS])
        except regopy.RegoError as error:
            raise _broken(str(error), modules) from None
        if not bundle.ok():
            raise _broken("", modules)
        self._built = interpreter, bundle

    def _query(self, entry_point: str, given: Any) -> Any:
        if self._built is None:
            return None
        interpreter, bundle = self._built
        interpreter.set_input_term(_spelt(given))
        output = interpreter.query_bundle_entrypoint(bundle, f"partseal/{entry_point}/result")
        if not output.ok() or len(output.results) != 1 or len(output.results[0].expressions) != 1:
            return None
        return json.loads(json.dumps(output.results[0].expressions[0], ensure_ascii=False).translate(_ESCAPES))


def _spelt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return without_comments(text, _unescaped) if "\\" in text or not text.isascii() else text


def _unescaped(literal: str) -> str:
    text = literal[1:-1] if literal[0] == "`" else json.loads(literal)
    if RESERVED.search(text):
        raise InputError("a name or a value holds a Unicode noncharacter, such as U+FFFF")
    # Half a surrogate pair has no UTF-8, and so keeps its escape.
    return f'"{text.translate(_STAND_INS).encode(errors="backslashreplace").decode()}"'


def _broken(report: str, modules: Mapping[str, str]) -> InputError:
    cause = "the Rego does not compile"
    if (place := re.search(r"\(error \d+:([^|\n]+)\|(\d+)", report)) and place[1] in modules:
        line = modules[place[1]].encode().count(b"\n", 0, int(place[2])) + 1
        cause += f" at line {line} of {place[1].rpartition('/')[0].replace('/', '.')}"
    said = re.search(r"errormsg \d+:([^\n]+)\)", report)
    return InputError(f"{cause}: {shown(said[1], 160)}" if said else cause)


@cache
def _regopy() -> Any:
    if sys.platform == "linux":
        # regopy exports its own C++ allocator. Unless the system's is bound first, it leaks and crashes re2.
        ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)
    import regopy

    return regopy
