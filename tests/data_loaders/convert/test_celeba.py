"""`--problem celeba` on miniatures of CelebA and CelebA-HQ, laid out as they are published."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data_loaders.helpers import opened, refusal, whole
from tests.data_loaders.ranks import open_on_ranks
from tests.data_loaders.shards import write_shards
from tests.support import ROOT
from tfglow.config.problems import PROBLEMS

NAMES = PROBLEMS["celeba"].attribute_names
NUMBERS = [1, 2, 3, 4, 5, 162770, 162771, 182637, 182638, 182639, 202599]  # face i has the shade 20 * i
PARTITION = [0] * 6 + [1] * 2 + [2] * 3
OFFICIAL = {"train": [0, 1, 2, 3, 4, 5], "validation": [6, 7], "test": [8, 9, 10]}
ANSWERS = np.random.default_rng(0).choice([-1, 1], (len(NUMBERS), 40))
FILES = [f"{number:06d}.jpg" for number in NUMBERS]
HQ_ORDER = [7, 0, 9, 3, 10, 1, 6, 2, 8, 5, 4]  # the face in 0.jpg, 1.jpg and so on


def jpeg(face, size=(178, 218)):
    Image.new("RGB", size, (20 * face,) * 3).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def lines(*rows):
    return "".join(f"{row}\r\n" for row in rows).encode()


def attribute_list(files, faces):
    rows = (
        f"{file} {' '.join(f'{a:2d}' for a in ANSWERS[face])}"
        for file, face in zip(files, faces, strict=True)
    )
    return lines(len(files), " ".join(NAMES) + " ", *rows)


def within(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


ALIGNED = within("img_align_celeba", {file: jpeg(face) for face, file in enumerate(FILES)})
PARTS = {"list_eval_partition.txt": lines(*map("{} {}".format, FILES, PARTITION))}
ATTRIBUTES = {"list_attr_celeba.txt": attribute_list(FILES, range(11))}
KAGGLE = within("img_align_celeba", ALIGNED) | {
    "list_eval_partition.csv": lines("image_id,partition", *map("{},{}".format, FILES, PARTITION)),
    "list_attr_celeba.csv": lines(
        ",".join(["image_id", *NAMES]),
        *(",".join([file, *map(str, ANSWERS[i])]) for i, file in enumerate(FILES)),
    ),
    "list_bbox_celeba.csv": b"image_id,x_1\n",
}
MAPPING = {
    "CelebA-HQ-to-CelebA-mapping.txt": lines(
        "idx         orig_idx    orig_file   ",
        *(f"{i:<12}{NUMBERS[face] - 1:<12}{FILES[face]:<12}" for i, face in enumerate(HQ_ORDER)),
    )
}
HQ_PICTURES = within("CelebA-HQ-img", {f"{i}.jpg": jpeg(face, (64, 64)) for i, face in enumerate(HQ_ORDER)})
MASK_HQ = within(
    "CelebAMask-HQ",
    HQ_PICTURES
    | MAPPING
    | {
        "CelebAMask-HQ-attribute-anno.txt": attribute_list([f"{i}.jpg" for i in range(11)], HQ_ORDER),
        "CelebAMask-HQ-mask-anno/0/00000_hair.png": jpeg(12),
    },
)
HQ_AS_IN_CELEBA = within("CelebA-HQ-img", {file: jpeg(face, (64, 64)) for face, file in enumerate(FILES)})
LAYOUTS = {
    "zip": {"img_align_celeba.zip": ALIGNED} | PARTS | ATTRIBUTES,
    "folder": ALIGNED | PARTS | ATTRIBUTES,
    "half unpacked": {"img_align_celeba.zip": ALIGNED, "img_align_celeba/000001.jpg": jpeg(0)} | ATTRIBUTES,
    "torchvision": within("celeba", ALIGNED | PARTS | ATTRIBUTES),
    "the authors' drive": within(
        "CelebA", {"Img/img_align_celeba.zip": ALIGNED} | within("Eval", PARTS) | within("Anno", ATTRIBUTES)
    ),
    "Kaggle": KAGGLE,
    "Kaggle's zip": {"archive.zip": KAGGLE},
    "CelebAMask-HQ": MASK_HQ,
    "CelebAMask-HQ.zip": {"CelebAMask-HQ.zip": MASK_HQ},
    "HQ with CelebA's lists": HQ_PICTURES | MAPPING | PARTS | ATTRIBUTES,
    "HQ under CelebA's names": HQ_AS_IN_CELEBA | MAPPING | ATTRIBUTES,
}


def write(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            shutil.make_archive(path.with_suffix(""), "zip", write(f"{path}.unpacked", content))
            shutil.rmtree(f"{path}.unpacked")
    return Path(folder)


def faces(data, split):
    return np.round(whole(data, split).images[:, 0, 0, 0] / 20).astype(int).tolist()


@pytest.mark.quick
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_official_split_and_the_attributes_are_kept(layout, capsys):
    write("data", LAYOUTS[layout])
    data = opened("celeba", "--image_size", 32)
    assert {split: sorted(faces(data, split)) for split in OFFICIAL} == OFFICIAL
    assert data.attribute_names == NAMES and data.class_names == ()
    assert np.array_equal(data.split_attributes("all", range(11)), ANSWERS[faces(data, "all")] > 0)
    said = capsys.readouterr().err
    assert "shrunk to 32x32" in said and "--preset celeba256" in said and "warning" not in said
    assert opened("celeba", "--image_size", 32).fingerprint == data.fingerprint
    assert "converted" not in capsys.readouterr().err


@pytest.mark.quick
def test_the_defaults_stay_and_the_enlargement_is_named(capsys):
    write("data", LAYOUTS["zip"])
    assert opened("celeba").train_batch(range(2)).images.shape == (2, 256, 256, 3)
    said = capsys.readouterr().err
    assert "of 218x178 are cropped to 178x178 about the centre and enlarged to 256x256" in said
    assert "converted once, at 178x178" in said


@pytest.mark.quick
def test_the_partition_file_is_read_and_followed_when_it_changes():
    write("elsewhere", LAYOUTS["folder"])
    flags = ["--image_size", 8, "--data_dir", "elsewhere/img_align_celeba"]
    assert opened("celeba", *flags).n_validation == 2
    write("elsewhere", {"list_eval_partition.txt": lines(*map("{} {}".format, FILES, [1.0] + [0] * 10))})
    assert faces(opened("celeba", *flags), "validation") == [0]


@pytest.mark.quick
def test_a_list_with_no_break_spaces_keeps_its_names():
    spaced = {
        name: content.replace(b" ", "\N{NO-BREAK SPACE}".encode(), 3) for name, content in ATTRIBUTES.items()
    }
    write("data", ALIGNED | spaced)
    assert opened("celeba", "--image_size", 8).attribute_names == NAMES


@pytest.mark.quick
def test_pictures_without_their_lists_say_what_is_missing(capsys):
    write("data/celeba_hq_256", {f"{face:05d}.jpg": jpeg(face, (32, 32)) for face in range(11)})
    data = opened("celeba", "--image_size", 32)
    said = capsys.readouterr().err
    assert data.n_train + data.n_validation == 11 and data.split_attributes("train", range(1)) is None
    assert "official split needs CelebA-HQ-to-CelebA-mapping.txt" in said and "no attributes" in said


@pytest.mark.quick
def test_shards_come_first_and_a_broken_download_is_named():
    write("data", {"img_align_celeba.zip": b"<html>Quota exceeded</html>"})
    assert "img_align_celeba.zip cannot be read" in refusal(opened, "celeba")
    write_shards(Path("data/celeba-tfr"))
    assert opened("celeba", "--image_size", 8).n_train == 24


@pytest.mark.quick
def test_with_nothing_there_it_says_what_to_download_and_where(tmp_path):
    message = refusal(opened, "celeba")
    assert f"Download one of these into {tmp_path / 'data'}" in message
    assert all(
        name in message for name in ("CelebAMask-HQ.zip", "img_align_celeba.zip", "list_eval_partition")
    )


def test_one_rank_converts_and_all_read_the_same(tmp_path):
    write("data", LAYOUTS["zip"])
    command = "--problem celeba --image_size 16"
    result, [report] = open_on_ranks(3, command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert result.output.count("is converted once") == 1, result.output
    assert report["fingerprint"] == opened("celeba", "--image_size", 16).fingerprint
