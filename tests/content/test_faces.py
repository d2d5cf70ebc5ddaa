import pytest
from PIL import Image
from skimage import data as photographs

from benchmarks.faces import is_found, scene
from partseal.content import face_search, faces
from partseal.content.faces import detector, find_faces
from partseal.content.regions import Region, cut
from partseal.model.errors import Denied, InputError, Malformed
from tests.support.media import FACE, decoded, encoded, photo


def test_a_face_is_found_and_filled_in_a_large_photo_that_is_stored_on_its_side():
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = photo().crop((0, 0, 512, 200)).resize((1536, 600))
    data = encoded(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    filled, _ = cut(data, find_faces(data))
    eyes_to_mouth = decoded(filled).crop((190 * 3, 90 * 3, 260 * 3, 155 * 3))
    assert eyes_to_mouth.getcolors() == [(210 * 195, (128, 128, 128))]


def test_a_blank_or_tiny_picture_has_no_face():
    assert find_faces(encoded(Image.new("RGB", (99, 99)))) == find_faces(encoded(Image.new("L", (3, 900)))) == ()


@pytest.mark.parametrize(("side", "angle"), [(24, 0), (24, 200), (80, 30), (80, 112), (150, 270)])
def test_a_face_is_found_at_any_size_and_angle(side, angle):
    background = Image.fromarray(photographs.brick()).resize((160, 160))
    assert is_found(*scene(photographs.lfw_subset()[1], background, side, angle))


def test_a_cat_and_a_cup_are_no_faces():
    assert [find_faces(encoded(Image.fromarray(each()))) for each in (photographs.chelsea, photographs.coffee)] == [
        (),
        (),
    ]


def test_a_picture_too_small_for_a_face_is_not_searched(monkeypatch):
    monkeypatch.setattr(face_search, "_hints", None)
    assert face_search.search(encoded(Image.new("RGB", (900, 9))), []) == []


def test_a_small_face_off_the_centre_of_a_wide_picture_is_placed_rightly():
    picture = Image.new("RGB", (1200, 300), "teal")
    picture.paste(photo().crop((130, 20, 330, 220)).resize((64, 64)).rotate(90), (1000, 30))
    ((_, x, y, w, h),) = find_faces(encoded(picture))
    assert 990 < x < 1018 and 1050 < x + w < 1074 and 20 < y < 50 and 78 < y + h < 104


def test_a_marked_face_adds_no_region_and_a_mark_elsewhere_hides_none():
    picture = encoded(photo().crop((0, 0, 512, 200)))
    assert find_faces(picture, [Region(**FACE)]) == ()
    assert len(find_faces(picture, [Region("face", 0, 0, 200, 120)])) == 1


def test_a_face_that_could_not_be_cut_out_or_a_frame_that_is_not_searched_is_a_refusal():
    head = photo().crop((0, 0, 512, 200))
    for data in (encoded(head.convert("P")), encoded(Image.new("RGB", head.size), save_all=True, append_images=[head])):
        with pytest.raises(Malformed, match=r"region\.format"):
            find_faces(data)


def test_a_model_that_is_missing_or_damaged_is_named(tmp_path):
    pytest.importorskip("cv2")
    with pytest.raises(InputError, match=r"no file .*yunet_2023mar\.onnx"):
        detector(tmp_path)
    (tmp_path / "yunet.onnx").write_text("no model")
    with pytest.raises(Denied, match="does not load"):
        detector(tmp_path / "yunet.onnx")(encoded(photo()), ())


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(faces, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"\[faces\]"):
        detector()
