"""The review page over other machines' logs. It has a file of its own, since Playwright keeps an event loop running."""

import asyncio

from tests.audit.test_fleet import PATIENT, fleet, founded  # noqa: F401
from tests.support.review import reviewing, signed_in


async def test_the_pages_cover_nodes_on_other_machines(fleet):  # noqa: F811
    sent = await fleet.hospital()

    def look():
        paths = (f"/patient?patient={PATIENT}", f"/message?message={sent}", "/entry?node=radiologist&number=1")
        with reviewing(fleet.where("core-gateway").sources()) as url, signed_in(url) as client:
            return [client.get(path).raise_for_status().text for path in (*paths, "/?decision=deny")]

    patient, journey, entry, _ = await asyncio.to_thread(look)
    assert '<th scope="row">radiologist' in patient and "NOT COVERED: authority" in patient
    assert "Delivered to radiologist" in journey and "policy-change" in entry
    assert "user:dana" in str(fleet.reads("radiologist"))
