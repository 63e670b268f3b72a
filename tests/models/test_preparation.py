"""From rows to a model's inputs: detection, marks, cleaning, hashing, series and pictures."""

import hmac
import json
import math
import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from veilmul import InputError
from veilmul_common.attention.detection import detect
from veilmul_common.attention.hashing import Hasher
from veilmul_common.attention.images import read_image
from veilmul_common.attention.marks import Region, Span, patch_weights
from veilmul_common.attention.recipe import ImageInput, Recipe, Scaler, validated
from veilmul_common.attention.rows import parse_marks, parse_regions, read_examples
from veilmul_common.attention.samples import Encoder, Example
from veilmul_common.attention.series import fit_scaler, z_scores
from veilmul_common.attention.text import split_words
from veilmul_common.tables import read_table
from veilmul_server.training import augmentation

BASE = {"labels": ["a", "b"], "salt": "0" * 64, "data_root": "0" * 64, "buckets": 4096}
TEXT = {**BASE, "text": {"column": "text", "length": 8}}
GREY = ImageInput(column="image", size=8, patch=4, channels=1)


@pytest.mark.parametrize(
    "secret",
    [
        "4111 1111 1111 1111",
        "4111-1111-1111-1111",
        "378282246310005",
        "GB82 WEST 1234 5698 7654 32",
        "gb82\u00a0west\u00a01234\u00a05698\u00a07654\u00a032",
        "DE89370400440532013000",
        "jo.o'neil+bank@mail.example.co.uk",
        "+44 20 7946 0958",
        "(202) 555-0143",
        "06.12.34.56.78",
    ],
)
def test_what_is_detected_is_removed_whole(secret):
    assert split_words(f"Use {secret} for it.")[0] == ["use", "for", "it", "."]
    assert len(split_words(f"Use {secret} for it.", detected=0)[0]) > 4


def test_a_card_is_found_within_a_longer_run_of_digits():
    text = "ref 99 4111 1111 1111 1111 12 25 123"
    assert "4111 1111 1111 1111" in [text[span.start : span.stop] for span in detect(text)]


@pytest.mark.parametrize(
    "text",
    ["on 2024-01-15", "on 15.01.2024", "£1234567", "12345.67 euros", "1,234,567", "2019-2024"],
)
def test_dates_and_amounts_are_left(text):
    assert detect(text) == []


def test_marks_are_read_only_once():
    assert split_words("Jane pays", iter([Span(0, 4)]))[0] == ["pays"]


def test_cleaning():
    text = '<p class="x">Ｗhy’s 1 < 2 &amp; CAFE\u0301\x1b</p><br/> 我卡'
    assert split_words(text)[0] == ["why", "'", "s", "1", "<", "2", "&", "café", "我", "卡"]


def test_a_mark_weighs_its_tokens_and_its_span():
    text = "pay Jane Doe and Al"
    _, weights = split_words(text, parse_marks("jane  doe=0.5; Al=0,5", text))
    assert np.exp(weights) == pytest.approx([1, 0.5 / math.sqrt(2), 0.5 / math.sqrt(2), 1, 0.5])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: parse_marks("Jnae", "pay Jane"), "not in the text"),
        (lambda: parse_marks("Jane=2", "pay Jane"), "from 0 to 1"),
        (lambda: parse_regions("1 2 3"), "LEFT TOP"),
        (lambda: parse_regions("5 5 5 9"), "empty"),
        (lambda: Span(0, 1, math.nan), "from 0 to 1"),
        (lambda: split_words("ab", [Span(0, 3)]), "past the end"),
        (lambda: split_words("a" * 50_001), "at most"),
        (lambda: patch_weights(8, 8, 2, [Region(8, 0, 9, 1)]), "outside"),
        (lambda: Encoder(Recipe(**TEXT))(Example("a " * 9)), "--truncate"),
        (lambda: Encoder(Recipe(**TEXT))(Example()), "needs text"),
        (lambda: Encoder(Recipe(**TEXT))("a bare text"), "expected an Example"),
        (lambda: Example(math.nan), "must be a string"),
        (lambda: Example("Jane", [(0, 4)]), "list of Spans"),
        (lambda: Example("Jane", iter([Span(0, 4)])), "list of Spans"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize(
    "change",
    [
        {"format": 2},
        {"text": {"column": "text", "length": 10**9}},
        {"text": None},
        {"labels": ["a", "a"]},
        {"salt": "zz"},
        {"image": {"column": "i", "size": 512, "patch": 1, "channels": 3}},
        {"privacy": {"epsilon": math.nan, "delta": 0.1}},
        {"\x1b[2J": 1},
    ],
)
def test_a_bad_recipe_is_refused(change):
    assert validated(Recipe, json.dumps(TEXT), "recipe").length == 8
    with pytest.raises(InputError) as refusal:
        validated(Recipe, json.dumps(TEXT | change), "recipe")
    assert str(refusal.value).isprintable()


def test_hashing_is_stable_and_salted():
    def bucket(feature):
        return int.from_bytes(hmac.digest(bytes(32), feature, "sha256")[:8]) % 4096

    ids = Hasher(Recipe(**TEXT)).words(["card"])[0]
    assert ids[:3].tolist() == [*map(bucket, (b"word card", b"stem card", b"piece <car"))]
    assert (ids != Hasher(Recipe(**TEXT | {"salt": "1" * 64})).words(["card"])[0]).all()


def test_near_values_share_more_features():
    paths = Hasher(Recipe(**TEXT)).bin_paths(0)
    assert [int((paths[0] == paths[other]).sum()) for other in (1, 3, 15, 31)] == [4, 3, 1, 0]


def test_gaps_outliers_and_z_scores():
    scaler = fit_scaler(np.array([1, 2, np.nan, 3, 4, 1e9]))
    assert (scaler.low, scaler.high, scaler.mean) == (-4, 10, 4)
    window = np.array([np.nan, 2, np.nan, 6, 1e9, np.nan])
    found = z_scores(window, Scaler(low=0, high=10, mean=2, deviation=2))
    assert found.tolist() == [0, 0, 1, 2, 4, 4]


def test_windows_are_in_order_of_date_and_never_look_ahead(tmp_path):
    (tmp_path / "s.csv").write_text("day,x\n2024-01-03,7\n2024-01-02,\n2024-01-01,1\n")
    recipe = Recipe(**BASE, series={"date": "day", "window": 2, "columns": {"x": {}}})
    examples = read_examples(read_table(tmp_path / "s.csv"), recipe, tmp_path)
    filled = {row: z_scores(x.window[:, 0], Scaler()).tolist() for row, x in examples.items()}
    assert [*filled.items()] == [(1, [1, 1]), (0, [7, 7])]


def test_a_removed_region_does_not_bleed_into_other_patches(tmp_path, rng):
    picture, found = rng.integers(0, 256, (30, 30), np.uint8), []
    for value in (0, 255):
        picture[:15, 15:] = value
        Image.fromarray(picture).save(tmp_path / "a.png")
        found.append(read_image(tmp_path / "a.png", GREY, parse_regions("15 0 99 15")))
    assert np.array_equal(found[0][0], found[1][0])
    assert found[0][1].tolist() == [0, -np.inf, 0, 0]


def test_pictures_of_other_kinds(tmp_path):
    Image.fromarray(np.full((8, 8), 0x8000, np.uint16)).save(tmp_path / "deep.png")
    assert (read_image(tmp_path / "deep.png", GREY)[0] == 128).all()
    Image.new("RGBA", (8, 8)).save(tmp_path / "clear.png")
    assert (read_image(tmp_path / "clear.png", GREY)[0] == 255).all()
    named = Example(image=str(tmp_path / "deep.png"))
    assert (Encoder(Recipe(**BASE, image=GREY))(named).pixels == 128).all()


def exif(orientation):
    """With a resolution that is wrongly stored as text, as some cameras write it."""
    tags = struct.pack("<HHHII HHI4s I", 2, 274, 3, 1, orientation, 282, 2, 4, b"72", 0)
    return b"Exif\0\0II*\0\x08\0\0\0" + tags


RAMP = (3 * np.arange(60) + 1.5 * np.arange(40)[:, None]).astype(np.uint8)
SAVED = {
    "turned.tif": (Image.fromarray(np.rot90(RAMP)), {"tiffinfo": {274: 6}}),
    "turned.jpg": (Image.fromarray(np.rot90(RAMP)), {"exif": exif(6)}),
    "negative.tif": (Image.fromarray(~(RAMP * np.uint16(257))), {"tiffinfo": {262: 0}}),
    "lab.tif": (Image.fromarray(RAMP).convert("RGB").convert("LAB"), {}),
    "bad-tags.png": (Image.fromarray(RAMP), {"exif": b"Exif\0\0garbage!"}),
    "phone.mpo": (
        Image.fromarray(RAMP),
        {"save_all": True, "append_images": [Image.new("L", (4, 4))]},
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_pictures_as_cameras_and_scanners_save_them(tmp_path, name):
    picture, options = SAVED[name]
    picture.save(tmp_path / name, **options)
    Image.fromarray(RAMP).save(tmp_path / "clean.png")
    found, clean = (read_image(tmp_path / each, GREY)[0] for each in (name, "clean.png"))
    assert np.abs(found.astype(int) - clean).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_upright(tmp_path, orientation):
    tags = Image.Exif()
    tags[274] = orientation
    Image.fromarray(RAMP).save(tmp_path / "a.png", exif=tags)
    with Image.open(tmp_path / "a.png") as stored:
        ImageOps.exif_transpose(stored).save(tmp_path / "b.png")
    assert np.array_equal(*(read_image(tmp_path / f"{name}.png", GREY)[0] for name in "ab"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("text.png", "it is damaged, or is none of PNG"),
        ("pages.tif", "it has several pages"),
        ("gone.png", "No such file"),
    ],
)
def test_a_picture_that_cannot_be_used_gets_its_cause(tmp_path, name, cause):
    (tmp_path / "text.png").write_text("no picture")
    first, second = (Image.new("L", (8, 8), shade) for shade in (0, 255))
    first.save(tmp_path / "pages.tif", save_all=True, append_images=[second])
    with pytest.raises(InputError, match=f"cannot read the picture .*{name}: {cause}"):
        read_image(tmp_path / name, GREY)


@pytest.mark.parametrize("mix", [augmentation.cut_mix, augmentation.mosaic])
def test_mixed_pictures_get_labels_in_proportion(mix, rng):
    pixels = torch.arange(4.0).view(4, 1, 1, 1).expand(4, 1, 12, 12)
    mixed, shares = mix(pixels, torch.eye(4), rng)
    areas = torch.stack([(mixed == label).float().mean((1, 2, 3)) for label in range(4)], 1)
    assert torch.allclose(shares, areas)
    assert (shares.diag() < 1).all()


def test_cut_out_blanks_a_square(rng):
    cut, shares = augmentation.cut_out(torch.ones(4, 1, 8, 8), torch.eye(4), rng)
    assert set((cut == -1).sum((1, 2, 3)).tolist()) <= {1, 4, 9, 16}
    assert shares.equal(torch.eye(4))


def test_text_augmentation_deletes_inserts_and_replaces(rng):
    encode = Encoder(Recipe(**TEXT))
    sample, (big, large) = encode(Example("a big fee")), encode.hasher.words(["big", "large"])
    varied = [
        augmentation.vary_text(sample, {big.tobytes(): large[None]}, 8, rng) for _ in range(100)
    ]
    assert {2, 3, 4} <= {len(each.ids) for each in varied}
    assert any((each.ids == large).all(1).any() for each in varied)
    assert np.array_equal(sample.ids[1], big)
