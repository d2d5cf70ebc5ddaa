"""A summary reaches one who may not read its source by way of the transformer that a release names, and only so."""

from tests.support.journeys import Map
from tests.support.network import refusal, text
from tests.support.ward import SUMMARY


async def test_an_agents_summary_goes_through_the_transformer_if_its_release_lifts_all_that_stands_in_the_way(own_ward):
    ward = own_ward
    links = Map(ward, [("doctor", "deidentifier", 1), ("deidentifier", "vendor", 1), ("doctor", "vendor", 1)])
    transformer = await ward.edge("deidentifier", **links("deidentifier"))
    transformer.answer = lambda _: [text("somebody broke a bone")]
    await ward.start("vendor")
    await ward.start("doctor", routes={}, **links("doctor"))
    turn = await ward.turn("archive", text("Ms Rivera broke her wrist"))
    onward = await ward.turn(turn, text(SUMMARY), to="vendor")
    assert transformer.parts[0]["text"] == SUMMARY and onward.sent["parts"] == [text("somebody broke a bone")]

    await turn.read_chart()
    assert refusal(await turn.send("vendor")) == (403, "reader.not-allowed") and len(transformer.calls) == 1
