"""Near misses and general types, sent to a real edge whose agent may read ordinary text and no health records."""

import json

from tests.support.network import edit_policy, message, raw, refusal, task_of, text

STRICTER = """modalities:
  clinical: {match: {media: text/*, category: clinical}, compliance: hipaa}
  fhir: {match: {media: application/fhir+json}, compliance: hipaa}"""
RECORD = {"resourceType": "Condition", "code": {"text": "asthma"}}


async def test_none_of_them_reaches_the_agent(net, connect):
    edit_policy(net, "modalities:", STRICTER)
    agent, client = await connect("intake", "researcher")
    for part, refused in [
        (text("asthma", content_category="clinical-note"), (403, "category.undeclared")),
        ({"data": {"a": 1}, "metadata": {"content_category": "clinical"}}, (403, "category.undeclared")),
        ({"url": "https://pacs.example/1.DCM?token=a"}, (403, "reader.not-allowed")),
        ({"data": RECORD}, (403, "reader.not-allowed")),
        (raw(json.dumps(RECORD).encode()), (403, "reader.not-allowed")),
        (raw("Zoë has 123-45-6789".encode("latin-1"), "text/plain"), (403, "part.unreadable")),
    ]:
        assert refusal(await client.post("/", json=message(part))) == refused
    assert agent.messages == []
    ordinary = [{"url": "https://a.example/page.html"}, {"data": {"a": 1}, "mediaType": "application/problem+json"}]
    task_of(await client.post("/", json=message(*ordinary)))
    assert agent.parts == ordinary
