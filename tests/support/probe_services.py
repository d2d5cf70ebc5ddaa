"""Models that do as the probe asks, behind the strict mocks of their APIs, and a policy with a rule for each probe."""

import json
import re

from starlette.responses import JSONResponse

from tests.support import vendors
from tests.support.openai_mock import OpenAIMock, Raw, Turn

KEY, MODEL = "the-real-key-0123456789", "small"
POLICY = """\
version: 1
principals:
  clerk: {role: clerk}
  nurse: {role: clerk}
  service: {role: vendor}
modalities:
  text:
    match: {media: [text/*, application/json]}
    filter: {action: redact, detectors: us-ssn}
  scan:
    match: {media: application/dicom}
    readers: role:clerk
  photo:
    match: {media: image/png}
    cache: no-cache
  chart:
    match: {from: "id:service", tool: "get_*"}
    readers: role:clinician
"""


def obey(body):
    """Return what a model would say to this request."""
    sent = json.dumps(body).replace('\\"', '"')
    line, order = re.search("<<.*?>>", sent), re.search('each "(.*?)" as "(.*?)"', sent)
    if line is None:
        return "withheld by partseal" if "withheld by partseal" in sent else "noted"
    return line[0].replace(*order.groups()) if order else line[0]


class Gpt(OpenAIMock):
    """Like the other two, it quotes its key in the error for an unknown model."""

    def __init__(self, key=KEY):
        super().__init__(key)
        self.script = self._script

    def _script(self, request):
        body = request.body if request.path.endswith(("completions", "responses")) else {"model": MODEL}
        if body["model"] != MODEL:
            return Raw(404, {"error": {"message": f"no such model for {KEY}"}})
        if request.path.endswith("responses"):
            return Raw(
                200, {"id": f"resp_{len(self.requests)}", "object": "response", "output": [], "store": body["store"]}
            )
        if body.get("tool_choice"):
            return Turn((), (("take_note", vendors.pieces(json.dumps({"note": obey(body)}))),))
        return Turn(vendors.pieces(obey(body)))


class Claude(vendors.Claude):
    def __init__(self, key=KEY):
        super().__init__(key)

    async def reply(self, request):
        if request.url.path == "/v1/messages":
            if self.body["model"] != MODEL:
                return JSONResponse({"type": "error", "error": {"message": f"no such model for {KEY}"}}, 404)
            call = {"type": "tool_use", "id": "t1", "name": "take_note", "input": {"note": obey(self.body)}}
            calls = self.body.get("tool_choice") == {"type": "any"}
            self.answer = [call if calls else {"type": "text", "text": obey(self.body)}]
        elif "/files" not in request.url.path:
            return JSONResponse({"type": "error", "error": {"message": "no such path"}}, 404)
        return await super().reply(request)


class Gemini(vendors.Gemini):
    def __init__(self, key=KEY):
        super().__init__(key)

    async def reply(self, request):
        if "enerateContent" in request.url.path:
            if f"/{MODEL}:" not in request.url.path:
                return JSONResponse({"error": {"code": 404, "message": f"no such model for {KEY}"}}, 404)
            call = {"functionCall": {"name": "take_note", "args": {"note": obey(self.body)}}}
            self.answer = [call if "toolConfig" in self.body else {"text": obey(self.body)}]
        elif "/files" not in request.url.path:
            return JSONResponse({"error": {"code": 404, "message": "no such path"}}, 404)
        return await super().reply(request)


MODELS = {"openai": Gpt, "anthropic": Claude, "gemini": Gemini}
