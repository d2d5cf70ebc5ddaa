"""A change that weakens a policy file waits for `partseal policy apply`, for nodes and for the authority."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from structlog.testing import capture_logs

from partseal.adapters.authority.watch import Watcher
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.home import Folder
from partseal.model.errors import InputError
from partseal.policy import in_force
from partseal.policy.bundle import LivePolicy
from partseal.policy.in_force import InForce, PolicyFiles
from tests.support.authority import make_home, moved_out
from tests.support.programs import ROOT

CUT = """\
principals:
  desk: {org: a}
  doctor: {org: a, role: doctor}
modalities:
  text: {match: {media: text/*}, confidentiality: low}
"""
WHOLE = CUT + "  chart: {match: {media: text/*, category: chart}, readers: role:doctor}\n"
TEAM = 'package partseal.teams.t\ndeny contains "t.one" if input.echo\n'
MORE = 'deny contains "t.two" if input.forwarded\n'


@pytest.fixture
def home(tmp_path):
    return make_home(tmp_path, WHOLE)


@pytest.fixture
async def start():
    started = []

    async def start(home, name="desk", policy=None):
        folder = Folder.find(home, name)
        started.append(await LivePolicy.start(policy or folder.policy, state_dir=folder.path, home=folder.home))
        return started[-1]

    yield start
    for live in started:
        await live.close()


@pytest.fixture
def apply(partseal):
    with ThreadPoolExecutor(1) as thread:  # the command has an event loop of its own
        yield lambda home, *more: thread.submit(partseal, "policy", "apply", "--home", home, *more).result()


def is_whole(live):
    return "chart" in live.engine.policy.declarations


@pytest.mark.parametrize("where", ["home", "alone", "elsewhere"])
async def test_a_cut_off_file_waits_over_a_restart_until_it_is_applied(home, tmp_path, start, apply, where):
    home = moved_out(home, "desk").path if where == "alone" else home
    file = tmp_path / "source.yaml" if where == "elsewhere" else home / "policy.yaml"
    live = await start(home, policy=file)
    file.write_text(CUT)
    assert not await live.refresh()
    shown = apply(home)
    assert shown.code == 1 and f"{file}:\n  declaration chart is gone, and weakens `readers: role:doctor`" in shown.out
    assert not await live.refresh()
    for each in (live, await start(home, policy=file)):
        assert is_whole(each) and each.waiting
    assert apply(home, "--yes").code == 0
    assert await live.refresh()
    for each in (live, await start(home, policy=file)):
        assert not is_whole(each) and not each.waiting
    assert json.loads(apply(home, "--json").out) == {"weakens": {}, "applied": False}


async def test_a_node_that_never_ran_starts_on_what_the_others_have_and_a_mended_file_needs_no_step(home, start):
    await start(home)
    (home / "policy.yaml").write_text(CUT)
    assert is_whole(live := await start(home, "doctor"))
    (home / "policy.yaml").write_text(WHOLE)
    assert not await live.refresh() and not live.waiting


async def test_only_the_bytes_that_were_applied_come_into_force(home, start, apply):
    live = await start(home)
    (home / "policy.yaml").write_text(CUT)
    apply(home, "--yes")
    (home / "policy.yaml").write_text(CUT.replace("low", "public"))
    assert await live.refresh() and live.waiting and not is_whole(live)
    assert live.engine.policy.declarations["text"].confidentiality == "low"
    # A stricter version goes in by itself, and what was applied before it is then a weakening again.
    (home / "policy.yaml").write_text(WHOLE)
    assert await live.refresh()
    (home / "policy.yaml").write_text(CUT)
    assert not await live.refresh() and is_whole(await start(home))


async def test_a_change_that_is_both_stricter_and_looser_waits_whole(home, start):
    live = await start(home)
    (home / "policy.yaml").write_text(CUT.replace("low", "high"))
    assert not await live.refresh() and live.waiting


async def test_a_cut_off_rego_file_waits(home, start):
    live = await start(home)
    (home / "team.rego").write_text(TEAM + MORE)
    (home / "policy.yaml").write_text(WHOLE + "rego: team.rego")
    assert await live.refresh()
    (home / "team.rego").write_text(TEAM)
    assert not await live.refresh()
    assert (await start(home)).engine.policy.team_modules["team.rego"].text == TEAM + MORE


async def test_rego_that_no_node_can_start_on_is_never_in_force(home, start, apply):
    live = await start(home)
    (home / "team.rego").write_text(TEAM + 'deny contains "t.x" if startswith(input.purpose, "x")')
    (home / "policy.yaml").write_text(WHOLE + "rego: team.rego")
    with pytest.raises(InputError, match="trial decision"):
        await live.refresh()
    assert apply(home, "--yes").code == 2
    (home / "team.rego").write_text(TEAM)
    assert await live.refresh()


def test_a_file_that_was_read_before_another_was_applied_does_not_replace_it(home):
    slow, operator = (InForce(home / "policy.yaml", [home]) for _ in range(2))
    slow.take(earlier := PolicyFiles.read(home / "policy.yaml"))
    (home / "policy.yaml").write_text(CUT)
    operator.apply(later := PolicyFiles.read(home / "policy.yaml"))
    assert slow.take(earlier)[0].files == later.files
    assert slow.changed() and slow.take(later)[1] == []


async def test_a_node_that_cannot_write_to_home_keeps_its_own_record(home, start, apply, monkeypatch):
    def write(path, *rest):
        if path.parent in closed:
            raise PermissionError(13, "Permission denied")
        written(path, *rest)

    written, closed = in_force.write_json, [home]
    monkeypatch.setattr(in_force, "write_json", write)
    await start(home)
    closed.append(Folder.find(home, "doctor").path)
    with capture_logs() as logs:
        unrecorded = await start(home, "doctor")
    assert "not recorded" in logs[0]["event"]
    (home / "policy.yaml").write_text(CUT)
    assert is_whole(await start(home)) and not await unrecorded.refresh()
    closed.clear()
    assert "chart is gone" in apply(home, "--yes").out
    assert await unrecorded.refresh() and not is_whole(await start(home))


async def test_the_record_is_as_private_as_the_policy_and_a_damaged_one_stops_the_start(home, start):
    (home / "policy.yaml").chmod(0o600)
    await start(home)
    assert (home / "policy-in-force.json").stat().st_mode & 0o077 == 0
    (home / "policy-in-force.json").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        await start(home)


async def test_the_stored_record_still_holds(home, start):
    shutil.copy(ROOT / "tests" / "samples" / "v2" / "policy-in-force.json", home)
    (home / "policy.yaml").write_text(CUT)
    assert is_whole(await start(home))


def test_sync_hands_out_no_weaker_policy_and_says_why(home, partseal):
    copy = home / "principals" / "desk" / "policy.yaml"
    (home / "policy.yaml").write_text(CUT)
    for command in ("sync", "status"):
        ran = partseal("authority", command, "--home", home)
        assert ran.code == 1 and "`partseal policy apply`" in ran.out and "chart is gone" in ran.out
    assert copy.read_text() == WHOLE
    (home / "policy.yaml").write_text(CUT.replace("  desk:", "  clerk: {}\n  desk:"))
    assert "policy apply" in partseal("authority", "add", "clerk", "--home", home).err
    assert partseal("policy", "apply", "--home", home, "--yes").code == 0
    assert partseal("authority", "add", "clerk", "--home", home).code == 0
    assert "chart" not in copy.read_text()


async def test_the_service_keeps_the_policy_in_force_until_the_change_is_applied(home, apply):
    with AuthorityAdmin(home) as admin, capture_logs() as logs:
        serving = Watcher(admin)
        (home / "policy.yaml").write_text(WHOLE.replace("low}", "low, emergency: org:a}"))
        await serving.tick()
        assert serving.policy.declarations["text"].emergency is None
        assert (home / "principals" / "desk" / "policy.yaml").read_text() == WHOLE
        assert [each["weakens"] for each in logs] == [["declaration text has changed, and weakens `emergency`"]]
        apply(home, "--yes")
        await serving.tick()
        assert serving.policy.declarations["text"].emergency
