"""/readyz and the metrics of two workers, when a server freezes, the state is lost or the certificate runs out."""

import re
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import psutil
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from benchmarks.faults_edge import edge_in
from partseal.demo.checks import Check
from partseal.keys.keyfiles import write_file

SIZE, UNIT = 1, "rounds"


async def run(folder, size):
    from tests.support.postgres import postgres_server
    from tests.support.valkey import Valkey

    checks = []

    async def note(what, cause, fault, cure=None):
        with fault:
            noticed = await edge.until_readiness(cause)
        if cure:
            await cure()
        cured = await edge.until_readiness()
        seen = f"after {noticed:.1f} s and {cured:.1f} s" if None not in (noticed, cured) else f"{noticed}, {cured}"
        checks.append(Check(f"{what}: 503 with {cause}, and 200 once cured", None not in (noticed, cured), seen))

    with postgres_server() as postgres, Valkey(folder) as valkey:
        async with edge_in(folder) as edge:
            await edge.start(workers=2, state=valkey.url, audit=postgres.new_database())
            for _ in range(size):
                await note("PostgreSQL freezes", "audit.unavailable", frozen(postgres.pid))
                await note("Valkey freezes", "state.unavailable", frozen(valkey.process.pid))
                await note("The state is lost", "state.lost", emptied(valkey), lambda: edge.accept_loss("state"))
                await note("The certificate runs out", "certificate.expired", expired(edge.folder))
            days = dict(re.findall(r"^partseal_(\w+_days_left\S+) (\S+)$", (await edge.admin("/metrics"))[1], re.M))
            own = float(days.get('certificate_days_left{certificate="node"}', 0))
            true = (edge.folder.certificate().not_valid_after_utc - datetime.now(UTC)) / timedelta(days=1)
            checks.append(
                Check("The metrics give the days left", abs(own - true) < 0.01 and len(days) == 3, f"{own:.1f}")
            )
    return {}, checks


@contextmanager
def frozen(pid):
    (parent := psutil.Process(pid)).suspend()
    children = parent.children()
    try:
        for each in children:
            each.suspend()
        yield
    finally:
        for each in (*children, parent):
            each.resume()


@contextmanager
def emptied(valkey):
    valkey.run("flushall")
    yield


@contextmanager
def expired(folder):
    """Put in a certificate for the same key, whose last day was yesterday."""
    good, old, now = folder.cert.read_bytes(), folder.certificate(), datetime.now(UTC)
    dates = now - timedelta(days=2), now - timedelta(days=1)
    builder = x509.CertificateBuilder(old.issuer, old.subject, old.public_key(), old.serial_number, *dates)
    signed = builder.sign(load_pem_private_key(folder.key.read_bytes(), None), SHA256())
    write_file(folder.cert, signed.public_bytes(Encoding.PEM))
    try:
        yield
    finally:
        write_file(folder.cert, good)
