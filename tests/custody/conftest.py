import pytest

from partseal.custody import keys
from tests.support.custody import custodian, softhsm, transit  # noqa: F401


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A busy machine must not pass for a slow custodian, and no test waits out the pause after a failure."""
    monkeypatch.setattr(keys, "TIMEOUT", 60.0)
    monkeypatch.setattr(keys, "PAUSE", 0.0)
    for variable in ("PARTSEAL_WRAPPING_KEY", "PARTSEAL_PKCS11_PIN", "PARTSEAL_TRANSIT_TOKEN"):
        monkeypatch.delenv(variable, raising=False)
