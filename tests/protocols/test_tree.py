import orjson
import pytest

from partseal.model.errors import Denied
from partseal.model.label import Label
from partseal.model.part import Part
from partseal.protocols.conversations import Conversations
from partseal.protocols.faults import Fault, PastLimit
from partseal.protocols.messages import Limits
from partseal.protocols.tree import MAX_ID, Tree
from tests.support.trees import WITHHELD, cleared


def contents(message):
    return [(item.role, item.part.content) for item in message.items]


def test_whatever_is_not_named_is_an_aside_with_its_name():
    root = {"a": {"text": "hi", "more": "x"}, "b": ["y"], "n": 3, "large": 536904399, "kept": "z" * (MAX_ID + 1)}
    tree = Tree(root, Limits())
    tree.text(root["a"], "text")
    tree.keep(root, "kept")
    message = tree.message()
    asides = [{"more": "x"}, {"b": ["y"]}, {"large": 536904399}, {"kept": root["kept"]}]
    assert contents(message) == [("content", "hi"), *(("aside", each) for each in asides)]
    assert {*message.ids} == {"a", "n"}


def test_withheld_asides_are_left_out_and_an_errors_message_becomes_a_notice():
    root = {"error": {"message": "x", "code": "y"}, "list": ["a", "b", "c"]}
    tree = Tree(root, Limits())
    tree.enter(root["error"])
    tree.enter(root["list"])
    filled = tree.fill(cleared(tree.message(), lambda item: item.part if item.part.content == "b" else None))
    assert filled == {"error": {"message": WITHHELD}, "list": ["b"]}


def test_a_notice_that_has_no_place_refuses_the_message():
    tree = Tree({"file": "AAEC"}, Limits())
    tree.file(tree.root, "file", None)
    with pytest.raises(Denied, match="nothing can stand in"):
        tree.fill(cleared(tree.message(), lambda item: None))


def test_a_files_name_is_written_back_with_it():
    tree = Tree({"data": "data:text/plain;base64,aGk=", "name": "a.txt"}, Limits())
    tree.file(tree.root, "data", None, name_key="name")
    message = tree.message()
    assert [item.part for item in message.items] == [Part("raw", b"hi", "text/plain", "a.txt")]
    filled = tree.fill(cleared(message, lambda item: item.part._replace(content=b"ho", filename="b.txt")))
    assert filled == {"data": "data:text/plain;base64,aG8=", "name": "b.txt"}


@pytest.mark.parametrize(("given", "kind"), [('{"a": 1}', "data"), ('{"a": ', "text"), ('{"a": 1, "a": 2}', "text")])
def test_arguments_are_data_unless_they_are_broken_and_their_notice_is_json(given, kind):
    tree = Tree([given], Limits())
    tree.arguments(tree.root, 0)
    message = tree.message()
    assert message.items[0].part.kind == kind
    assert tree.fill(cleared(message, lambda item: None)) == [f'{{"notice":"{WITHHELD}"}}']


def test_the_number_of_places_and_the_length_of_a_reference_are_bounded():
    with pytest.raises(PastLimit):
        Tree(["a"] * 17, Limits(parts=1)).message()
    tree = Tree(["a" * 1000], Limits())
    with pytest.raises(Fault, match="expected an id"):
        tree.reference(tree.root, 0)


def test_an_integer_of_more_than_64_bits_can_be_written_again_wherever_it_stands():
    root = dict.fromkeys(("kept", "data", "aside"), 10**30) | {"list": [10**30], "turn": [10**30]}
    tree = Tree(root, Limits())
    tree.conversation(Conversations().between("agent"), [(root, "turn")], tree.data)
    tree.keep(root, "kept", "list")
    tree.data(root, "data")
    assert orjson.dumps(tree.fill(cleared(tree.message()))).count(b"30") == 5


def converse(seen, *turns, change=lambda item: item.part):
    """Each turn is a list of texts, and each text is labelled by itself."""
    tree = Tree([[*turn] for turn in turns], Limits())

    def read(node, key):
        for index, text in enumerate(node[key]):
            (tree.reference if text.startswith("file-") else tree.text)(node[key], index)

    tree.conversation(seen, [(tree.root, index) for index in range(len(turns))], read)
    message = tree.message()
    tree.fill(cleared(message, change, label=lambda item: item.known[0] if item.known else label(item.part.content)))
    return message.items


def label(text):
    return Label(declarations=(text,))


def test_an_unchanged_beginning_is_not_read_again_and_keeps_its_labels():
    conversations = Conversations()
    seen = conversations.between("agent", "model")
    converse(seen, ["a"], ["b"])
    *known, new = converse(seen, ["a"], ["b"], ["c"])
    assert ([each.known for each in known], new.part.content) == ([(label("a"),), (label("b"),)], "c")
    assert [each.part.content for each in converse(seen, ["A"], ["b"])] == ["A", "b"]
    for other in (conversations.between("agent", "another"), seen.about("another API")):
        assert [each.part.content for each in converse(other, ["a"], ["b"])] == ["a", "b"]


def test_a_turn_that_was_changed_is_read_again_and_each_item_keeps_its_own_label():
    seen = Conversations().between("agent", "model")
    converse(seen, ["note", "scan"], change=lambda item: None if item.part.content == "scan" else item.part)
    again = converse(seen, ["note", "scan"], ["more"])
    assert [each.repeats for each in again] == [(label("note"),), (label("scan"),), None]


def test_a_reference_is_looked_up_on_every_turn():
    seen = Conversations().between("agent", "model")
    converse(seen, ["file-1"])
    assert converse(seen, ["file-1"], ["more"])[0].refers == "file-1"
