import numpy as np
import pytest
from PIL import Image

from nbsupport import InputError
from nbsupport.data import directory_tree
from nbsupport.data.classes import align_classes
from nbsupport.data.image_directory import load_image_directory

GREY = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 10), dtype=np.uint8))


def save_images(root, patterns, image=GREY):
    """Save an image in each of the directories `patterns`, in which * is both cat and dog."""
    for pattern in patterns.split():
        for name in ("cat", "dog"):
            directory = root / pattern.replace("*", name)
            directory.mkdir(parents=True, exist_ok=True)
            image.save(directory / "a.png")


@pytest.mark.parametrize(
    ("patterns", "test_origin", "omission"),
    [
        ("*", None, None),
        ("archive/pets/* __MACOSX/archive/pets/*", None, None),
        ("training_set/* test_set/*", "test_set", None),
        ("train/* test_set/*", "test_set", None),
        ("Training/* Testing/*", "Testing", None),
        ("train2017/* val2017/*", "val2017", None),
        ("x/train_test_split/TrainData/* x/train_test_split/TestData/*", "TestData", None),
        ("seg_train/seg_train/* seg_test/seg_test/* seg_pred/seg_pred", "seg_test", "'seg_pred'"),
        ("train/* val/* test/*", "test", "'val'"),
        ("train/* valid/* test", "valid", "no labels): 'test'"),
        ("train/* test/unknown", None, "no labels): 'test'"),
        ("train/*/images val/images test/images", None, "no labels): 'test', 'val'"),
        ("train/* train_aug/* test/* copy/train/*", "test", "'copy', 'train_aug'"),
        ("*/train */test", "*/test", None),
        ("*/images */masks", None, "(annotations): 'cat/masks', 'dog/masks'"),
        ("images/* segmentations/* .", None, "'a.png'"),
        ("train/* test/CAT test/Dog train/cat/.ipynb_checkpoints", "test", None),
    ],
)
def test_layout_gives_classes_and_test_set(patterns, test_origin, omission, tmp_path):
    save_images(tmp_path, patterns)
    dataset = load_image_directory(tmp_path)
    assert (dataset.class_names, dataset.training_set_size) == (["cat", "dog"], 2)
    assert dataset.labels.tolist() == [0, 1] * (2 if test_origin else 1)
    origin_note, *omission_notes = dataset.notes
    assert not test_origin or origin_note.endswith(f"/{test_origin}.")
    assert omission in " ".join(omission_notes) if omission else not omission_notes


@pytest.mark.parametrize(
    ("patterns", "class_names"),
    [
        ("car train", ["car", "train"]),
        ("car/images train/images", ["car", "train"]),
        ("car test_tube train", ["car", "test_tube", "train"]),
        ("invalid valid", ["invalid", "valid"]),
        ("train/car train/train test/car test/train", ["car", "train"]),
        ("train/caf\u00e9 train/t-shirt test/cafe\u0301 test/T_Shirt", ["café", "t-shirt"]),
        ("train/A train/a test/a", ["A", "a"]),
        ("train/2 train/10 test/02", ["2", "10"]),
    ],
)
def test_class_names_are_recognised(patterns, class_names, tmp_path):
    save_images(tmp_path, patterns)
    assert load_image_directory(tmp_path).class_names == class_names


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("* .", "in no class directory: 'a.png'"),
        (".", "at least 2 class directories"),
        ("train test1", "Labels are not read from file names"),
        ("train/images train/masks val/images val/masks", "Labels are not read from file names"),
        ("train/good test/good test/crack ground_truth/crack", "but has 'good'"),
        ("*/train/good */test/good */test/crack", "several data sets"),
        ("train/* unseen/*", "name the sets train and test"),
        ("fold_a/* fold_b/*", "name the sets train and test"),
        ("* pets/*", "pets looks like a data set"),
        ("pets/train/* pets/test/* preview", "'pets' looks like a data set"),
        ("train/* train/train/* test/*", "train/train looks like a data set"),
        ("* Cat", "'Cat' and 'cat', which could be one"),
        ("train/* test_a/* test_b/*", "'test_a', 'test_b' could be the test set"),
        ("train/* test/cats test/dogs", "test set has the classes 'cats', 'dogs'"),
    ],
)
def test_ambiguous_layout_raises_input_error(patterns, message, tmp_path):
    save_images(tmp_path, patterns)
    with pytest.raises(InputError, match=message):
        align_classes(load_image_directory(tmp_path))


def test_class_list_resolves_ambiguity_and_sets_the_order(tmp_path):
    save_images(tmp_path, "train/* test/*")
    assert load_image_directory(tmp_path, classes=["Dog", "cat"]).labels.tolist() == [1, 0, 1, 0]
    assert load_image_directory(tmp_path, classes=["test", "train"]).labels.tolist() == [0, 0, 1, 1]
    with pytest.raises(InputError, match=r"'cat', which are not in model\.classes"):
        load_image_directory(tmp_path, classes=["dog", "fox"])


@pytest.mark.parametrize(
    ("patterns", "expected_labels", "training_set_size"),
    [("*/train dog/test", [1, 0, 0], 2), ("train/* train/train", [1, 0, 2], 3)],
)
def test_class_list_keeps_the_layout(patterns, expected_labels, training_set_size, tmp_path):
    save_images(tmp_path, patterns)
    dataset = load_image_directory(tmp_path, classes=["dog", "cat", "train"])
    assert dataset.labels.tolist() == expected_labels
    assert dataset.training_set_size == training_set_size


def test_unlabelled_data_keeps_all_images(tmp_path):
    save_images(tmp_path, ". holiday/* train")
    dataset = load_image_directory(tmp_path, 1, (4, 6), ["dog"], labelled=False)
    assert (dataset.labels.tolist(), dataset.images.shape) == ([-1, -1, 0, -1], (4, 1, 4, 6))


def test_grey_files_are_repeated_in_a_colour_set_and_other_files_are_counted(tmp_path):
    save_images(tmp_path, "cat")
    save_images(tmp_path, "dog", GREY.convert("RGB"))
    (tmp_path / "cat/Thumbs.db").write_text("not an image")
    dataset = load_image_directory(tmp_path)
    assert np.array_equal(dataset.images, np.broadcast_to(GREY, (2, 3, 8, 10)))
    assert "1 files, of the types '.db'" in dataset.notes[-1]


def test_links_between_classes_are_not_followed(tmp_path):
    names = "abcdefghi"
    save_images(tmp_path, " ".join(names))
    for name in names:
        (tmp_path / name / "up").symlink_to(tmp_path)
        for other in names:
            (tmp_path / name / other).symlink_to(tmp_path / other)
    assert load_image_directory(tmp_path).labels.tolist() == list(range(9))


def test_sets_may_link_to_files_beside_them(tmp_path):
    save_images(tmp_path, "all/*")
    for name in ("train/cat", "train/dog", "test/cat", "test/dog"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.png").symlink_to(tmp_path / "all/cat/a.png")
    assert load_image_directory(tmp_path).labels.tolist() == [0, 1, 0, 1]


def test_mixed_sizes_and_truncated_files_raise_input_error(tmp_path):
    save_images(tmp_path, "cat")
    save_images(tmp_path, "dog", GREY.resize((5, 5)))
    with pytest.raises(InputError, match=r"dog/a\.png has .*\(5, 5\).*model\.size"):
        load_image_directory(tmp_path)
    (tmp_path / "cat/truncated.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=r"truncated\.png cannot be read"):
        load_image_directory(tmp_path, size=(4, 4))


def test_limits_are_checked_before_decoding(tmp_path, monkeypatch):
    save_images(tmp_path / "few", "*")
    for index in range(1001):
        (tmp_path / f"many/{index}").mkdir(parents=True)
        (tmp_path / f"many/{index}/empty.png").touch()
    (tmp_path / "few/dog/empty.png").touch()
    with pytest.raises(InputError, match="1,001 classes"):
        load_image_directory(tmp_path / "many")
    with pytest.raises(InputError, match=r"4\.5 GB of pixels"):
        load_image_directory(tmp_path / "few", size=(40_000, 40_000))
    monkeypatch.setattr(directory_tree, "MAX_FILE_COUNT", 2)
    with pytest.raises(InputError, match="over 2 files"):
        load_image_directory(tmp_path / "few")
