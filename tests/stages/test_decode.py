"""``decode``, and the buckets that are made before it."""

import io
import json
import tarfile
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from PIL import Image

import streamds as sds
from streamds.plan.flows import batches
from streamds.stages import functions
from streamds.storage import Store


def picture(size=(4, 2), **options):
    file = io.BytesIO()
    Image.new("RGB", size, (255, 0, 0)).save(file, "PNG", **options)
    return file.getvalue()


def sound(samples, rate=8000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="WAV", subtype="FLOAT")
    return file.getvalue()


def test_images_are_alike_from_a_folder_a_tar_and_records(tmp_path):
    (tmp_path / "pictures/red").mkdir(parents=True)
    (file := tmp_path / "pictures/red/a.png").write_bytes(picture())
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(file, "a.png")
    records = [{"image": {"bytes": picture(), "path": "a.png"}}, {"image": {"bytes": None, "path": str(file)}}]
    images = [
        sds.convert(tmp_path / "pictures", tmp_path / "one").decode("image")[0]["image"],
        sds.convert(tmp_path / "a.tar", tmp_path / "two").decode("png")[0]["png"],
        *(row["image"] for row in sds.Loader(sds.from_rows(records).decode("image"), num_workers=1)),
    ]
    assert [np.asarray(image).tolist() for image in images] == [[[[255, 0, 0]] * 4] * 2] * 4


def test_images_are_turned_upright_and_converted():
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    row = sds.from_rows([{"a": [picture(exif=exif), None]}]).decode("a", mode="L")[0]
    assert (row["a"][0].size, row["a"][0].mode, row["a"][1], list(row)) == ((2, 4), "L", None, ["a"])


def test_sounds_are_arrays_with_their_rate_unless_it_is_chosen():
    wave = np.sin(np.arange(800) / 10).astype(np.float32)
    ds = sds.from_rows([{"audio": sound(np.stack([wave, 0 * wave], axis=1))}])
    row = ds.decode("audio")[0]
    assert np.array_equal(row["audio"], wave / 2) and row["audio_sampling_rate"] == 8000
    assert ds.decode("audio", mono=False)[0]["audio"].shape == (800, 2)
    (resampled,) = ds.decode("audio", sampling_rate=16000)[0].values()
    assert np.allclose(resampled[200:1400:2], wave[100:700] / 2, atol=1e-3)


@pytest.mark.parametrize("bad", [b"neither", picture((64, 64))[:60], "a.png", {"bytes": None, "path": "absent.png"}])
def test_what_cannot_be_decoded_names_its_row_and_can_be_skipped(bad):
    stream = sds.from_rows([{"file": picture()}, {"file": bad}]).decode("file")
    with pytest.raises(sds.StreamdsError, match="decode cannot read 'file' of row 1"):
        list(stream)
    assert len(list(sds.Loader(stream, skip_errors=1))) == 1


def test_a_notebook_shows_thumbnails_and_a_terminal_words():
    ds = sds.from_rows([{"image": picture((900, 300)), "other": b"no image"}])
    assert ds.preview()._repr_html_().count("<img") == 1
    assert "<RGB image of 900 x 300>" in str(ds.decode("image").preview())


@pytest.fixture(scope="module")
def clips():
    lengths = [1 + n * 7 % 50 for n in range(200)]
    return sds.from_rows([{"id": n, "frames": size, "audio": sound(np.ones(size))} for n, size in enumerate(lengths)])


def test_buckets_are_made_before_decoding_and_are_the_same(clips):
    seen = []

    def measure(row):
        seen.append(row["id"])
        return {"size": len(row["audio"])}

    def loader(rows, **options):
        return sds.Loader(
            rows.shuffle().batch(4, bucket="frames", drop="frames", window=100), format="numpy", **options
        )

    late = clips.decode("audio").map(measure)
    first = loader(late)
    made = list(islice(first, 3))
    assert len(seen) <= 24  # Not the window's 100.
    resumed = loader(late, num_workers=2)
    resumed.load_state_dict(first.state_dict())
    made += resumed
    assert [batch["id"].tolist() for batch in made] == [batch["id"].tolist() for batch in loader(clips)]
    assert all(batch["audio"].sum(axis=1).tolist() == batch["size"].tolist() for batch in made)


def test_groups_by_what_a_function_makes_wait_for_it(clips):
    stream = clips.decode("audio").map(lambda row: {"frames": row["id"] % 2}).batch(4, group_by="frames")
    assert all(len(set(batch["frames"].tolist())) == 1 for batch in stream)


def test_a_large_group_names_the_argument_to_lower(clips, caplog, monkeypatch):
    list(clips.decode("audio").map_batches(dict).batch(4, bucket="audio"))
    assert not caplog.messages
    for module in (batches, functions):
        monkeypatch.setattr(module, "LARGE_GROUP_BYTES", 100)
    list(clips.decode("audio").map_batches(dict).batch(4, bucket="audio"))
    assert "lower window=" in caplog.text and "lower size=" in caplog.text


def test_deep_and_transparent_pictures_keep_their_look():
    def decoded(image, **options):
        file = io.BytesIO()
        image.save(file, "PNG", **options)
        return np.asarray(sds.from_rows([{"a": file.getvalue()}]).decode("a", mode="L")[0]["a"]).tolist()

    assert decoded(Image.fromarray(np.array([[257, 25_700, 65_535]], np.uint16))) == [[1, 100, 255]]
    assert decoded(Image.fromarray(np.array([[[0, 0], [0, 255], [0, 51]]], np.uint8))) == [[255, 0, 204]]
    assert decoded(Image.new("P", (1, 1)), transparency=0) == [[255]]


def test_a_sound_gets_the_rate_that_its_dataset_declares():
    features = {"info": {"features": {"audio": {"sampling_rate": 16_000, "_type": "Audio"}}}}
    table = pa.table({"audio": [{"bytes": sound(np.zeros(80))}]}, metadata={"huggingface": json.dumps(features)})
    row = sds.from_rows(table).decode("audio")[0]
    assert (len(row["audio"]), row["audio_sampling_rate"]) == (160, 16_000)


def test_a_path_leads_out_of_its_dataset_only_if_that_is_allowed(tmp_path):
    paths = ["in.png", "../out.png", str(tmp_path / "out.png"), "link.png"]
    sds.convert([{"image": path} for path in paths], tmp_path / "data")
    for name in ("data/in.png", "out.png"):
        (tmp_path / name).write_bytes(picture())
    (tmp_path / "data/link.png").symlink_to(tmp_path / "out.png")
    opened = sds.open(tmp_path / "data")
    for rows in (opened, opened.in_memory(), sds.from_rows(opened)):
        assert rows.decode("image")[0]["image"].size == (4, 2)
        for number in (1, 2, 3):
            with pytest.raises(sds.StreamdsError, match="allow_outside=True"):
                rows.decode("image")[number]
    assert len(list(sds.open(tmp_path / "data", allow_outside=True).decode("image"))) == 4


def test_a_path_is_read_from_a_remote_dataset():
    sds.convert([{"image": "a.png"}, {"image": "absent.png"}], "memory://with-paths")
    Store("memory://with-paths").write("a.png", picture())
    (row,) = sds.Loader(sds.open("memory://with-paths").decode("image"), skip_errors=1)
    assert row["image"].size == (4, 2)
