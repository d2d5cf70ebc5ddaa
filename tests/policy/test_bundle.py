import asyncio
import gzip
import io
import json
import shutil
import subprocess
import tarfile
import urllib.request
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from partseal.model.errors import InputError, Unavailable
from partseal.model.label import Facts, Label
from partseal.node.node import Node
from partseal.policy import bundle as live_module
from partseal.policy import signed_bundle
from partseal.policy.bundle import LivePolicy
from partseal.policy.signed_bundle import new_key_pair, read_key, write_bundle
from partseal.settings.config import load_config
from tests.support.authority import make_home
from tests.support.policies import HEALTH_CARE, engine_of, opa_server, path_in, policy_of
from tests.support.programs import ROOT, free_port, program

TEAM = 'package partseal.teams.mine\n\ndeny contains "team.no-ads" if input.purpose == "ads"\n'
STRICT = HEALTH_CARE.replace("confidentiality: low", "confidentiality: high")


class Site:
    def __init__(self, folder):
        self.file, self.key, self.public = folder / "bundle.tar.gz", folder / "key.pem", folder / "key.pub"
        self.state = folder / "state"
        for path, pem in zip((self.key, self.public), new_key_pair(), strict=True):
            path.write_bytes(pem)

    def bundle(self, version, text=HEALTH_CARE):
        return write_bundle(policy_of(text, team=TEAM), version, read_key(self.key, private=True))

    def live(self, location=None):
        return started(location or self.file, bundle_key=self.public, state_dir=self.state)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@asynccontextmanager
async def started(location, **options):
    live = await LivePolicy.start(str(location), **options)
    try:
        yield live
    finally:
        await live.close()


async def level(engine):
    return (await engine.label(Facts("text/plain"))).confidentiality


def repacked(content, change):
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        files = [(entry.name, tar.extractfile(entry).read()) for entry in tar]
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        for name, data in change(files):
            (entry := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return archive.getvalue()


async def test_a_changed_file_comes_into_force_and_a_broken_one_is_reported_once(tmp_path):
    (path := tmp_path / "policy.yaml").write_text(HEALTH_CARE)
    async with started(path) as live:
        in_flight = live.engine
        path.write_text(HEALTH_CARE + "# only a comment")
        assert (await live.refresh(), live.engine) == (False, in_flight)
        path.write_text(STRICT)
        assert [await live.refresh(), await live.refresh()] == [True, False]
        assert (await level(in_flight), await level(live.engine)) == ("low", "high")
        for spoil in (lambda: path.write_text("modalities: ["), path.unlink, lambda: path.write_text("")):
            spoil()
            with pytest.raises(InputError, match=r"policy\.yaml"):
                await live.refresh()
            assert (await live.refresh(), await level(live.engine)) == (False, "high")
        evaluator = in_flight.evaluator
        del in_flight
        await live.refresh()
        with pytest.raises(RuntimeError, match="shutdown"):
            await evaluator.evaluate("label", {})


async def test_a_teams_file_is_watched_too(tmp_path):
    (path := tmp_path / "policy.yaml").write_text(HEALTH_CARE)
    async with started(path) as live:
        path.write_text(HEALTH_CARE + "rego: team.rego")
        with pytest.raises(InputError, match="No such file"):
            await live.refresh()
        for text in (TEAM, TEAM + 'deny contains "team.no-echo" if input.echo'):
            (tmp_path / "team.rego").write_text(text)
            assert await live.refresh()


async def test_a_policy_is_tried_again_after_the_engine_was_down(tmp_path, monkeypatch):
    async def down(*_):
        raise Unavailable("engine.unavailable")

    (path := tmp_path / "policy.yaml").write_text(HEALTH_CARE)
    async with started(path) as live:
        path.write_text(STRICT)
        with monkeypatch.context() as patched:
            patched.setattr(live_module, "start_engine", down)
            with pytest.raises(InputError, match="unavailable"):
                await live.refresh()
            assert not await live.refresh()
        assert await live.refresh()


async def test_a_reload_drops_no_call(site):
    site.file.write_bytes(site.bundle(1))
    async with site.live() as live:
        site.file.write_bytes(site.bundle(2, STRICT))
        reload, seen = asyncio.create_task(live.refresh()), []
        while not seen or seen[-1] != "high":
            seen.append((await live.engine.label(Facts("text/plain", (), (str(len(seen)),)))).confidentiality)
        assert (await reload, live.version, seen[0]) == (True, 2, "low")


async def test_a_bad_bundle_is_refused_and_the_last_good_one_stays(site, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    good = site.bundle(9)
    with monkeypatch.context() as patched:
        patched.setattr(signed_bundle, "FORMAT", 2)
        from_the_future = site.bundle(9)
    bad = [
        (site.bundle(4), "older than version 5"),
        (site.bundle(5), "already had version 5"),
        (Site(tmp_path / "other").bundle(9), "signature does not hold"),
        (HEALTH_CARE.encode(), "not a signed bundle"),
        (good[:-200], "broken"),
        (gzip.compress(b"x" * 2000), "broken"),
        (gzip.compress(bytes(17 << 20), 1), "at most 16 MiB"),
        (from_the_future, "format 2 needs a later release"),
        (repacked(good, lambda files: files[1:]), "not signed"),
        (repacked(good, lambda files: [(files[0][0], b"[]"), *files[1:]]), "signature does not hold"),
        (repacked(good, lambda files: files[:-1]), "not the ones that were signed"),
        (repacked(good, lambda files: [*files, ("/extra.rego", b"")]), "not the ones that were signed"),
        (repacked(good, lambda files: [*files, files[2]]), "twice"),
        (
            repacked(good, lambda files: [(n, d.replace(b"role:billing", b"org:mercy")) for n, d in files]),
            "not the ones",
        ),
        (
            repacked(site.bundle(4), lambda files: [(n, d.replace(b'n": 4', b'n": 9')) for n, d in files]),
            "not the ones",
        ),
    ]
    site.file.write_bytes(site.bundle(5, STRICT))
    async with site.live() as live:
        for content, said in bad:
            site.file.write_bytes(content)
            with pytest.raises(InputError, match=said):
                await live.refresh()
            assert (await live.refresh(), await level(live.engine), live.version) == (False, "high", 5)
        site.file.write_bytes(good)
        assert await live.refresh()


async def test_the_highest_version_outlives_a_restart(site):
    for _ in range(2):
        site.file.write_bytes(site.bundle(5))
        async with site.live() as live:
            assert live.version == 5
    site.file.write_bytes(site.bundle(4))
    with pytest.raises(InputError, match="older"):
        await site.live().__aenter__()
    (site.state / "policy-version.json").write_text("")
    with pytest.raises(InputError, match="damaged"):
        await site.live().__aenter__()


async def test_a_bundle_needs_a_public_key(site):
    site.file.write_bytes(site.bundle(1))
    for key, said in ((None, "needs `bundle-key`"), (site.key, "expected a public P-256 key")):
        with pytest.raises(InputError, match=said):
            await LivePolicy.start(str(site.file), bundle_key=key)


async def test_a_url_is_polled_with_its_etag_and_may_be_down(site):
    served, statuses = [site.bundle(1)], []

    async def handle(request):
        tag = f'"{len(served)}"'
        statuses.append(304 if request.headers.get("If-None-Match") == tag else 200)
        return web.Response(status=statuses[-1], body=served[-1], headers={"ETag": tag})

    await (runner := web.ServerRunner(web.Server(handle))).setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    async with site.live(f"http://127.0.0.1:{port}/b?token=secret") as live:
        assert not await live.refresh()
        served.append(site.bundle(2, STRICT))
        assert (await live.refresh(), statuses) == (True, [200, 304, 200])
        await runner.cleanup()
        with pytest.raises(InputError, match="could not be fetched") as raised:
            await live.refresh()
        assert "secret" not in str(raised.value)
        assert (await live.refresh(), await level(live.engine)) == (False, "high")


async def test_a_node_asks_the_proxy_for_its_bundle(site, tmp_path, monkeypatch):
    asked = []

    async def proxy(request):
        asked.append((request.method, request.raw_path))
        return web.Response(status=403)

    await (runner := web.ServerRunner(web.Server(proxy))).setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    for name in ("https_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{port}")
    settings = {"policy": "https://bundles.invalid/b", "bundle_key": site.public}
    with pytest.raises(InputError, match="ClientHttpProxyError"):
        await Node.start(load_config(home=make_home(tmp_path), name="intake", **settings))
    await runner.cleanup()
    assert asked == [("CONNECT", "bundles.invalid:443")]


async def test_opa_verifies_and_serves_the_bundle_as_it_is(site):
    text = HEALTH_CARE.replace("category: financial", 'category: "<财务&\\ufeff>"') + "rego: team.rego"
    site.file.write_bytes(site.bundle(1, text))
    verify = ["--bundle", str(site.file), "--verification-key", str(site.public), "--signing-alg", "ES256"]
    with opa_server(*verify) as url:
        async with engine_of(text, url, team=TEAM) as engine:
            denied = await engine.decide(Label(), path_in(engine.policy, "intake", "billing", purpose="ads"))
        assert denied.rules == ("team.no-ads",)
        assert list(json.load(urllib.request.urlopen(f"{url}/v1/data"))["result"]) == ["partseal"]
    site.file.write_bytes(
        repacked(site.file.read_bytes(), lambda files: [(n, d.replace(b"ads", b"x")) for n, d in files])
    )
    built = subprocess.run([program("opa"), "build", *verify, "-o", site.state], capture_output=True, text=True)
    assert "digest mismatch" in built.stdout + built.stderr


async def test_the_first_releases_bundle_and_state_still_load(tmp_path):
    sample = shutil.copytree(ROOT / "tests" / "samples" / "v1" / "policy", tmp_path / "policy")
    async with started(sample / "bundle.tar.gz", bundle_key=sample / "bundle.pub", state_dir=sample) as live:
        denied = await live.engine.decide(Label(), path_in(live.engine.policy, "support", "payments", purpose="ads"))
        assert (live.version, denied.rules) == (7, ("team.no-ads",))
