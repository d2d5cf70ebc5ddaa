"""A stock client and a stock agent, with one gateway between them."""

import asyncio
import threading

import pytest

from partseal.model.errors import Unavailable
from tests.support.network import (
    SCAN,
    SEALED,
    answer_of,
    bill,
    content_of,
    edit_policy,
    message,
    raw,
    refusal,
    rpc,
    scan,
    task_of,
    text,
    withheld,
)


async def test_a_reader_gets_its_parts_filtered_and_otherwise_unchanged(net):
    agent = await net.edge("radiologist")
    response = await net.plain("intake", "radiologist").post("/", json=message(text("SSN 123-45-6789."), scan()))
    assert answer_of(response) == [text("noted")]
    assert agent.parts == [text("SSN [REDACTED]."), scan()]
    assert response.headers["cache-control"] == "no-store"


async def test_a_relay_gets_what_it_cannot_read_sealed(net):
    agent = await net.edge("coordinator")
    task_of(await net.plain("intake", "coordinator").post("/", json=message(text("hello"), scan(), bill())))
    assert [part.get("mediaType") for part in agent.parts] == [None, SEALED, SEALED]
    assert SCAN[2000:2064] not in content_of(agent.parts[1])
    assert b"Invoice" not in content_of(agent.parts[2])


@pytest.mark.parametrize(
    ("sender", "part", "metadata", "rule"),
    [
        ("intake", scan(), {"purpose_of_use": "treatment"}, "reader.not-allowed"),
        ("intake", raw(SCAN, "image/png"), {"purpose_of_use": "treatment"}, "reader.not-allowed"),
        ("intake", raw(b"%PDF-1.7\n\xff\xfe\x00\x01", "text/plain"), {}, "part.undeclared"),
        ("intake", text("x", security={"readers": "role:billing"}), {}, "reader.not-allowed"),
    ],
)
async def test_one_denied_part_refuses_the_message_and_is_named(net, sender, part, metadata, rule):
    agent = await net.edge("physician")
    response = await net.plain(sender, "physician").post("/", json=message(text("fine"), part, metadata=metadata))
    assert refusal(response) == (403, rule)
    assert agent.calls == []
    (entry,) = await net.entries("physician")
    assert (entry["decision"], entry["rules"][0]) == ("deny", rule)
    assert entry["id"] in response.text
    assert "(part 1)" in response.text


async def test_with_withhold_a_notice_takes_a_denied_parts_place(net):
    edit_policy(net, add="\ndenied-parts: withhold\n")
    agent = await net.edge("physician")
    task_of(await net.plain("intake", "physician").post("/", json=message(text("fine"), scan())))
    assert [withheld(part) for part in agent.parts] == [None, "reader.not-allowed"]


async def test_a_reply_is_judged_for_the_caller(net):
    agent = await net.edge("billing")
    agent.answer = lambda _: [bill("Balance: 12.00")]
    response = await net.plain("intake", "billing").post("/", json=message(text("balance?")))
    assert refusal(response) == (403, "reader.not-allowed")
    assert "12.00" not in response.text


async def test_metadata_names_and_error_text_pass_the_filters(net):
    agent = await net.edge("physician")
    agent.script = lambda call: (
        200,
        {},
        b'{"jsonrpc":"2.0","id":1,"error":{"code":-32603,"message":"no 987-65-4321"}}',
    )
    sent = message(text("hi", about="123-45-6789") | {"filename": "123-45-6789.txt"}, metadata={"n": "123-45-6789"})
    response = await net.plain("intake", "physician").post("/", json=sent)
    assert "6789" not in str({**agent.messages[0], "messageId": ""})
    assert response.json()["error"]["message"] == "no [REDACTED]"


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"messageId": "123-45-6789"}, "content.blocked"),
        ({"metadata": {"purpose_of_use": "123-45-6789"}}, "content.blocked"),
    ],
)
async def test_an_id_or_purpose_that_a_filter_would_change_refuses_the_message(net, fields, rule):
    agent = await net.edge("physician")
    response = await net.plain("intake", "physician").post("/", json=message(text("hi"), **fields))
    assert refusal(response) == (403, rule)
    assert "123-45-6789" not in str(await net.entries("physician"))
    assert agent.calls == []


async def test_no_call_follows_a_long_one_on_its_connection_to_the_agent(net):
    agent = await net.edge("physician")
    for words in (10, 20_000):
        task_of(await net.plain("intake", "physician").post("/", json=message(text("word " * words))))
    assert [each.get("connection") for each in agent.headers] == [None, "close"]


async def test_the_agent_gets_the_verified_caller_and_none_of_its_credentials(net):
    agent = await net.edge("physician")
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    headers = {"partseal-caller": "radiologist", "cookie": "a=b", "x-note": "secret", "traceparent": trace}
    headers["a2a-extensions"] = "urn:example:one"
    task_of(await net.plain("intake", "physician").post("/", json=message(text("hi")), headers=headers))
    (seen,) = agent.headers
    assert (seen["partseal-caller"], seen["traceparent"], seen["a2a-version"]) == ("intake", trace, "1.0")
    assert seen["a2a-extensions"] == "urn:example:one"
    assert not {"cookie", "x-note"} & seen.keys()


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"jsonrpc":"2.0","id":1,"method":"SendMessage","params":{}}'])
async def test_a_malformed_message_never_reaches_the_agent(net, body):
    agent = await net.edge("physician")
    response = await net.plain("intake", "physician").post(
        "/", content=body, headers={"content-type": "application/json"}
    )
    assert response.status_code == 400
    assert "error" in response.json()
    assert agent.calls == []


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_body_over_the_limit_is_refused(net, chunked):
    agent = await net.edge("physician", limits={"max_body": 1000})

    async def pieces():
        yield b" " * 2000

    response = await net.plain("intake", "physician").post("/", content=pieces() if chunked else b" " * 2000)
    assert refusal(response) == (413, "body.too-large")
    assert agent.calls == []


async def test_a_route_that_is_not_a2a_is_refused_unless_it_is_listed(net):
    await net.edge("physician", pass_routes=["GET /healthz"])
    client = net.plain("intake", "physician")
    assert refusal(await client.get("/admin")) == (404, "route.unknown")
    assert (await client.get("/healthz")).status_code == 200
    assert (await net.entries("physician"))[-1]["detail"] == {"uninspected": "GET /healthz"}


async def test_a_reply_of_unknown_shape_is_refused(net):
    agent = await net.edge("physician")
    agent.script = lambda call: {"surprise": "SSN 123-45-6789"}
    response = await net.plain("intake", "physician").post("/", json=message(text("hi")))
    assert response.status_code == 502
    assert "123-45" not in response.text


@pytest.mark.parametrize("broken", ["engine", "audit", "store"])
@pytest.mark.parametrize("error", [Unavailable("broken"), RuntimeError("SSN 123-45-6789")])
async def test_when_the_engine_log_or_store_fails_nothing_is_forwarded(net, monkeypatch, capfd, broken, error):
    agent = await net.edge("physician")
    node, client, sent = net.node("physician"), net.plain("intake", "physician"), message(text("hi"))

    async def fail(*arguments):
        raise error

    target, method = {
        "engine": (node.policy.engine, "decide"),
        "audit": (node.audit, "record"),
        "store": (node.store, "claim"),
    }[broken]
    with monkeypatch.context() as patched:
        patched.setattr(type(target), method, fail)
        response = await client.post("/", json=sent)
    assert response.status_code == 503
    assert "123-45" not in response.text + "".join(capfd.readouterr())
    assert agent.calls == []
    task_of(await client.post("/", json=sent))


async def test_the_decision_is_on_disk_before_the_agent_is_called(net):
    agent = await net.edge("physician")
    on_disk = []

    async def script(call):
        net.gateways, running = {}, net.gateways
        on_disk.extend(await net.entries("physician"))
        net.gateways = running
        return agent.usual(call)

    agent.script = script
    sent = message(text("hi"))
    task_of(await net.plain("intake", "physician").post("/", json=sent))
    assert [entry["message_id"] for entry in on_disk] == [sent["params"]["message"]["messageId"]]
    (delivery,) = await net.entries("physician", "delivery")
    assert delivery["detail"] == {"of": on_disk[0]["id"], "outcome": "delivered", "status": 200}


async def test_a_message_runs_once_also_at_once_and_after_a_restart(net):
    agent = await net.edge("physician")
    client, sent = net.plain("intake", "physician"), message(text("hi"))
    responses = await asyncio.gather(*(client.post("/", json=sent) for _ in range(8)))
    assert sorted(response.status_code for response in responses) == [200] + [409] * 7
    await net.stop("physician")
    await net.gateway("physician", upstream=net.url("physician-agent", "http"))
    assert refusal(await net.plain("intake", "physician").post("/", json=sent)) == (409, "message.replayed")
    assert len(agent.calls) == 1
    task_of(await net.plain("billing", "physician").post("/", json=sent))


async def test_only_a_message_that_provably_never_arrived_may_be_sent_again(net):
    from tests.support.network import Agent

    await net.gateway("physician", upstream=net.url("agent", "http"), limits={"agent_timeout": 0.5})
    client, sent = net.plain("intake", "physician"), message(text("hi"))
    assert refusal(await client.post("/", json=sent)) == (502, "upstream.unreachable")
    agent = Agent()
    agent.script = lambda call: asyncio.sleep(60)
    await net.serve("agent", agent)
    assert refusal(await client.post("/", json=sent)) == (502, "upstream.timeout")
    assert refusal(await client.post("/", json=sent)) == (409, "message.replayed")


async def test_somebody_elses_task_looks_like_one_that_does_not_exist(net):
    agent = await net.edge("physician")
    owner, other = net.plain("intake", "physician"), net.plain("billing", "physician")
    task = task_of(await owner.post("/", json=message(text("hi"))))
    assert task_of(await owner.post("/", json=rpc("GetTask", {"id": task["id"]})))["id"] == task["id"]
    before = len(agent.calls)
    for make in (
        lambda id: rpc("GetTask", {"id": id}),
        lambda id: rpc("CancelTask", {"id": id}),
        lambda id: rpc("SubscribeToTask", {"id": id}),
        lambda id: rpc("ListTaskPushNotificationConfigs", {"taskId": id}),
        lambda id: message(text("hi"), taskId=id),
        lambda id: message(text("hi"), referenceTaskIds=[id]),
    ):
        theirs, nobodys = [(await other.post("/", json=make(id))) for id in (task["id"], "no-such-task")]
        assert theirs.json()["error"]["code"] == -32001
        assert (theirs.status_code, theirs.json()) == (nobodys.status_code, nobodys.json())
    assert len(agent.calls) == before


@pytest.mark.parametrize("caller_contexts", [True, False])
async def test_a_context_answers_only_to_its_owner(net, caller_contexts):
    await net.edge("physician", caller_contexts=caller_contexts)
    owner, other = net.plain("intake", "physician"), net.plain("billing", "physician")
    context = task_of(await owner.post("/", json=message(text("hi"))))["contextId"]
    task_of(await owner.post("/", json=message(text("again"), contextId=context)))
    assert (await other.post("/", json=message(text("hi"), contextId=context))).json()["error"]["code"] == -32001
    assert ("result" in (await other.post("/", json=message(text("hi"), contextId="mine"))).json()) == caller_contexts
    assert "error" in (await owner.post("/", json=message(text("hi"), contextId="mine"))).json()


async def test_a_task_has_a_bounded_number_of_turns(net, monkeypatch):
    monkeypatch.setattr("partseal.node.tasks.MAX_TURNS", 2)
    await net.edge("physician")
    client = net.plain("intake", "physician")
    task = task_of(await client.post("/", json=message(text("one"))))
    task_of(await client.post("/", json=message(text("two"), taskId=task["id"])))
    assert refusal(await client.post("/", json=message(text("three"), taskId=task["id"]))) == (413, "task.too-long")


async def test_a_list_shows_only_the_callers_own_tasks(net):
    await net.edge("physician")
    clients = [net.plain(name, "physician") for name in ("intake", "billing")]
    tasks = [task_of(await client.post("/", json=message(text("hi")))) for client in clients]
    for client, task in zip(clients, tasks, strict=True):
        listed = task_of(await client.post("/", json=rpc("ListTasks", {})))
        assert ([each["id"] for each in listed["tasks"]], listed["totalSize"]) == ([task["id"]], 1)


async def test_a_fetch_cannot_be_answered_with_another_task(net):
    agent = await net.edge("physician")
    owner, other = net.plain("intake", "physician"), net.plain("billing", "physician")
    theirs, own = [task_of(await client.post("/", json=message(text("hi")))) for client in (other, owner)]
    agent.script = lambda call: theirs
    assert (await owner.post("/", json=rpc("GetTask", {"id": own["id"]}))).json()["error"]["code"] == -32001


async def test_an_echo_goes_back_to_its_sender_who_is_no_reader_also_in_a_later_fetch(net):
    await net.edge("radiologist")
    client = net.plain("intake", "radiologist")
    task = task_of(
        await client.post("/", json=message(scan(), metadata={"purpose_of_use": "treatment", "patient_id": 7}))
    )
    fetched = task_of(await client.post("/", json=rpc("GetTask", {"id": task["id"]})))
    assert task["history"][0]["parts"] == fetched["history"][0]["parts"] == [scan()]
    entries = await net.entries("radiologist")
    assert {entry["purpose"] for entry in entries} == {"treatment"}
    assert len({entry["patient"] for entry in entries}) == 1


async def test_other_bytes_in_an_echos_place_are_not_an_echo(net):
    agent = await net.edge("radiologist")

    def swap(call):
        call["params"]["message"]["parts"] = [raw(SCAN + b"\0\0", "application/dicom")]
        return agent.usual(call)

    agent.script = swap
    response = await net.plain("intake", "radiologist").post("/", json=message(scan()))
    assert refusal(response) == (403, "reader.not-allowed")


async def test_an_echo_keeps_its_label_when_the_agent_drops_its_metadata(net):
    agent = await net.edge("billing")
    agent.answer = lambda sent: [text(sent["parts"][0]["text"])]
    task_of(await net.plain("intake", "billing").post("/", json=message(bill())))
    reply = (await net.entries("billing"))[-1]
    assert {part["label"]["confidentiality"] for part in reply["parts"]} == {"high"}


async def test_an_echo_that_cannot_go_back_becomes_a_notice(net):
    edit_policy(net, "role: intake", "caches: true, role: intake")
    edit_policy(net, "max-size: 512 MiB", "derived: none")
    await net.edge("radiologist")
    task = task_of(await net.plain("intake", "radiologist").post("/", json=message(scan())))
    assert withheld(task["history"][0]["parts"][0]) == "node.caches"


async def test_a_stored_task_is_judged_again_under_the_policy_of_the_day(net):
    agent = await net.edge("radiologist")
    agent.answer = lambda _: [raw(b"ID3\x04\0\0\0\0\0\0" + bytes(range(256)), "audio/mpeg")]
    client = net.plain("physician", "radiologist")
    task = task_of(await client.post("/", json=message(text("hi"))))
    edit_policy(net, "readers: role:clinician", "readers: role:radiologist")
    await net.node("radiologist").policy.refresh()
    assert refusal(await client.post("/", json=rpc("GetTask", {"id": task["id"]}))) == (403, "reader.not-allowed")


async def test_shadow_mode_records_a_denial_and_lets_it_through(net):
    agent = await net.edge("physician", shadow=True)
    task_of(await net.plain("intake", "physician").post("/", json=message(scan())))
    assert agent.parts == [scan()]
    entry = (await net.entries("physician"))[0]
    assert (entry["decision"], entry["shadow"], entry["rules"]) == ("deny", True, ["reader.not-allowed"])


async def test_a_rate_limit_is_for_each_principal(net):
    await net.edge("physician", limits={"rate": 0.001, "burst": 2})
    client = net.plain("intake", "physician")
    statuses = [(await client.post("/", json=message(text("hi")))).status_code for _ in range(3)]
    assert statuses == [200, 200, 429]
    task_of(await net.plain("billing", "physician").post("/", json=message(text("hi"))))


async def test_a_principal_that_left_the_policy_is_refused_even_a_card(net):
    edit_policy(net, "  researcher:", "  somebody-else:")
    await net.edge("physician")
    response = await net.plain("researcher", "physician").get("/.well-known/agent-card.json")
    assert response.status_code == 403 and "principal.unknown" in response.text


async def test_the_card_names_the_gateway_once_under_its_prefix(net):
    await net.edge("physician", public_url="https://front.example/agents/physician")
    for path in ("", "/agents/physician"):
        card = (await net.plain("intake", "physician").get(f"{path}/.well-known/agent-card.json")).json()
        base = "https://front.example/agents/physician/"
        assert [each["url"] for each in card["supportedInterfaces"]] == [base, base + "partseal/rest"]


@pytest.mark.parametrize("where", ["data", "metadata"])
async def test_a_lot_of_json_is_filtered_off_the_event_loop(net, monkeypatch, where):
    agent = await net.edge("physician")
    rules, threads = type(net.node("physician").policy.engine.policy.content), set()
    method = "filter" if where == "data" else "scrub"
    real = getattr(rules, method)
    monkeypatch.setattr(rules, method, lambda *given: (threads.add(threading.current_thread()), real(*given))[1])
    lot = {"notes": ["a note"] * 50_000, "ssn": "123-45-6789"}
    sent = message({"data": lot}) if where == "data" else message(text("hi"), metadata=lot)
    task_of(await net.plain("intake", "physician").post("/", json=sent))
    assert agent.calls and threads - {threading.current_thread()}
