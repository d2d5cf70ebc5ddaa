"""Protected regions through real nodes: who sees a face, and who sees grey."""

import pytest
from PIL import Image, ImageChops, ImageStat

from partseal.content import faces
from partseal.core.regions import face_objection
from partseal.core.stages import LabelledItem
from partseal.crypto.permits import redeem
from partseal.model.errors import Denied, InputError
from partseal.model.label import Decision
from partseal.model.principal import Principal
from partseal.sandbox import confinement
from tests.support.journeys import Map, job, packets_at, portrait, sealer_of, thumbnailer
from tests.support.media import FACE, decoded, encoded, photo
from tests.support.network import answer_of, content_of, message, raw, refusal, rpc, scan, task_of, text

BOX = (FACE["x"], FACE["y"], FACE["x"] + FACE["w"], FACE["y"] + FACE["h"])
SMALL = {"physician": [{"media": "image/*", "max-width": 128}], "billing": [{"media": "image/*", "max-width": 128}]}


def pixels(part):
    return decoded(content_of(part)).convert("RGB")


def face_is_filled(part):
    picture = pixels(part)
    left, top, right, bottom = (side * picture.width // 512 for side in BOX)
    return all(
        abs(each - 128) <= 2 for each in sum(picture.crop((left + 4, top + 4, right - 4, bottom - 4)).getextrema(), ())
    )


def is_whole(part):
    """Whether the face is as it would be had the picture been scaled without being cut."""
    picture = pixels(part)
    difference = ImageChops.difference(picture, photo().resize(picture.size, Image.Resampling.LANCZOS))
    return max(ImageStat.Stat(difference.crop([side * picture.width // 512 for side in BOX])).mean) < 1


def another_face():
    picture = photo()
    picture.paste(ImageChops.invert(picture.crop(BOX)), BOX)
    return picture


@pytest.mark.parametrize("sender", ["plain", "sealing", "plain through a node"])
async def test_a_reader_of_the_region_gets_the_picture_whole_and_another_gets_it_filled(net, sender):
    readers = {name: await net.edge(name) for name in ("physician", "billing")}
    await net.gateway("core-gateway", *readers)
    exif = Image.Exif()
    exif[0x010E] = "taken at home"
    for name in readers:
        client, path = net.plain("intake", name), "/"
        if sender == "sealing":
            client = net.sealing("intake", name, "core-gateway")
        elif sender != "plain":
            client, path = net.plain("intake", "core-gateway"), f"/to/{name}/"
        task_of(await client.post(path, json=message(portrait(exif=exif))))
    (whole,), (filled,) = readers["physician"].parts, readers["billing"].parts
    assert pixels(whole).tobytes() == photo().tobytes()
    assert face_is_filled(filled) and b"taken at home" not in content_of(filled)
    assert ImageChops.difference(pixels(filled), photo()).getbbox() == BOX


async def test_a_reader_of_the_picture_alone_holds_no_key_to_the_region(net):
    await net.edge("billing")
    task_of(await net.sealing("intake", "billing").post("/", json=message(portrait())))
    ((envelope,),) = packets_at(net, "billing")[0].envelopes.values()
    (region,) = envelope.attachments
    assert sealer_of(net, "physician").open(region).content
    with pytest.raises(Denied):
        sealer_of(net, "billing").open(region)


async def test_a_face_in_a_reply_is_filled_for_a_caller_who_may_not_see_it(net):
    agent = await net.edge("radiologist")
    agent.answer = lambda _: [portrait()]
    for connect in (net.plain, net.sealing):
        for name, as_it_should_be in (("physician", is_whole), ("billing", face_is_filled)):
            client = connect(name, "radiologist")
            response = await client.post("/", json=message(text("the photo, please")))
            later = await client.post("/", json=rpc("GetTask", {"id": task_of(response)["id"]}))
            assert as_it_should_be(answer_of(response)[0]) and as_it_should_be(answer_of(later)[0])


@pytest.mark.parametrize("name", ["PNG", "JPEG"])
@pytest.mark.parametrize("connect", ["plain", "sealing"])
async def test_two_photos_that_differ_only_in_the_face_give_the_transformer_the_same_bytes(net, connect, name):
    agent = await net.edge("thumbnailer", thumbnailer())
    client = getattr(net, connect)("physician", "thumbnailer")
    outputs = []
    for picture in (photo(), another_face()):
        outputs += answer_of(await client.post("/", json=job("resize", portrait(picture, name), size=128)))
    one, other = (sent["parts"] for sent in agent.messages)
    assert one == other and face_is_filled(one[0])
    assert pixels(outputs[0]).tobytes() != pixels(outputs[1]).tobytes()


async def test_a_permits_key_does_not_open_the_region(net):
    await net.edge("thumbnailer", thumbnailer())
    task_of(await net.sealing("physician", "thumbnailer").post("/", json=job("resize", portrait())))
    (packet,), sealer = packets_at(net, "thumbnailer"), sealer_of(net, "thumbnailer")
    envelope, permit = packet.envelopes[0][0], packet.permits[0]
    assert face_is_filled(raw(redeem(sealer, permit, envelope, packet.manifest.issued).content))
    assert not sealer.can_open(envelope.attachments[0])
    with pytest.raises(Denied):
        redeem(sealer, permit, envelope.attachments[0], packet.manifest.issued)


@pytest.mark.parametrize("connect", ["plain", "sealing"])
async def test_a_thumbnail_comes_back_whole_only_to_a_reader_of_the_region(net, connect):
    await net.edge("thumbnailer", thumbnailer())
    for name, as_it_should_be in (("physician", is_whole), ("intake", face_is_filled)):
        client = getattr(net, connect)(name, "thumbnailer")
        (output,) = answer_of(await client.post("/", json=job("resize", portrait(), size=128)))
        assert pixels(output).size == (128, 128) and as_it_should_be(output)


async def test_a_job_that_is_barred_by_an_earlier_read_names_that_read(net):
    star = Map(net, [(name, "thumbnailer", 1) for name in ("intake", "physician")], limits=SMALL)
    await net.edge("thumbnailer", thumbnailer(), **star("thumbnailer"))
    await net.edge("physician")
    client = net.sealing("intake", "physician", **star("intake"))
    await net.edge("radiologist")
    task_of(await net.sealing("intake", "radiologist").post("/", json=message(scan())))
    response = await client.post("/", json=message(portrait()))
    assert response.status_code == 403 and 'it derives from \\"medical-imaging\\", read in audit' in response.text


async def test_a_picture_that_is_resized_on_the_way_keeps_its_region_protected_from_then_on(net):
    star = Map(net, [(name, "thumbnailer", 1) for name in ("intake", "physician", "billing")], limits=SMALL)
    agent = await net.edge("thumbnailer", thumbnailer(), **star("thumbnailer"))
    readers = {name: await net.edge(name) for name in SMALL}
    client = net.sealing("intake", "physician", **star("intake"))
    for name in readers:
        response = await client.post(f"partseal://{name}/", json=message(portrait()))
        # The reader's agent repeats what it got, and intake may not see faces.
        assert face_is_filled(task_of(response)["history"][0]["parts"][0])
    (whole,), (filled,) = readers["physician"].parts, readers["billing"].parts
    assert pixels(whole).size == pixels(filled).size == (128, 128)
    assert is_whole(whole) and face_is_filled(filled) and face_is_filled(agent.parts[0])
    task_of(await net.plain("physician", "billing").post("/", json=message(whole)))
    assert face_is_filled(readers["billing"].parts[0])


@pytest.mark.parametrize("connect", ["plain", "sealing"])
async def test_a_region_that_cannot_be_protected_refuses_its_part(net, connect):
    agent = await net.edge("physician")
    client, png = getattr(net, connect)("intake", "physician"), encoded(photo())
    huge = encoded(photo().convert("1").resize((8000, 8000)))
    for part, expected in (
        (portrait(regions=[FACE | {"x": 500}]), (400, "region.malformed")),
        (portrait(regions=[FACE | {"w": "110"}]), (400, "region.malformed")),
        (portrait(regions=["face"]), (400, "region.malformed")),
        (portrait(regions=[FACE | {"kind": "tattoo"}]), (403, "region.undeclared")),
        (portrait(regions=[FACE] * 65), (413, "region.too-many")),
        (
            {"url": "https://a.example/", "mediaType": "image/png", "metadata": {"regions": [FACE]}},
            (400, "region.malformed"),
        ),
        (raw(png[:9000], "image/png", regions=[FACE]), (400, "image.malformed")),
        (raw(huge, "image/png", regions=[FACE]), (413, "image.too-large")),
    ):
        response = await client.post("/", json=message(text("see this"), part))
        assert refusal(response) == expected and "(part 1)" in response.text
    assert agent.calls == []


async def test_the_detector_protects_a_face_that_was_not_declared(net):
    readers = {name: await net.edge(name) for name in ("physician", "billing")}
    client = net.sealing("intake", "physician", peers=net.urls(*readers))
    for name in readers:
        task_of(await client.post(f"partseal://{name}/", json=message(raw(encoded(photo()), "image/png"))))
    (whole,), (filled,) = readers["physician"].parts, readers["billing"].parts
    assert is_whole(whole) and whole["metadata"]["regions"][0]["kind"] == "face"
    assert pixels(filled).crop((200, 95, 250, 145)).getcolors() == [(2500, (128, 128, 128))]


@pytest.fixture
def no_detector(monkeypatch):
    monkeypatch.setattr(faces, "find_spec", lambda _: None)


@pytest.mark.parametrize("connect", ["plain", "sealing"])
async def test_without_a_detector_an_unmarked_picture_is_only_for_those_who_may_see_faces(net, no_detector, connect):
    readers = {name: await net.edge(name) for name in ("physician", "billing")}
    unmarked = raw(encoded(photo()), "image/png")
    task_of(await getattr(net, connect)("intake", "physician").post("/", json=message(unmarked)))
    assert content_of(readers["physician"].parts[0]) == content_of(unmarked)
    billing = getattr(net, connect)("intake", "billing")
    response = await billing.post("/", json=message(unmarked))
    assert refusal(response) == (403, "region.no-detector") and "pip install '.[faces]'" in response.text
    assert readers["billing"].calls == []
    task_of(await billing.post("/", json=message(portrait())))
    assert face_is_filled(readers["billing"].parts[0])


async def test_a_picture_that_was_not_searched_is_sealed_to_those_who_may_see_faces(net, no_detector):
    await net.edge("physician")
    task_of(await net.sealing("intake", "physician").post("/", json=message(raw(encoded(photo()), "image/png"))))
    ((envelope,),) = packets_at(net, "physician")[0].envelopes.values()
    assert sealer_of(net, "physician").can_open(envelope) and not sealer_of(net, "billing").can_open(envelope)
    # A later node may have the key, and must not use it for a recipient who may not see faces.
    item = LabelledItem(0, Principal("intake"), label=envelope.statement.label, envelope=envelope)
    assert face_objection(None, item, Decision("readable")).rule == "region.no-detector"
    assert face_objection(None, item, Decision("readable", regions=("face",))) is None


@pytest.mark.parametrize("connect", ["plain", "sealing"])
async def test_a_picture_that_cannot_be_searched_is_only_for_those_who_may_see_faces(net, connect):
    readers = {name: await net.edge(name) for name in ("physician", "billing")}
    for part, rule in (
        (raw(encoded(photo())[:9000], "image/png"), "image.malformed"),
        (raw(encoded(photo().crop((0, 0, 512, 200)).convert("P")), "image/png"), "region.format"),
        ({"url": "https://a.example/", "mediaType": "image/png"}, "region.unsupported"),
    ):
        assert refusal(await getattr(net, connect)("intake", "billing").post("/", json=message(part))) == (403, rule)
        task_of(await getattr(net, connect)("intake", "physician").post("/", json=message(part)))
    assert readers["billing"].calls == []


async def test_a_node_that_would_parse_files_starts_without_a_sandbox_only_if_told_to(net, monkeypatch):
    monkeypatch.setattr(confinement, "missing", lambda: "Landlock is off")
    monkeypatch.setattr("partseal.sandbox.calls._state.unsafe", False)
    with pytest.raises(InputError, match="needs a sandbox, but Landlock is off"):
        await net.edge("physician")
    await net.edge("billing", unsafe_no_sandbox=True)
