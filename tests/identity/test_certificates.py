import time
from pathlib import Path
from urllib.parse import quote

import pytest
from cryptography.x509.oid import ExtendedKeyUsageOID

from partseal.identity import forwarded, tls
from partseal.keys.home import Folder
from partseal.model.errors import InputError, Unavailable
from tests.support.clinic import Certificate, Door, der_of, make_home, pem_of, refused

ALICE = "spiffe://partseal.local/alice"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return make_home(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def root(tmp_path):
    made = Certificate(ca=True)
    made.file = made.save(tmp_path / "ca.pem")
    return made


async def test_a_certificate_gives_the_policys_principal_and_a_strangers_gives_nothing(home):
    door = Door(home)
    assert (await door.knock(der_of(home, "alice")))[:2] == (door.policy.principals["alice"], ())
    assert (await door.knock(Certificate("spiffe://partseal.local/Mallory").der)).principal[:3] == (
        "mallory",
        frozenset(),
        False,
    )


@pytest.mark.parametrize(
    ("certificate", "rule"),
    [
        (None, "identity.missing"),
        (b"\x30\x03abc", "certificate.invalid"),
        (Certificate().der, "certificate.invalid"),
        (Certificate(ALICE, "spiffe://partseal.local/bob").der, "certificate.invalid"),
        (Certificate("https://partseal.local/alice").der, "certificate.invalid"),
        (Certificate("spiffe://partseal.local/bob/../alice").der, "certificate.invalid"),
        (Certificate(ALICE, ca=True).der, "certificate.invalid"),
        (Certificate("spiffe://elsewhere.example/alice").der, "certificate.foreign"),
    ],
    ids=["none", "junk", "no id", "two ids", "not SPIFFE", "dots", "a CA", "another domain"],
)
async def test_a_certificate_that_names_no_one_here_is_refused(home, certificate, rule):
    with refused(rule):
        await Door(home).knock(certificate)


async def test_dates_and_revocation_are_checked_again_on_a_certificate_that_was_accepted(home):
    door, alice = Door(home), der_of(home, "alice")
    await door.knock(alice)
    leaf = tls.read_leaf(alice)
    for moment in (leaf.starts - 1, leaf.ends + 1):
        with refused("certificate.expired"):
            await door.knock(alice, now=moment)
    door.revoke(serial=leaf.serial)
    with refused("certificate.revoked"):
        await door.knock(alice)


async def test_a_revoked_principal_is_refused_under_a_certificate_of_the_operators_own(home):
    door = Door(home)
    door.revoke(name="alice")
    with refused("principal.revoked"):
        await door.knock(Certificate(ALICE).der)


async def test_the_operators_own_ids_are_mapped_or_read_in_its_trust_domain(home):
    workload = "spiffe://cluster.example/ns/ward/sa/intake"
    door = Door(home, trust_domain="corp.example", spiffe_ids={workload: "Alice"})
    callers = [await door.knock(Certificate(uri).der) for uri in (workload, "spiffe://corp.example/bob")]
    assert [caller.principal.name for caller in callers] == ["alice", "bob"]
    for uri in (ALICE, "spiffe://cluster.example/bob"):
        with refused("certificate.foreign"):
            await door.knock(Certificate(uri).der)


async def test_without_issuers_an_authorization_header_is_not_an_identity(home):
    door = Door(home)
    assert (await door.knock(der_of(home, "bob"), authorization="Bearer x")).principal.name == "bob"
    assert (list(door.authenticator.schemes), door.authenticator.challenge) == (["mtls"], None)


def test_a_certificate_that_the_server_could_not_verify_is_not_taken_from_the_scope(home):
    offered = {"client_cert_chain": [pem_of(home, "alice")]}
    assert tls.certificate_of({"extensions": {"tls": offered}}) == der_of(home, "alice")
    assert tls.certificate_of({"extensions": {"tls": offered | {"client_cert_error": "expired"}}}) is None
    assert tls.certificate_of({"extensions": {"tls": {"client_cert_chain": []}}}) is tls.certificate_of({}) is None


def test_tls_files_that_do_not_fit_are_named(home, tmp_path):
    alice, bob = Folder.find(home, "alice"), Folder.find(home, "bob")
    for identity, cause in [
        ({"ca": tmp_path / "none.pem"}, "none.pem: this file is missing"),
        ({"ca": home / "policy.yaml"}, "policy.yaml: expected PEM"),
        ({"cert": alice.cert, "key": bob.key}, "whose unencrypted key is"),
    ]:
        with pytest.raises(InputError, match=cause):
            tls.client_context(Door(home, **identity).config, alice)


def as_nginx(pem):
    return {"x-client-cert": quote(pem, safe="")}


def as_envoy(pem):
    rest = f'Subject="OU=a\\"b;Cert=x,O=partseal";URI={ALICE};DNS=a.example;DNS=b.example'
    return {"x-forwarded-client-cert": f'By=spiffe://partseal.local/front;Hash=00ff;Cert="{quote(pem)}";{rest}'}


each_proxy = pytest.mark.parametrize(("form", "header"), [("nginx", as_nginx), ("envoy", as_envoy)])


@each_proxy
async def test_only_a_configured_proxy_can_pass_on_a_caller(home, form, header):
    door, passed = Door(home, proxies={"front": form}), header(pem_of(home, "alice"))
    principals = door.policy.principals
    assert (await door.knock(der_of(home, "front"), **passed))[:2] == (principals["alice"], (principals["front"],))
    assert (await door.knock(der_of(home, "bob"), **passed))[:2] == (principals["bob"], ())
    with refused("identity.missing"):
        await door.knock(None, **passed)


@each_proxy
async def test_a_proxy_is_never_the_caller(home, form, header):
    door, other = Door(home, proxies={"front": form}), as_envoy if form == "nginx" else as_nginx
    with refused("identity.missing"):
        await door.knock(der_of(home, "front"), **other(pem_of(home, "alice")))
    with refused("proxy.not-a-caller"):
        await door.knock(der_of(home, "front"), **header(pem_of(home, "front")))


@each_proxy
async def test_a_passed_certificate_is_verified_against_the_ca_again(home, root, form, header):
    door, front = Door(home, ca=root.file, proxies={"front": form}), der_of(home, "front")
    assert (await door.knock(front, **header(Certificate(ALICE, issuer=root).pem))).principal.name == "alice"
    for bad in (
        Certificate(ALICE),
        Certificate(ALICE, issuer=Certificate(ca=True)),
        Certificate(ALICE, issuer=root, life=-1),
        Certificate(ALICE, issuer=root, uses=[ExtendedKeyUsageOID.SERVER_AUTH]),
    ):
        with refused("certificate.untrusted"):
            await door.knock(front, **header(bad.pem))


@each_proxy
async def test_a_header_that_a_caller_could_have_added_to_is_refused(home, form, header):
    door = Door(home, proxies={"front": form})
    [(name, alice)], [bob] = header(pem_of(home, "alice")).items(), header(pem_of(home, "bob")).values()
    [both] = header(pem_of(home, "alice") + pem_of(home, "bob")).values()
    added = (f"x, {alice}", f"{alice}, x")
    for value in (
        *added,
        f"{alice}, {bob}",
        f"{alice},{bob}",
        f"{alice};{bob}",
        both,
        alice[:200],
        "é",
        f"URI={ALICE}",
    ):
        with refused("forwarded.invalid"):
            await door.knock(der_of(home, "front"), **{name: value})


async def test_envoy_may_pass_a_chain_which_lasts_as_long_as_its_shortest_link(home, root):
    middle = Certificate(issuer=root, ca=True, life=600)
    door, front = Door(home, ca=root.file, proxies={"front": "envoy"}), der_of(home, "front")
    passed = {"x-forwarded-client-cert": f'Chain="{quote(Certificate(ALICE, issuer=middle).pem + middle.pem)}"'}
    assert (await door.knock(front, **passed)).principal.name == "alice"
    with refused("certificate.untrusted"):
        await door.knock(front, now=time.time() + 700, **passed)

    leaf = Certificate("spiffe://partseal.local/bob", issuer=root)
    forged = Certificate(ALICE, issuer=leaf).pem + leaf.pem
    with refused("certificate.untrusted"):
        await door.knock(front, **{"x-forwarded-client-cert": f'Chain="{quote(forged)}"'})


@pytest.mark.parametrize("first", ["proxy", "middle", "leaf"])
async def test_a_caller_expires_with_the_first_certificate_that_it_rests_on(home, root, first):
    life = {"proxy": 900, "middle": 900, "leaf": 900, first: 300}
    middle = Certificate(issuer=root, ca=True, life=life["middle"])
    leaf = Certificate(ALICE, issuer=middle, life=life["leaf"])
    front = Certificate("spiffe://partseal.local/front", life=life["proxy"])
    door = Door(home, ca=root.file, proxies={"front": "envoy"})
    caller = await door.knock(front.der, **{"x-forwarded-client-cert": f'Chain="{quote(leaf.pem + middle.pem)}"'})
    assert caller.expires == pytest.approx(time.time() + 300, abs=100)
    assert (await door.knock(leaf.der)).expires == tls.read_leaf(leaf.der).ends


async def test_a_passed_certificate_stops_counting_when_its_ca_is_withdrawn(home, root):
    door = Door(home, ca=root.file, proxies={"front": {"format": "nginx", "header": "SSL-Client-Cert"}})
    passed = {"ssl-client-cert": quote(Certificate(ALICE, issuer=root).pem)}
    await door.knock(der_of(home, "front"), **passed)
    root.file.write_text(Certificate(ca=True).pem)
    with refused("certificate.untrusted"):
        await door.knock(der_of(home, "front"), now=time.time() + 2, **passed)


@pytest.mark.parametrize("name", ["alice", "front"])
async def test_revoking_the_caller_or_the_proxy_ends_passed_calls(home, name):
    door, passed = Door(home, proxies={"front": "nginx"}), as_nginx(pem_of(home, "alice"))
    await door.knock(der_of(home, "front"), **passed)
    door.revoke(serial=tls.read_leaf(der_of(home, name)).serial)
    with refused("certificate.revoked"):
        await door.knock(der_of(home, "front"), **passed)


async def test_a_revoked_proxy_passes_nobody_on_under_a_certificate_of_the_operators_own(home):
    door, passed = Door(home, proxies={"front": "nginx"}), as_nginx(pem_of(home, "alice"))
    front = Certificate("spiffe://partseal.local/front").der
    await door.knock(front, **passed)
    door.revoke(name="front")
    with refused("principal.revoked"):
        await door.knock(front, **passed)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("junk")], ids=["gone", "junk"])
async def test_nobody_is_passed_on_for_as_long_as_the_ca_file_cannot_be_read(home, root, damage):
    door, front = Door(home, ca=root.file, proxies={"front": "nginx"}), der_of(home, "front")
    passed, now = as_nginx(Certificate(ALICE, issuer=root).pem), time.time()
    await door.knock(front, now=now, **passed)
    damage(root.file)
    for later in (2, 2, 4):
        with pytest.raises(Unavailable, match=r"certificate\.unverifiable"):
            await door.knock(front, now=now + later, **passed)
    root.save(root.file)
    assert (await door.knock(front, now=now + 4, **passed)).principal.name == "alice"


async def test_a_proxys_header_is_read_up_to_the_limit_of_its_length(home):
    door, front = Door(home, proxies={"front": "envoy"}), der_of(home, "front")
    [(name, value)] = as_envoy(pem_of(home, "alice")).items()
    assert (await door.knock(front, **{name: value.ljust(32768, "e")})).principal.name == "alice"
    with refused("forwarded.invalid"):
        await door.knock(front, **{name: value.ljust(32769, "e")})


async def test_only_so_many_passed_certificates_are_remembered(home, root, monkeypatch):
    monkeypatch.setattr(forwarded, "_MAX_REMEMBERED", 2)
    door = Door(home, ca=root.file, proxies={"front": "nginx"})
    for _ in range(5):
        await door.knock(der_of(home, "front"), **as_nginx(Certificate(ALICE, issuer=root).pem))
    assert len(door.authenticator._forwarded._verified) <= 2
