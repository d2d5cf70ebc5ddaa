from unittest.mock import Mock

from partseal.adapters.server.owners import Owners


def connect(owners, count, owner=None, idle=True):
    sockets = [Mock() for _ in range(count)]
    for each in sockets:
        owners.add(each, lambda: idle)
        owners.assign(each, owner)
    return sockets


def dropped(*sockets):
    return [each for each in sockets if each.abort.called]


def test_the_oldest_stranger_makes_way_even_beside_a_principal_that_has_more():
    owners = Owners()
    router, strangers = connect(owners, 12, "router"), connect(owners, 4)
    assert owners.drop_one() and dropped(*router, *strangers) == strangers[:1]


def test_a_few_strangers_get_time_to_show_who_they_are_at_the_cost_of_whoever_has_the_most():
    owners = Owners()
    quiet, stranger = connect(owners, 2, "quiet"), connect(owners, 1)
    busy, idle = connect(owners, 12, "greedy", idle=False), connect(owners, 1, "greedy")
    assert owners.drop_one() and dropped(*quiet, *stranger, *busy, *idle) == idle
    assert owners.drop_one() and dropped(*quiet, *stranger, *busy) == busy[:1]


def test_nobodys_only_call_is_cut_off():
    owners = Owners()
    sockets = [*connect(owners, 1, "a", idle=False), *connect(owners, 1, "b", idle=False)]
    assert not owners.drop_one() and not dropped(*sockets)
