"""Files and cached contents, and the resumable upload, whose URL leads back through this node."""

from urllib.parse import urlencode

from partseal.model.part import Json
from partseal.protocols.conversations import Seen
from partseal.protocols.faults import Fault
from partseal.protocols.forms import read_query
from partseal.protocols.gemini.parts import Spelling, words
from partseal.protocols.messages import Headers, HttpRequest, plain_body
from partseal.protocols.places import Places, Reading, an_object, child, children, string
from partseal.protocols.routed import MEDIA_TYPE, read_file, stores
from partseal.protocols.values import parse_json

UPLOAD_URL = "x-goog-upload-url"

_COMMAND, _TYPE = "x-goog-upload-command", "x-goog-upload-header-content-type"
_WORDS = (
    *("name", "model", "mimeType", "uri", "state", "source"),
    *("createTime", "updateTime", "expireTime", "expirationTime", "totalTokens"),
)


def read_descriptions(at: Places, root: Json, _: Seen | None = None) -> None:
    """A file, a cache or a model, or a list of them. A display name is an aside."""
    key = Spelling(root := {} if root is None else root)
    listed = [each for name in ("files", "cachedContents", "models") for each in children(root, key[name])]
    for each in (root, child(root, "file"), *listed):
        words(at, each, *_WORDS, "ttl")


def read_made(at: Places, root: Json) -> None:
    read_descriptions(at, root)
    made = child(an_object(root), "file") or root
    at.stored(made, "name")
    at.stored(made, "uri")


def read_upload(at: Places, request: HttpRequest) -> None:
    """Read an upload's start, or its bytes. They must come in one piece, since a file is judged whole."""
    reading, given = at.reading, request.headers
    commands = given.get(_COMMAND, "").lower().replace(",", " ").split()
    body = plain_body(request.body, given, at.tree.limits)
    stores(at, "a file")
    if commands == ["start"] and not reading.query:
        root = at.tree.root = parse_json(body, at.tree.limits) if body else {}
        file = child(an_object(root), "file")
        key = words(at, file, "name")
        # A filter may change the length, so none is promised.
        file.pop(key["sizeBytes"], None)
        stated = given.get(_TYPE) or file.get(key["mimeType"]) or "application/octet-stream"
        if type(stated) is not str or not MEDIA_TYPE.fullmatch(stated) or file.get(key["mimeType"], stated) != stated:
            raise Fault("expected a media type, and the same as the file's", _TYPE)
        words(at, file, "mimeType")
        at.tree.ids(stated)
        reading.headers.update({"x-goog-upload-protocol": "resumable", _COMMAND: "start", _TYPE: stated})
        reading.headers["content-type"], reading.reply = "application/json", read_descriptions
    elif commands == ["upload", "finalize"] and given.get("x-goog-upload-offset", "0") == "0":
        stated = string(reading.query, "type")
        # The type is part of the reference, so the bytes are judged as what the provider was told that they are.
        reading.query["type"] = f"{string(reading.query, 'upload_id')} {stated}"
        at.stored(reading.query, "type")
        del reading.query["type"]
        read_file(at, body, stated)
        reading.headers.update({_COMMAND: "upload, finalize", "x-goog-upload-offset": "0"})
    else:
        raise Fault("a file is inspected whole, so start a resumable upload and send it in one piece", _COMMAND)


def lead_back(at: Places, start: Reading, headers: Headers) -> None:
    """Give an upload that has begun a URL at this node. Nothing of the provider's own is kept but the upload's id."""
    query = headers.get(UPLOAD_URL, "").partition("?")[2]
    upload_id = string({each["name"]: each["value"] for each in read_query(query, at.tree.limits)}, "upload_id")
    stated = start.headers[_TYPE]
    at.tree.ids(upload_id)
    at.reading.defines.append(f"{upload_id} {stated}")
    query = urlencode({"upload_id": upload_id, "upload_protocol": "resumable", "type": stated})
    at.reading.headers[UPLOAD_URL] = f"{start.path['path']}?{query}"


def is_start(request: Reading) -> bool:
    return request.headers.get(_COMMAND) == "start"
