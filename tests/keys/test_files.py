import io
import json
import os
import pty
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import pytest

from partseal.audit.log import AuditLog
from partseal.audit.query import entries_of
from partseal.crypto import body
from partseal.crypto.sealer import Sealer
from partseal.keys.authority.founding import create_home
from partseal.keys.files import inspect_file, open_file, read_head, seal_file
from partseal.keys.home import Folder
from partseal.model.errors import Denied, InputError, Unavailable
from partseal.model.formula import parse
from partseal.model.part import Part
from tests.support.sealing import NOTE, flips, forged, refused, seal

POLICY = """\
version: 1
principals:
  intake: {org: mercy, role: intake}
  radiologist: {org: mercy, role: radiologist}
  billing: {org: mercy, role: billing}
modalities:
  text: {match: {media: text/*}}
"""
SECRET = b"fracture of the left radius\n"


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "policy.yaml").write_text(POLICY)
    create_home(folder / "home", folder / "policy.yaml")
    return folder / "home"


@pytest.fixture
def home(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "home")


@pytest.fixture
def work(tmp_path, monkeypatch):
    """An empty current folder, but for `note`."""
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "note").write_bytes(SECRET)
    monkeypatch.chdir(folder)
    return folder


class Pipe(io.RawIOBase):
    """Cannot seek, and takes or gives a little at a time."""

    def __init__(self, data=b""):
        self.inner = io.BytesIO(data)

    def read(self, length):
        return self.inner.read(min(length, 70_001))

    def write(self, data):
        return self.inner.write(data[:70_001])


def sealed(home, content=SECRET, **who):
    out = io.BytesIO()
    seal_file(io.BytesIO(content), out, home=home, name="intake", **(who or {"readers": "role:radiologist"}))
    return out.getvalue()


def opened(home, data, name="radiologist", **options):
    out = io.BytesIO()
    open_file(io.BytesIO(data), out, home=home, name=name, **options)
    return out.getvalue()


def log(home, name="radiologist"):
    return entries_of(Folder.find(home, name).audit_db, name)


def sealer_of(home, name):
    return Sealer(Folder.find(home, name).keyring())


def command(home, verb, name, *more):
    return [sys.executable, "-m", "partseal", verb, "-", "--home", str(home), "--as", name, *more]


def test_a_file_is_sealed_inspected_and_opened(partseal, home, work):
    who = "--home", home, "--as"
    made = partseal("seal", "note", *who, "intake", "--readers", "Role:Radiologist and org:mercy", "--out", "sealed")
    assert made == (0, "Sealed for org:mercy AND role:radiologist.\n", "")
    assert b"radius" not in (work / "sealed").read_bytes()

    assert "NOT verified" in partseal("inspect", "sealed").out
    seen = json.loads(partseal("inspect", "sealed", *who, "billing", "--json").out)
    assert (seen["signer"], seen["verified"], seen["can_open"], seen["size"]) == ("intake", True, False, 64)

    report = json.loads(partseal("open", "sealed", *who, "radiologist", "--out", "copy", "--json").out)
    assert (work / "copy").read_bytes() == SECRET
    assert stat.S_IMODE((work / "copy").stat().st_mode) == 0o600
    (entry,) = log(home)
    assert (entry["event"], entry["decision"], entry["origin"]) == ("open", "allow", "intake")
    assert entry["parts"][0]["part_id"] == report["id"] == seen["id"]
    assert report["audit_id"] in entry.values()


@pytest.mark.parametrize("length", [0, 1, 65_535, 65_536, (1 << 20) - 1113, (1 << 20) - 1112, 3 << 20])
def test_pipes_that_give_and_take_a_little_at_a_time_lose_nothing(home, length):
    content, middle, out = os.urandom(length), Pipe(), Pipe()
    seal_file(Pipe(content), middle, home=home, name="intake", to="Radiologist")
    open_file(Pipe(middle.inner.getvalue()), out, home=home, name="radiologist")
    assert out.inner.getvalue() == content


def test_a_stream_is_read_from_where_it_stands(home):
    source, out = io.BytesIO(b"before" + sealed(home)), io.BytesIO()
    source.read(6)
    open_file(source, out, home=home, name="radiologist")
    assert out.getvalue() == SECRET


@pytest.mark.parametrize(
    ("who", "needs"),
    [
        ({"readers": "role:radiologist"}, "needs a key for role:radiologist in epoch 1"),
        ({"to": "radiologist"}, "needs the own key of radiologist"),
        ({"readers": "org:mercy", "to": "radiologist"}, "org:mercy in epoch 1, and the own key of radiologist"),
    ],
)
def test_a_key_that_does_not_fit_is_told_what_was_needed(partseal, home, work, who, needs):
    (work / "sealed").write_bytes(sealed(home, **who))
    code, _, err = partseal("open", "sealed", "--home", home, "--as", "billing", "--out", "copy")
    assert (code, needs in err) == (1, True)
    assert sorted(os.listdir()) == ["note", "sealed"]
    assert [entry["decision"] for entry in log(home, "billing")] == ["deny"]


@pytest.mark.parametrize("name", ["radiologist", "billing"])
def test_every_other_failure_looks_the_same_and_writes_nothing(home, name):
    data, messages = sealed(home), set()
    for changed in (*[*flips(data)][::37], b"", data[:-1], data + b"\n", SECRET, seal().to_bytes()):
        out = io.BytesIO()
        with pytest.raises(Denied) as caught:
            open_file(io.BytesIO(changed), out, home=home, name=name)
        messages.add(str(caught.value))
        assert out.getvalue() == b""
    assert len(messages) == 1
    assert {(entry["decision"], entry.get("origin")) for entry in log(home, name)} == {("deny", None)}


def test_no_plaintext_is_released_before_the_end_is_checked(home):
    data, out = bytearray(sealed(home, bytes(3 << 20))), Pipe()
    data[-500] ^= 1
    with refused("file.unopenable"):
        open_file(Pipe(bytes(data)), out, home=home, name="radiologist")
    assert out.inner.getvalue() == b""


def test_a_reader_who_swaps_the_file_after_it_was_verified_gets_nothing_through(home):
    genuine = seal(Part("raw", b"pay 100"), by=sealer_of(home, "intake"))
    pieces = []
    key = sealer_of(home, "radiologist").part_key(genuine)
    body.write(key, body.describe(Part("raw", b"")), [b"pay 999"], pieces.append)

    class Swapped(io.BytesIO):
        def seek(self, place):
            super().seek(0)
            self.write(replace(genuine, body=b"".join(pieces)).to_bytes())
            return super().seek(place)

    out = io.BytesIO()
    with refused("file.unopenable"):
        open_file(Swapped(genuine.to_bytes()), out, home=home, name="radiologist")
    assert out.getvalue() == b""


def test_a_failure_midway_leaves_an_earlier_output_as_it_was(home, work):
    intake = sealer_of(home, "intake")
    envelope = seal(Part("raw", bytes(3 << 20)), by=intake)
    damaged = forged(envelope, intake, body=envelope.body[:-1])
    with refused("file.unopenable"):
        open_file(io.BytesIO(damaged.to_bytes()), "note", home=home, name="radiologist")
    assert (os.listdir(), (work / "note").read_bytes()) == (["note"], SECRET)
    assert [entry["decision"] for entry in log(home)] == ["allow", "deny"]


def test_nothing_is_opened_that_cannot_be_recorded(home, monkeypatch):
    def fail(*_):
        raise Unavailable("audit.unavailable")

    monkeypatch.setattr(AuditLog, "record_now", fail)
    out = io.BytesIO()
    with pytest.raises(Unavailable):
        open_file(io.BytesIO(sealed(home)), out, home=home, name="radiologist")
    assert out.getvalue() == b""


def test_a_part_saved_from_a_message_opens_and_its_text_stays_text(partseal, home, work):
    intake = sealer_of(home, "intake")
    said = {"by": intake, "origin": "\x1b[2J[red]kiosk"}
    (work / "part").write_bytes(seal(attachments=(seal(**said),), **said).to_bytes())
    code, out, err = partseal("open", "part", "--home", home, "--as", "radiologist", "--out", "copy")
    assert (code, (work / "copy").read_text()) == (0, NOTE.content)
    assert out == "Opened. Signed by intake, who names \\x1b[2J[red]kiosk as its origin.\n"
    assert "protected regions" in err
    assert "\x1b" not in partseal("inspect", "part").out


def test_a_released_key_opens_its_one_file(home):
    data, other = sealed(home), sealed(home)
    head = read_head(io.BytesIO(data))
    assert (head.body, head.formula) == (b"", parse("role:radiologist"))
    key = sealer_of(home, "radiologist").part_key(head)
    assert opened(home, data, "billing", key=key) == SECRET
    with refused("file.unopenable"):
        opened(home, other, "billing", key=key)
    assert [(entry["decision"], entry["detail"]["emergency"]) for entry in log(home, "billing")] == [
        ("allow", True),
        ("deny", True),
    ]


def test_files_outlive_rotation_and_the_revocation_of_their_sealer(partseal, home, work):
    (work / "sealed").write_bytes(sealed(home, readers="role:radiologist", to="radiologist"))
    for change in (["rotate", "--as", each] for each in ("authority", "radiologist", "intake")):
        assert partseal("authority", *change, "--home", home).code == 0
    assert partseal("authority", "revoke", "intake", "--home", home).code == 0
    code, _, err = partseal("open", "sealed", "--home", home, "--as", "radiologist", "--out", "copy")
    assert (code, (work / "copy").read_bytes(), "revoked" in err) == (0, SECRET, True)
    with refused("principal.revoked"):
        sealed(home)


def test_inspect_says_what_is_wrong(home):
    data = sealed(home)
    for changed, rule in [
        (SECRET, "format.malformed"),
        (b"partseal\x02" + data[9:], "format.version"),
        (data[:-130] + bytes(10) + data[-120:], "part.tampered"),
        (data[:-10] + bytes(5) + data[-5:], "signature.invalid"),
        (seal().to_bytes(), "principal.unknown"),
    ]:
        with refused(rule):
            inspect_file(io.BytesIO(changed), home=home / "principals" / "billing")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["note", "--out", "x"], "say who may open it"),
        (["note", "--out", "x", "--readers", "role:a AND"], "at character 11"),
        (["note", "--out", "x", "--readers", " "], "at character 2"),
        (["note", "--out", "x", "--readers", "role:a", "--readers", "role:b"], "give --readers once"),
        (["note", "--out", "x", "--to", "nobody"], "no principal is called 'nobody'"),
        (["note", "--out", "./note", "--to", "billing"], "the same file"),
        (["note", "--out", "missing/x", "--to", "billing"], "missing/x: cannot write there"),
        (["note", "--out", ".", "--to", "billing"], "directory"),
        (["missing", "--out", "x", "--to", "billing"], "missing: No such file"),
        ([".", "--out", "x", "--to", "billing"], "directory"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(partseal, home, work, arguments, says):
    code, _, err = partseal("seal", *arguments, "--home", home, "--as", "intake")
    assert (code, says in err) == (2, True), err
    assert (os.listdir(), (work / "note").read_bytes()) == (["note"], SECRET)


def test_a_text_stream_is_refused(home):
    with pytest.raises(InputError, match="binary"):
        seal_file(io.StringIO("note"), io.BytesIO(), home=home, name="intake", to="billing")


def test_a_formula_that_nobody_meets_gets_a_warning(partseal, home, work):
    code, _, err = partseal("seal", "note", "--home", home, "--as", "intake", "--readers", "role:biling", "--out", "x")
    assert (code, "no principal in the policy can open this" in err) == (0, True)


def test_a_link_or_a_device_is_written_through_and_not_replaced(home, work):
    (work / "link").symlink_to("target")
    os.mkfifo("fifo")
    fifo = os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)
    for out in ("link", "fifo"):
        open_file(io.BytesIO(sealed(home)), out, home=home, name="radiologist")
    assert (work / "target").read_bytes() == os.read(fifo, 100) == SECRET
    os.close(fifo)


def test_progress_shows_on_a_terminal_and_stays_out_of_the_output(home, work):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    arguments = command(home, "seal", "intake", "--to", "radiologist", "--out", "-")
    done = subprocess.run(arguments, input=SECRET, stdout=subprocess.PIPE, stderr=theirs, env=environment, check=True)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 65536):
            shown += chunk
    os.close(ours)
    assert b"sealing" in shown
    assert opened(home, done.stdout) == SECRET


def test_a_command_that_is_stopped_leaves_no_file(home, work):
    with subprocess.Popen(command(home, "open", "radiologist", "--out", "copy"), stdin=subprocess.PIPE) as process:
        process.stdin.write(sealed(home, bytes(2 << 20))[: 1 << 20])
        process.stdin.flush()
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert os.listdir() == ["note"]


# Measured in the child: a parent's peak is inherited through fork.
PEAK = """
import atexit, re, sys
from partseal.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr))
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_a_gibibyte_goes_through_pipes_in_under_150_mebibytes(home, work):
    with open("large", "wb") as file:
        file.write(SECRET)
        file.truncate(1 << 30)

    def start(verb, name, source, *more):
        arguments = [sys.executable, "-c", PEAK, *command(home, verb, name, "--out", "-", *more)[3:]]
        return subprocess.Popen(arguments, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    with (
        open("large", "rb") as file,
        start("seal", "intake", file, "--readers", "role:radiologist") as sealing,
        start("open", "radiologist", sealing.stdout) as opening,
    ):
        sealing.stdout.close()
        assert opening.stdout.read(len(SECRET)) == SECRET
        length, zeros = len(SECRET), bytes(1 << 20)
        while chunk := opening.stdout.read(1 << 20):
            assert chunk == zeros[: len(chunk)]
            length += len(chunk)
        peaks = [int(each.stderr.read().split()[-1]) for each in (sealing, opening)]
    assert (sealing.returncode, opening.returncode, length) == (0, 0, 1 << 30)
    assert max(peaks) < 150 << 10


KILLED_WHILE_OPENING = """
import os, sys
from partseal.keys.files import open_file

def progress(step, done, total):
    if step == "opening" and done > 2 << 20:
        os.kill(os.getpid(), 9)

open_file(sys.stdin.buffer, "note", home=sys.argv[1], name="radiologist", progress=progress)
"""


def test_an_opening_that_is_killed_half_way_leaves_no_plaintext(home, work):
    script = [sys.executable, "-c", KILLED_WHILE_OPENING, home]
    assert subprocess.run(script, input=sealed(home, bytes(4 << 20)), capture_output=True).returncode == -9
    assert {path.name: path.read_bytes() for path in work.iterdir()} == {"note": SECRET}
