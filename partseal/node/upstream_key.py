"""The credential that this node's agent or a service asks for. It goes there alone, and no reply or error has it."""

import os
import re
from pathlib import Path
from urllib.parse import quote

import orjson
import structlog

from partseal.model.errors import BadUpstream, InputError
from partseal.node.bodies import inflating
from partseal.node.exchange import Agent, Answer, Read, Unreachable, agent_too_slow, read_whole
from partseal.protocols.messages import HttpRequest, Limits
from partseal.settings.config import SERVICE_DIALECTS, Config

_KEY = re.compile(r"[ -~]{1,16384}")
_HEADERS = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}
_BY_CHANCE = re.compile(r".{,7}|[A-Za-z]{,15}")  # a key such as "test" or "placeholder" may be a reply's own word
_HIDDEN_IN_ERRORS = 6  # hiding a shorter one could break the error's own syntax
# Providers quote a refused key with its middle starred out.
_STARRED = re.compile(rb"(?<![\w-])[\w-]{0,64}\*{3,}[\w-]{0,64}")
_STAND_IN = b"[key]"
_UPLOAD_URL = "x-goog-upload-url"  # Gemini's may hold the key, beside an id that the upload needs
_log = structlog.get_logger("partseal")


class Key:
    """A key in a file, which is read for each call, or in the variable of that name. InputError if it holds none."""

    def __init__(self, place: Path | str, setting: str, header: str | None, dialect: str, config: Config) -> None:
        self._place, self._setting, self._limits = place, setting, config.limits
        self._header = header or _HEADERS.get(dialect, "authorization")
        self.read()

    def read(self) -> str:
        place = self._place
        try:
            text = (os.environ[place] if isinstance(place, str) else place.read_text("utf-8-sig", "replace")).strip()
        except KeyError:
            raise InputError(f"the variable that is the {self._setting} is not set") from None
        except OSError as error:
            raise InputError(f"{place}: cannot read the {self._setting}: {error.strerror}") from None
        if not _KEY.fullmatch(text):
            raise InputError(f"{place}: the {self._setting} must hold the key alone, as one line of ASCII text")
        return re.sub(r"(?i)^bearer +", "", text)

    async def ask(self, agent: Agent, request: HttpRequest, caller: str, *, hide: bool) -> Answer:
        """Send the request with the key. A reply that repeats it fails, or with `hide` an error goes on without it."""
        try:
            key = self.read()
        except InputError as error:
            _log.error("cannot read a key", cause=str(error))
            raise Unreachable(f"the gateway cannot read its {self._setting}") from None
        value = f"Bearer {key}" if self._header == "authorization" else key
        answer = await agent(request._replace(headers={**request.headers, self._header: value}), caller)
        hide = hide and answer.status >= 400
        if len(key) < _HIDDEN_IN_ERRORS if hide else _BY_CHANCE.fullmatch(key):
            return answer
        in_json = orjson.dumps(key)[1:-1]
        spellings = {key.encode(), in_json, in_json.replace(b"/", b"\\/"), quote(key, safe="").encode()}
        headers = {**answer.headers}
        if _UPLOAD_URL in headers:
            headers[_UPLOAD_URL] = headers[_UPLOAD_URL].replace(f"key={quote(key, safe='')}", "key=")
        headers = {name: text for name, text in headers.items() if not any(each.decode() in text for each in spellings)}
        # A key cannot be seen in a compressed body.
        read = inflating(answer.read, headers.pop("content-encoding", ""), Limits(self._limits.max_body))
        read = self._hiding(spellings, read, answer.status) if hide else self._failing(spellings, read)
        return answer._replace(headers=headers, read=read)

    def _hiding(self, spellings: set[bytes], read: Read, status: int) -> Read:
        async def whole() -> bytes:
            body = await read_whole(read, self._limits.max_body, self._limits.agent_timeout, agent_too_slow)
            for each in spellings:
                body = body.replace(each, _STAND_IN)
            return _STARRED.sub(_STAND_IN, body) if status == 401 else body

        return whole

    def _failing(self, spellings: set[bytes], read: Read) -> Read:
        """Fail a body that repeats the key, as a debug page does. The unfinished body or event is never sent on."""
        tail, longest = b"", max(map(len, spellings))

        async def checked() -> bytes:
            nonlocal tail
            seen = tail + (chunk := await read())
            if any(each in seen for each in spellings):
                raise BadUpstream("reply.holds-key", f"the reply repeats the key in {self._setting}")
            tail = seen[-longest:]
            return chunk

        return checked


class UpstreamKey:
    """Raises InputError if `upstream-key-file` is set and holds no key."""

    def __init__(self, config: Config) -> None:
        file, dialect = config.upstream_key_file, config.upstream_dialect
        header = config.upstream_key_header if "upstream_key_header" in config.model_fields_set else None
        self._key = Key(file, "upstream-key-file", header, dialect, config) if file else None
        self._is_service = dialect in SERVICE_DIALECTS

    async def ask(self, agent: Agent, request: HttpRequest, caller: str) -> Answer:
        """Call the agent with the key that is in the file now. Raise BadUpstream if the agent turns this node away."""
        if self._key is not None:
            answer = await self._key.ask(agent, request, caller, hide=self._is_service)
            self._check_admitted(answer, "Check its gateway's upstream-key-file and upstream-key-header")
            return answer
        answer = await agent(request, caller)
        # With `pass-headers: authorization`, it is the caller's own credential that the agent judged.
        if "authorization" not in request.headers:
            self._check_admitted(answer, "If it wants a credential of its own, set upstream-key-file on its gateway")
        return answer

    def _check_admitted(self, answer: Answer, advice: str) -> None:
        """The body is dropped, since an agent may quote the credential. A service's 403 is about the call itself."""
        if answer.status == 401 or (answer.status == 403 and not self._is_service):
            answer.close()
            raise BadUpstream("upstream.unauthorized", f"the agent answered {answer.status}. {advice}")
