"""Gemini's resumable upload, by Google's own client, through a real edge."""

import asyncio
import io

import httpx
import pytest
from google.genai import errors

from tests.integration.services.test_gemini import ask, client
from tests.support.network import SCAN
from tests.support.vendors import KEY, PDF, SSN, Gemini
from tests.support.vendors import site as site
from tests.support.vendors import vendors_home as vendors_home

START = {"x-goog-upload-command": "start", "x-goog-upload-header-content-type": "text/plain"}
FINISH = {"x-goog-upload-command": "upload, finalize", "x-goog-upload-offset": "0"}


def upload(site, content, media_type, name="private"):
    return client(site, name).files.upload(file=io.BytesIO(content), config={"mime_type": media_type})


async def test_a_file_is_filtered_both_ways(site):
    await site.start(Gemini)
    file = await upload(site, f"SSN {SSN}".encode(), "text/plain")
    assert site.private.files == {file.name: b"SSN [REDACTED]"}
    files = client(site).files
    await asyncio.to_thread(site.client.files.upload, file=io.BytesIO(b"more"), config={"mime_type": "text/plain"})
    site.private.files[file.name] = SSN.encode()
    assert await files.download(file=file.name) == b"[REDACTED]"
    assert (await files.get(name=file.name)).create_time.year == 2026
    assert [each.name async for each in await files.list()] == [file.name, "files/f1"]
    await files.delete(name=file.name)
    assert site.private.requests[-1].method == "DELETE"


async def test_a_file_goes_only_to_its_readers_and_its_uri_has_its_label(site):
    await site.start(Gemini)
    with pytest.raises(errors.ClientError, match="403"):
        await upload(site, SCAN, "text/plain", "cheap")
    assert len(site.cheap.requests) == 1 and not site.cheap.files
    file = await upload(site, PDF, "application/pdf")
    file.mime_type = "text/plain"
    await ask(site, file)
    with pytest.raises(errors.ClientError, match="the public"):
        await ask(site, file, tools=[{"url_context": {}}])


async def test_an_upload_s_url_holds_no_key_and_opens_nothing_else(site):
    await site.start(Gemini)
    async with httpx.AsyncClient(trust_env=False) as http:
        base, headers = site.base("private"), START | {"x-goog-api-key": site.token}
        url = (await http.post(f"{base}/upload/v1/files", json={"file": {}}, headers=headers)).headers[
            "x-goog-upload-url"
        ]
        assert url.startswith(base) and KEY not in url and site.token not in url
        ticket = url.rpartition("&")[2]
        for other in (f"{base}/v1/models?pageSize=1&{ticket}", url.replace("private", "cheap"), url[:-1]):
            assert (await http.post(other, content=b"a", headers=FINISH)).status_code == 401
        assert (await http.post(url, content=b"a", headers=FINISH)).status_code == 200


async def test_in_front_of_a_server_an_upload_is_its_caller_s_and_nothing_is_listed(site):
    await site.in_front_of(Gemini)
    doctor, nurse = site.plain("doctor", "private"), site.plain("nurse", "private")
    url = (await doctor.post("/upload/v1/files", json={"file": {}}, headers=START)).headers["x-goog-upload-url"]
    assert url.startswith(site.url("private"))
    assert [(await each.post(url, content=b"a", headers=FINISH)).status_code for each in (nurse, doctor)] == [404, 200]
    assert (await nurse.get("/v1/files")).status_code == 403
