import json

import pytest

pytestmark = pytest.mark.timeout(300)


def test_a_live_call_reaches_one_listener_until_it_is_revoked(partseal):
    ran = partseal("demo", "--scenario", "live-call", "--json")
    checks = json.loads(ran.out)["checks"]
    assert ran.code == 0 and len(checks) == 6, [check for check in checks if not check["held"]]
