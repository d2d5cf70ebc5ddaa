"""A2A 1.0's protobuf messages to their JSON form and back, with the SDK's generated classes. Needs the `grpc` extra.

A field that only one of the two forms knows is dropped.
"""

from contextlib import suppress
from typing import Any, NamedTuple

from a2a.types import a2a_pb2
from google.protobuf import json_format, message_factory
from google.protobuf.message import Error as ProtobufError
from google.rpc import error_details_pb2, status_pb2

from partseal.model.part import Json
from partseal.protocols.a2a import v1
from partseal.protocols.a2a.dialect import STREAMING
from partseal.protocols.a2a.slots import Node
from partseal.protocols.a2a.statuses import ERROR_INFO, Status
from partseal.protocols.faults import Fault
from partseal.protocols.messages import Limits
from partseal.protocols.values import too_many_values

SLOWER_THAN_JSON = 8  # a conversion is work for a thread at an eighth of the size

# The libraries' own texts may quote content, so none is passed on.
_UNFIT = (ProtobufError, json_format.Error, ValueError, TypeError, OverflowError, RecursionError)
_VARINT, _SIZED = 0, 2
_FIXED = {1: 8, 5: 4}
_TENANT = b"\x0a"  # the first field of every request
_DETAILS = {each.full_name for each in error_details_pb2.DESCRIPTOR.message_types_by_name.values()}
# The specification wants these in JSON even when they are empty, which protobuf cannot say.
_ALWAYS: dict[Any, Node] = {a2a_pb2.ListTasksResponse: {"nextPageToken": "", "pageSize": 0, "totalSize": 0}}


class Method(NamedTuple):
    request: Any
    reply: Any
    streams: bool


METHODS = {
    each.name: Method(
        message_factory.GetMessageClass(each.input_type),
        message_factory.GetMessageClass(each.output_type),
        v1.METHODS[each.name] in STREAMING,
    )
    for each in a2a_pb2.DESCRIPTOR.services_by_name["A2AService"].methods
    if each.name in v1.METHODS
}


def count_values(kind: Any, data: bytes, limits: Limits) -> int:
    """Return how many values a message holds. Two bytes can make one, and the library has no bound on their number."""
    values, pending = 0, [(kind.DESCRIPTOR, 0, len(data))]
    while pending:
        descriptor, at, end = pending.pop()
        while at < end:
            tag, at = _varint(data, at)
            if (values := values + 1) > limits.values:
                raise too_many_values(limits)
            if tag & 7 in _FIXED:
                at += _FIXED[tag & 7]
                continue
            size, at = _varint(data, at)
            if tag & 7 == _SIZED and at + size <= end and tag < 1 << 32:
                field = descriptor.fields_by_number.get(tag >> 3)
                if field is not None and field.message_type is not None:
                    pending.append((field.message_type, at, at + size))
                at += size
            elif tag & 7 != _VARINT:
                raise _not_protobuf()
    return values


def to_json(kind: Any, data: bytes) -> Node:
    """Count the message's values first."""
    try:
        tree: Node = json_format.MessageToDict(kind.FromString(data))
    except _UNFIT:
        raise _not_protobuf() from None
    return _ALWAYS.get(kind, {}) | tree


def to_protobuf(kind: Any, tree: Json) -> bytes:
    try:
        data: bytes = json_format.ParseDict(tree or {}, kind(), ignore_unknown_fields=True).SerializeToString()
    except _UNFIT:
        raise Fault(f"has no form as protobuf's {kind.DESCRIPTOR.name}") from None
    return data


def first_tenant(head: bytes) -> str:
    """Return the tenant if a request begins with it, as every library writes it."""
    with suppress(Fault, ValueError):
        if head.startswith(_TENANT):
            size, at = _varint(head, 1)
            return head[at : at + size].decode()
    return ""


def write_details(status: Status) -> bytes:
    """Return a google.rpc.Status with those of the details that are Google's own types."""
    whole = status_pb2.Status(code=status.number, message=status.message)
    for detail in status.details:
        if detail["@type"] == ERROR_INFO and type(facts := detail.get("metadata")) is dict:
            detail = detail | {"metadata": {name: each for name, each in facts.items() if type(each) is str}}
        if str(detail["@type"]).rpartition("/")[2] in _DETAILS:
            with suppress(*_UNFIT):
                whole.MergeFrom(json_format.ParseDict({"details": [detail]}, status_pb2.Status(), True))
    data: bytes = whole.SerializeToString()
    return data


def read_details(data: bytes) -> tuple[Node, ...]:
    with suppress(*_UNFIT):
        details = status_pb2.Status.FromString(data).details
        return tuple(json_format.MessageToDict(each) for each in details if each.TypeName() in _DETAILS)
    return ()


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for place, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, at + place + 1
    raise _not_protobuf()


def _not_protobuf() -> Fault:
    return Fault("not the protobuf message of this method, or it nests too deep or holds a value that JSON cannot")
