"""The credential that this node's own agent asks for. It goes to that agent alone, and no error repeats it."""

import re
from pathlib import Path

import structlog

from partseal.model.errors import BadUpstream, InputError
from partseal.node.exchange import Agent, Answer, Read, Unreachable
from partseal.protocols.messages import HttpRequest
from partseal.settings.config import Config

_KEY = re.compile(r"[ -~]{1,16384}")
_DISTINCTIVE = 16  # a shorter key, such as "test", may be in a reply by chance
_log = structlog.get_logger("partseal")


class UpstreamKey:
    """Raises InputError if `upstream-key-file` is set and holds no key."""

    def __init__(self, config: Config) -> None:
        self._file, self._header = config.upstream_key_file, config.upstream_key_header
        if self._file:
            _read_key(self._file)

    async def ask(self, agent: Agent, request: HttpRequest, caller: str) -> Answer:
        """Call the agent with the key that is in the file now. Raise BadUpstream if the agent turns this node away."""
        if self._file is None:
            answer = await agent(request, caller)
            # With `pass-headers: authorization`, it is the caller's own credential that the agent judged.
            if "authorization" not in request.headers:
                _check_admitted(answer, "If it wants a credential of its own, set upstream-key-file on its gateway")
            return answer
        try:
            key = _read_key(self._file)
        except InputError as error:
            _log.error("cannot read the agent's key", cause=str(error))
            raise Unreachable("the agent's gateway cannot read its upstream-key-file") from None
        value = f"Bearer {key}" if self._header == "authorization" else key
        answer = await agent(request._replace(headers={**request.headers, self._header: value}), caller)
        _check_admitted(answer, "Check its gateway's upstream-key-file and upstream-key-header")
        return answer._replace(read=_without(key.encode(), answer.read)) if len(key) >= _DISTINCTIVE else answer


def _read_key(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise InputError(f"{path}: cannot read the upstream-key-file: {error.strerror}") from None
    if not _KEY.fullmatch(text):
        raise InputError(f"{path}: the upstream-key-file must hold the key alone, as one line of ASCII text")
    return re.sub(r"(?i)^bearer +", "", text)


def _check_admitted(answer: Answer, advice: str) -> None:
    """The body is dropped, since an agent may quote the credential that it refuses."""
    if answer.status in (401, 403):
        answer.close()
        raise BadUpstream("upstream.unauthorized", f"the agent answered {answer.status}. {advice}")


def _without(key: bytes, read: Read) -> Read:
    """Fail a body that repeats the key, as a debug page does. The unfinished body or event is then never sent on."""
    tail = b""

    async def checked() -> bytes:
        nonlocal tail
        chunk = await read()
        if key in (seen := tail + chunk):
            raise BadUpstream("reply.holds-key", "the agent's reply repeats the key in upstream-key-file")
        tail = seen[-len(key) :]
        return chunk

    return checked
