"""Only the beginning of a conversation keeps its old label, and never the whole of a call."""

from tests.support.network import edit_policy
from tests.support.openai_mock import OpenAIMock
from tests.support.outbound import Server, net, outbound_home, service, start_edge  # noqa: F401


async def test_a_prompt_that_went_before_a_read_is_derived_when_it_is_sent_again(net):  # noqa: F811
    edit_policy(net, "id:peer OR id:api", "id:agent OR id:api")
    api, vendor = await service(net, "api", Server()), await service(net, "vendor", OpenAIMock(), "openai")
    client = await start_edge(net, {"api": api, "vendor": vendor})
    prompt = {"model": "m", "messages": [{"role": "user", "content": "yes"}]}
    assert (await client.post("/to/vendor/chat/completions", json=prompt)).status_code == 200
    assert (await client.get("/to/api/charts/1")).status_code == 200
    assert (await client.post("/to/vendor/chat/completions", json=prompt)).status_code == 403
    prompt["messages"].append({"role": "user", "content": []})
    assert (await client.post("/to/vendor/chat/completions", json=prompt)).status_code == 403
