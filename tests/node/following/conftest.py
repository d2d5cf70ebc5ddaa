from tests.support.ward import own_ward, shared_ward, ward, ward_home  # noqa: F401
