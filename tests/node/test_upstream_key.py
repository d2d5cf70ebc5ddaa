"""The credential that an agent wants from its own gateway."""

import pytest
from structlog.testing import capture_logs

from partseal.model.errors import BadUpstream, InputError
from partseal.node.exchange import Answer
from partseal.node.upstream_key import UpstreamKey
from partseal.protocols.messages import HttpRequest
from partseal.settings.config import load_config
from tests.support.network import answer_of, message, refusal, text
from tests.support.proxies import behind_envoy

KEY = "k3y-of-the-agent-0123456789"


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "agent.key").write_text(KEY + "\n")
    return tmp_path / "agent.key"


@pytest.fixture(params=["gateway", "envoy"])
def start(net, request):
    async def started(**settings):
        if request.param == "envoy":
            return await behind_envoy(net, **settings), net.plain("intake", at="proxy")
        return await net.edge("radiologist", **settings), net.plain("intake", at="radiologist")

    return started


def hello(client, **options):
    return client.post("/", json=message(text("hello")), **options)


async def test_the_agent_gets_the_key_that_is_in_the_file_now_and_never_the_callers(start, key_file):
    agent, intake = await start(upstream_key_file=key_file, pass_headers="authorization")
    assert answer_of(await hello(intake, headers={"authorization": "Bearer mine"}))
    key_file.unlink()
    sent = message(text("hello"))
    assert refusal(await intake.post("/", json=sent)) == (502, "upstream.unreachable")
    key_file.write_bytes(b"\xef\xbb\xbfBearer second \r\n")
    assert answer_of(await intake.post("/", json=sent))
    assert [each["authorization"] for each in agent.headers] == [f"Bearer {KEY}", "Bearer second"]


async def test_another_header_holds_the_bare_key(start, key_file):
    agent, intake = await start(upstream_key_file=key_file, upstream_key_header="X-API-Key")
    assert answer_of(await hello(intake))
    assert agent.headers[0]["x-api-key"] == KEY and "authorization" not in agent.headers[0]


async def test_an_agent_that_wants_a_credential_is_reported_with_the_setting(start):
    agent, intake = await start()
    for status in (401, 403):
        agent.script = lambda call, status=status: (status, {}, b"no")
        response = await hello(intake)
        assert refusal(response) == (502, "upstream.unauthorized")
        assert f"answered {status}" in response.text and "set upstream-key-file" in response.text


async def test_a_key_that_the_agent_repeats_reaches_no_caller_or_log(net, start, key_file):
    agent, intake = await start(upstream_key_file=key_file)
    with capture_logs() as logged:
        agent.answer = lambda _: [text(f"you sent {KEY}")]
        repeated = await hello(intake)
        agent.script = lambda call: (401, {}, f"{KEY} is wrong".encode())
        refused = await hello(intake)
    assert [refusal(each)[1] for each in (repeated, refused)] == ["reply.holds-key", "upstream.unauthorized"]
    assert KEY not in f"{repeated.text}{refused.text}{logged}{await net.entries('radiologist')}"


@pytest.mark.parametrize(("key", "status"), [("sk-real-1", 502), ("placeholder", 200), ("sk-1234", 200)])
async def test_a_short_key_is_looked_for_unless_it_could_be_a_word(start, key_file, key, status):
    key_file.write_text(key)
    agent, intake = await start(upstream_key_file=key_file)
    agent.answer = lambda _: [text(f"you sent {key}")]
    assert (await hello(intake)).status_code == status


async def test_a_key_is_found_across_chunks(key_file):
    chunks = iter([KEY[:5], KEY[5:9], KEY[9:]])

    async def read():
        return next(chunks).encode()

    async def agent(request, caller):
        return Answer(200, {}, read, lambda: None)

    key = UpstreamKey(load_config(home="home", name="a", upstream_key_file=key_file))
    answer = await key.ask(agent, HttpRequest("GET", "/", {}, b""), "intake")
    assert await answer.read() and await answer.read()
    with pytest.raises(BadUpstream, match="holds-key"):
        await answer.read()


async def test_the_next_node_does_not_get_the_key(net, key_file):
    heard = []

    def tap(app):
        async def tapped(scope, receive, send):
            heard.append(scope["headers"])
            await app(scope, receive, send)

        return tapped

    await net.edge("radiologist", wrap=tap)
    await net.edge("core-gateway", peers=net.urls("radiologist"), upstream_key_file=key_file)
    assert answer_of(await net.plain("intake", at="core-gateway").post("/to/radiologist/", json=message(text("hi"))))
    assert heard and KEY not in str(heard)


@pytest.mark.parametrize("content", [b"", f"{KEY}\n{KEY}".encode(), KEY.encode("utf-16"), f"“{KEY}”".encode()])
def test_a_file_that_is_not_one_key_stops_the_start(key_file, content):
    key_file.write_bytes(content)
    with pytest.raises(InputError, match=r"agent\.key: .* one line") as raised:
        UpstreamKey(load_config(home="home", name="a", upstream_key_file=key_file))
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"upstream_key_header": "x-api-key"}, "needs"),
        ({"upstream_key_file": "key", "upstream_key_header": "Partseal-Caller"}, "another use"),
    ],
)
def test_a_header_that_cannot_work_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        load_config(home="home", name="a", **settings)
