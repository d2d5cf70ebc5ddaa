"""A refusal as MCP has it: for a tool call a result that the model reads, and otherwise a JSON-RPC error."""

from partseal.model.errors import Refused
from partseal.model.part import Json
from partseal.protocols.mcp.blocks import text_block
from partseal.protocols.mcp.headers import MISMATCH
from partseal.protocols.service import refusal_text

_REFUSED = -32010
_CODES = {MISMATCH: -32020, "route.unknown": -32601, "request.not-json": -32700}
_FOR_THE_CLIENT = (401, 404, 429)  # it must sign in, begin a new session or wait, which a model cannot do
_NOT_ALLOWED = "The tool did not run, and the same call will be refused again. Leave out the protected data, \
use another tool, or tell the user that the policy does not allow this."
_NOT_SHOWN = "The tool ran, but its result cannot be shown to you. Do not repeat the call. Ask for less, \
use another tool, or tell the user."
_FAILED = "The call could not be completed. Use another tool, or tell the user."


def as_result(error: Refused, call_id: Json, *, current: bool) -> Json:
    """Return the answer to a tool call, or None if the refusal is not for the model."""
    if error.status in _FOR_THE_CLIENT:
        return None
    advice = _NOT_SHOWN if error.agent_ran else _NOT_ALLOWED if error.status == 403 else _FAILED
    result = {"content": [text_block(f"{refusal_text(error)}\n{advice}")], "isError": True}
    result |= {"_meta": {"partseal": _details(error)}, **({"resultType": "complete"} if current else {})}
    return {"jsonrpc": "2.0", "id": call_id, "result": result}


def as_error(error: Refused, call_id: Json) -> Json:
    invalid = -32602 if error.reason.startswith("params") else -32600
    code = _CODES.get(error.rule, invalid if error.status == 400 else _REFUSED)
    details = {"code": code, "message": refusal_text(error), "data": {"partseal": _details(error)}}
    return {"jsonrpc": "2.0", "id": call_id, "error": details}


def _details(error: Refused) -> Json:
    return {"rules": [*error.rules], "auditId": error.audit_id, "ran": error.agent_ran}
