import pytest

from partseal.audit.query import Filter, Logs
from partseal.audit.store import BLOCK
from partseal.audit.verification import verify_log
from tests.support.audit import decision, fill, numbered, source_at


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_in_another_encoding_keeps_a_whole_log(postgres, encoding):
    source = source_at(postgres.new_database(encoding), "hôpital")
    fill(source, [decision("画像"), *numbered(BLOCK)])
    report = verify_log(source)
    assert (report.problems, report.signed) == ([], BLOCK + 1)
    with Logs([source]) as logs:
        assert [record.fields["message_id"] for record in logs.oldest(Filter(message="画像"))] == ["画像"]
