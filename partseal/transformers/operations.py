"""What a transformer can do: a typed function, and the media types that it takes and gives."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

import pydantic

from partseal.model.errors import InputError, Malformed
from partseal.model.part import Json

_PICTURES = ("image/png", "image/jpeg", "image/webp", "image/gif", "image/bmp", "image/tiff", "image/avif")
_SOUND = ("wav", "mpeg", "mp4", "aac", "flac", "ogg", "webm", "matroska", "aiff", "amr", "3gpp")
_VIDEO = ("mp4", "quicktime", "webm", "matroska", "ogg", "3gpp", "x-msvideo", "x-flv", "mpeg", "mp2t")
_RECORDS = ("application/dicom", "text/*", "application/json", "application/fhir+json")
# Other ways to say a parameter, without case, dashes or underscores. They count only where the function has it.
_SPELLINGS = {
    "width": ("w",),
    "height": ("h",),
    "size": ("maxsize", "max", "maxside", "maxdimension"),
    "format": ("to", "type", "mediatype", "mimetype", "outputformat", "produces"),
    "count": ("frames", "maxframes", "max", "n"),
    "language": ("lang",),
}


class Operation(NamedTuple):
    name: str
    function: str  # MODULE:FUNCTION, which only a job's process imports
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    description: str
    extra: str = ""  # the extra that its imports are in
    seconds: float = 30
    keeps_type: bool = False  # it takes text as UTF-8, and its output has the kind and type of its input
    key: bytes = b""  # given to the function as its second argument, which no caller can set


BUNDLED = {
    each.name: each
    for each in (
        Operation("resize", "partseal.transformers.pictures:resize", _PICTURES, _PICTURES, "Scales a picture."),
        Operation(
            "transcode", "partseal.transformers.pictures:transcode", _PICTURES, _PICTURES, "Changes a picture's format."
        ),
        Operation(
            "keyframes",
            "partseal.transformers.video:keyframes",
            tuple(f"video/{name}" for name in _VIDEO),
            ("image/jpeg", "image/png"),
            "Takes key frames from a video.",
            extra="video",
            seconds=60,
        ),
        Operation(
            "transcribe",
            "partseal.transformers.speech:transcribe",
            tuple(f"audio/{name}" for name in _SOUND),
            ("text/plain",),
            "Turns speech into text.",
            extra="speech",
            seconds=300,
        ),
        Operation(
            "deidentify",
            "partseal.transformers.deidentify:deidentify",
            _RECORDS,
            _RECORDS,
            "Removes a patient's identifiers from text, JSON or DICOM. It misses some.",
            extra="deidentify",
            seconds=300,
            keeps_type=True,
        ),
    )
}


def choose(names: list[str], takes: list[str], gives: list[str]) -> list[Operation]:
    """Return the operations that the command line names: bundled ones, or MODULE:FUNCTION."""
    chosen: dict[str, Operation] = {}
    for name in names:
        if name.lower() in BUNDLED:
            operation = BUNDLED[name.lower()]
        elif re.fullmatch(r"[\w.]+:\w+", name):
            if not (takes and gives):
                raise InputError(f"{name}: say what it takes and gives, such as --takes 'image/*' --gives text/plain")
            operation = Operation(name.partition(":")[2].lower(), name, (), (), f"Runs {name.partition(':')[2]}.")
        else:
            raise InputError(f"unknown operation {name!r}: use {', '.join(BUNDLED)}, or MODULE:FUNCTION for your own")
        if operation.name in chosen:
            raise InputError(f"two operations are called {operation.name}")
        chosen[operation.name] = operation._replace(
            takes=tuple(takes) or operation.takes, gives=tuple(gives) or operation.gives
        )
    for media_type in (*takes, *gives):
        if not re.fullmatch(r"[\w.+-]+/(?:[\w.+-]+|\*)|\*/\*", media_type):
            raise InputError(f"{media_type!r} is no media type, such as image/png or image/*")
    return [*chosen.values()]


class Function:
    """An operation's function, with a check of each parameter against its annotation."""

    def __init__(self, operation: Operation) -> None:
        module_name, name = operation.function.split(":")
        try:
            module = import_module(module_name)
        except ImportError as error:
            cure = f"; it is in the `{operation.extra}` extra: pip install '.[{operation.extra}]'"
            raise InputError(f"{operation.name}: {error}{cure if operation.extra else ''}") from None
        self._function: Callable[..., Any] = getattr(module, name, None)  # type: ignore[assignment]
        if not callable(self._function) or not inspect.signature(self._function).parameters:
            raise InputError(f"{module_name} has no function {name} that takes the part's bytes")
        hints = typing.get_type_hints(self._function, include_extras=True)
        self._fixed = (operation.key,) if operation.key else ()
        parameters = [*inspect.signature(self._function).parameters.values()][1 + len(self._fixed) :]
        self._checks = {each.name: pydantic.TypeAdapter(hints.get(each.name, Any)) for each in parameters}
        self._required = {each.name for each in parameters if each.default is each.empty}
        self._names = {other: name for name in self._checks for other in _SPELLINGS.get(name, ())}
        self._names |= {_bare(name): name for name in self._checks}

    def __call__(self, data: bytes, given: Mapping[str, Json]) -> Any:
        arguments: dict[str, Any] = {}
        for key, value in given.items():
            name = self._names.get(_bare(key))
            if name is None or name in arguments:
                raise bad_parameters(f"it takes each of these once, and no others: {', '.join(self._checks) or 'none'}")
            try:
                arguments[name] = self._checks[name].validate_python(value)
            except pydantic.ValidationError as error:
                raise bad_parameters(f"{name}: {error.errors()[0]['msg']}") from None
        if missing := self._required - arguments.keys():
            raise bad_parameters(f"it needs {', '.join(sorted(missing))}")
        return self._function(data, *self._fixed, **arguments)


def bad_parameters(cause: str) -> Malformed:
    return Malformed("transform.parameters", cause)


def _bare(name: str) -> str:
    return re.sub("[-_ ]", "", name.lower())
