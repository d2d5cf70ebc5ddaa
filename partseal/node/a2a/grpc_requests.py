"""A request that came by gRPC, as the JSON-RPC call that the codec reads. Needs the `grpc` extra."""

from urllib.parse import unquote

import orjson

from partseal.model.formula import fold
from partseal.node.bodies import weight_of
from partseal.node.call import Call
from partseal.node.exchange import heavy
from partseal.protocols.a2a import protobuf
from partseal.protocols.a2a.translation import GRPC, GRPC_SERVICE, PATHS
from partseal.protocols.faults import AMBIGUOUS, Fault
from partseal.protocols.messages import HttpRequest

_COPIES = 6  # as it came, in the arena, and three times in base64
_PER_VALUE = 400  # bytes of memory: in protobuf's arena, in Python, and as text


async def as_jsonrpc(call: Call, request: HttpRequest) -> HttpRequest:
    name, limits, holding = request.target.removeprefix(GRPC_SERVICE), call.node.limits, call.holding
    kind, work = protobuf.METHODS[name].request, len(request.body) * protobuf.SLOWER_THAN_JSON

    def convert() -> tuple[bytes, int]:
        params = protobuf.to_json(kind, request.body)
        word, recipient, tenant, *_ = [*str(params.get("tenant", "")).split("/", 2), "", ""]
        if word == "to" and recipient:
            if fold(unquote(recipient)) != call.leg.recipient.name:
                raise Fault("names the recipient, so it must stand once, and first", "tenant", rule=AMBIGUOUS)
            del params["tenant"]
            params |= {"tenant": tenant} if tenant else {}
        body = orjson.dumps({"jsonrpc": "2.0", "id": 1, "method": name, "params": params})
        return body, weight_of(body, limits)

    try:
        values = await heavy(work, protobuf.count_values, kind, request.body, limits)
        weight = _COPIES * len(request.body) + _PER_VALUE * values
        holding.check(weight)
        await holding.resize(weight)
        body, weight = await heavy(work, convert)
    except Fault as fault:
        raise fault.of_caller() from None
    holding.check(weight)
    await holding.resize(len(request.body) + weight)
    return HttpRequest("POST", PATHS[GRPC], {**request.headers, "content-type": "application/json"}, body)
