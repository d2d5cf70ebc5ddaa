import random

import pytest
from a2a.types import SendMessageRequest
from a2a.utils.errors import A2A_ERROR_MAPPING, JSON_RPC_ERROR_CODE_MAP

from partseal.protocols.a2a import protobuf, statuses
from partseal.protocols.a2a.cards import Interface, interfaces_of, rewrite_card
from partseal.protocols.a2a.dialect import Operation
from partseal.protocols.a2a.routes import Routes
from partseal.protocols.a2a.translation import GRPC, JSONRPC, REST, Asked, as_rest, read_call, with_own_paths
from partseal.protocols.faults import Fault
from partseal.protocols.messages import HttpRequest, Limits

ROUTES = with_own_paths(Routes())
LIKE = HttpRequest("POST", "/", {"content-type": "application/json"}, b"")
GATEWAY = "https://gateway.example"
SENT = {"message": {"messageId": "m", "parts": [{"data": {"a": [1.5, None, {"b": "c"}]}}, {"raw": "+/8="}]}}


@pytest.mark.parametrize(
    "asked",
    [
        Asked(Operation.SEND, SENT),
        Asked(Operation.GET_TASK, {"id": "a b?c#d&é", "historyLength": 0}),
        Asked(Operation.LIST_TASKS, {"pageToken": "a+b=&", "includeArtifacts": False, "pageSize": 3}),
        Asked(Operation.PUSH_CREATE, {"taskId": "t", "id": "w", "url": "https://hook.example"}),
        Asked(Operation.PUSH_DELETE, {"taskId": "t", "id": "w"}),
    ],
    ids=lambda asked: asked.operation,
)
def test_a_call_means_the_same_in_rest(asked):
    assert read_call(as_rest(asked, LIKE, "/rest", ROUTES), ROUTES) == asked


@pytest.mark.parametrize("task", ["", "..", "a/b", "other:subscribe", "other/pushNotificationConfigs", "a%2Fb"])
def test_an_id_that_would_make_another_rest_call_is_not_written(task):
    assert as_rest(Asked(Operation.GET_TASK, {"id": task}), LIKE, "", ROUTES) is None


def test_each_error_of_a2a_has_the_status_and_reason_that_the_sdk_gives_it():
    own = {kind: code for kind, code in JSON_RPC_ERROR_CODE_MAP.items() if code > -32100}
    assert len(own) >= 9
    for kind, code in own.items():
        status = statuses.of_jsonrpc({"code": code, "message": "no"})
        assert (status.as_rest()["code"], status.name, status.details[0]["reason"]) == A2A_ERROR_MAPPING[kind]
        assert statuses.of_rest(status.as_rest(), 400).as_jsonrpc()["code"] == code


def test_no_status_is_lost_on_its_way_through_jsonrpc():
    for name in statuses.STATUSES:
        assert statuses.of_jsonrpc(statuses.Status(name, "no").as_jsonrpc()).name == name


def test_values_are_counted_at_every_depth_and_a_file_is_one():
    nested = protobuf.to_protobuf(SendMessageRequest, {"metadata": {"a": [[0] * 100]}})
    file = protobuf.to_protobuf(SendMessageRequest, {"message": {"parts": [{"raw": "CgAKAAoA" * 1000}]}})
    assert protobuf.count_values(SendMessageRequest, file, Limits()) == 3
    with pytest.raises(Fault, match="at most 100 values"):
        protobuf.count_values(SendMessageRequest, nested, Limits(values=100))


def test_damaged_protobuf_is_read_or_is_a_fault():
    whole, chance, faults = protobuf.to_protobuf(SendMessageRequest, SENT), random.Random(1), 0
    assert protobuf.to_json(SendMessageRequest, whole) == SENT
    for _ in range(3000):
        data = bytearray(whole)
        at = chance.randrange(len(data))
        data[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(12))
        try:
            protobuf.first_tenant(bytes(data))
            protobuf.count_values(SendMessageRequest, bytes(data), Limits())
            protobuf.to_json(SendMessageRequest, bytes(data))
        except Fault:
            faults += 1
    assert 0 < faults < 3000


def card(url, binding, version="1.0", **more):
    interface = {"url": url, "protocolBinding": binding, "protocolVersion": version, **more}
    return {"name": "a", "supportedInterfaces": [interface]}


def served(card, speaks=(JSONRPC, REST, GRPC), tenant=""):
    options = {"routes": ROUTES, "schemes": {}, "signer": None, "trusted": None, "push": False}
    grpc = Interface(GRPC, "gateway.example:1", tenant)
    found = rewrite_card(card, base_url=GATEWAY, speaks=speaks, grpc=grpc, **options)["supportedInterfaces"]
    return [(each["protocolBinding"], each.get("tenant")) for each in found]


def test_a_card_gains_only_what_can_be_translated():
    assert served(card("http://a/", JSONRPC)) == [(JSONRPC, None), (REST, None), (GRPC, None)]
    assert served(card("http://a/", JSONRPC, "0.3")) == [(JSONRPC, None)]
    assert served(card("http://a/", JSONRPC), speaks=()) == [(JSONRPC, None), (GRPC, None)]
    assert served(card("a:1", GRPC, tenant="acme"), tenant="to/a") == [(JSONRPC, "acme"), (GRPC, "to/a/acme")]


@pytest.mark.parametrize(
    ("url", "place"),
    [("a:50051", "grpc:50051"), ("[::1]:7", "grpc:7"), ("https://a/a2a/grpc", "grpcs:443"), ("dns:///a:7", "grpc:7")],
)
def test_a_card_gives_grpcs_port_and_never_its_host(url, place):
    assert interfaces_of(card(url, GRPC), base_url=GATEWAY, routes=ROUTES, agent_root="") == [Interface(GRPC, place)]
