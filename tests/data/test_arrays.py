import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from nbsupport import InputError, data
from nbsupport.data.classes import align_classes
from nbsupport.data.summary import check_duplicates, describe_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8), dtype=np.uint8)
PIXELS[0, 0, 0] = 255
LABELS = np.arange(6) % 3


@pytest.fixture
def load_arrays(tmp_path):
    def save_and_load(**arrays):
        np.savez_compressed(tmp_path / "set.npz", **arrays)
        return data.load_dataset("set.npz", tmp_path)

    return save_and_load


def test_sample_is_balanced_distinct_and_under_8_mb():
    sample = data.load_dataset("fashion_sample")
    assert sample.images.shape == (15_000, 1, 28, 28)
    assert sample.labels[: sample.training_set_size].bincount().tolist() == [1250] * 10
    assert sample.labels[sample.training_set_size :].bincount().tolist() == [250] * 10
    assert not sample.is_duplicate.any()
    assert Path(data.__file__).with_name("fashion_sample.npz").stat().st_size < 8e6


@pytest.mark.parametrize(
    "images",
    [
        *(PIXELS.astype(dtype) for dtype in ("i8", "f4", "f2", ">u2")),
        *((PIXELS * (white / 255)).round().astype("u2") for white in (1023, 4095, 65535)),
        PIXELS / 255,
        *(PIXELS * (white / 255) for white in (1.0000001, 255.00002)),
        PIXELS[:, None],
        PIXELS[..., None],
        PIXELS.reshape(6, 64),
        np.asfortranarray(PIXELS),
    ],
)
def test_image_encodings_load_identically(images, load_arrays):
    assert np.array_equal(load_arrays(x_train=images, y_train=LABELS).images[:, 0], PIXELS)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_channels_may_come_first_or_last(axes, load_arrays):
    colour = np.stack([PIXELS, PIXELS // 2, 255 - PIXELS], 1)
    assert np.array_equal(load_arrays(x=colour.transpose(axes), y=LABELS).images, colour)


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_binary_images_span_black_to_white(dtype, load_arrays):
    dataset = load_arrays(x=(PIXELS > 99).astype(dtype), y=LABELS)
    assert np.array_equal(dataset.images[:, 0], 255 * (PIXELS > 99))


def test_bit_depth_is_shared_by_both_sets(load_arrays):
    bright, dark = np.full((6, 2, 2), 4095, "u2"), np.full((6, 2, 2), 803, "u2")
    dataset = load_arrays(x_train=bright, y_train=LABELS, x_test=dark, y_test=LABELS)
    assert dataset.images[-1].unique().tolist() == [50]
    assert dataset.preprocessing.white_levels == {"uint16": 4095}


@pytest.mark.parametrize(
    ("labels", "class_names"),
    [
        *((labels, ["0", "1", "2"]) for labels in (np.eye(3)[LABELS], LABELS[:, None], LABELS / 1)),
        (LABELS + 1, ["1", "2", "3"]),
        (np.array([2, 10, 5000])[LABELS], ["2", "10", "5000"]),
        (np.array(["2", "10", "11"])[LABELS], ["2", "10", "11"]),
        (np.array([b"ant", b"bee", b"cat"])[LABELS], ["ant", "bee", "cat"]),
    ],
)
def test_label_encodings_give_consecutive_indices(labels, class_names, load_arrays):
    dataset = load_arrays(x_train=PIXELS, y_train=labels)
    assert (dataset.labels.tolist(), dataset.class_names) == (LABELS.tolist(), class_names)


@pytest.mark.parametrize(
    "keys",
    [
        "X_train Y_train X_test Y_test",
        "x_train y_train X_val y_val",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "xtrain ytrain xvalid yvalid",
        "train_set_x train_set_y test_set_x test_set_y",
        "images labels x_test y_test",
    ],
)
def test_key_conventions_give_the_test_set(keys, load_arrays):
    values = PIXELS[:4], LABELS[:4], PIXELS[4:], LABELS[4:]
    dataset = load_arrays(**dict(zip(keys.split(), values, strict=True)))
    assert (dataset.training_set_size, dataset.labels.tolist()) == (4, LABELS.tolist())
    assert np.array_equal(dataset.images[:, 0], PIXELS)


def test_description_names_classes_origins_and_omissions(load_arrays):
    arrays = {"classes": ["ant", "bee", "cat"], "paths": np.array([print])}
    for subset, indices in {"train": [0, 1, 2], "val": [3], "test": [0, 4, 5]}.items():
        arrays |= {f"{subset}_images": PIXELS[indices], f"{subset}_labels": LABELS[indices]}
    assert describe_dataset(load_arrays(**arrays), "set", {"test": [4]}).splitlines() == [
        "Data: set, 6 images of 1×8×8 in 3 classes.",
        *(f"  {name!r}: 1 training, 1 test" for name in arrays["classes"]),
        "The training set is train_images with train_labels, and the test set is test_images with "
        "test_labels.",
        "Left out: the arrays 'paths', 'val_images', 'val_labels'.",
        "Left out (duplicates): 1 images, of which 1 are test images that are in the training set.",
        "Splits: test 1.",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_train": PIXELS / 128 - 1}, "no normalisation"),
        ({"x_train": PIXELS / 100}, "no normalisation"),
        ({"x_train": PIXELS * np.nan}, "no normalisation"),
        ({"x_train": np.zeros((6, 3072))}, "Reshape flattened images"),
        ({"x_train": np.array([print] * 6)}, "plain arrays"),
        ({"y_train": np.array(["a"] * 6, object)}, r"astype\(str\)"),
        ({"y_train": np.ones((6, 6), int)}, "one integer class index"),
        ({"y_train": LABELS / 2}, "one integer class index"),
        ({"y_train": LABELS - 1}, "negative labels"),
        ({"x_test": PIXELS}, "no labels for x_test"),
        ({"x_unseen": PIXELS, "y_unseen": LABELS}, "'x_unseen' could be a test set"),
        ({"X_train": PIXELS}, "both x_train and X_train"),
        ({"x_test": PIXELS[:, :4], "y_test": LABELS}, "images differ"),
        ({"x_train": np.ones((1001, 2, 2)), "y_train": range(1001)}, "1,001 classes"),
    ],
)
def test_invalid_arrays_raise_input_error(changes, message, load_arrays):
    with pytest.raises(InputError, match=f"set.npz.*{message}"):
        load_arrays(**{"x_train": PIXELS, "y_train": LABELS} | changes)


@pytest.mark.parametrize(
    ("labels", "classes", "output_count", "expected_labels", "expected_names"),
    [
        ([1, 2, 3], "", 3, [0, 1, 2], "123"),
        ([1, 2, 3], "", 4, [1, 2, 3], "0123"),
        ([1, 2, 4], "", 4, [0, 1, 3], "1234"),
        ([1, 2, 3], "abc", None, [0, 1, 2], "abc"),
        ([0, 1, 3], "abcd", None, [0, 1, 3], "abcd"),
        (["a", "B", "c"], "cbad", 4, [2, 1, 0], "cbad"),
    ],
)
def test_labels_align_with_model_outputs(
    labels, classes, output_count, expected_labels, expected_names, load_arrays
):
    dataset = align_classes(load_arrays(x=PIXELS[:3], y=labels), list(classes), output_count)
    assert dataset.labels.tolist() == expected_labels
    assert dataset.class_names == list(expected_names)


@pytest.mark.parametrize(
    ("test_labels", "output_count", "message"),
    [
        (LABELS + 1, None, "test set has the classes '3'"),
        (LABELS + 1, 3, "model has 3 classes, but the data names 4"),
        (LABELS, 1001, "1,001 classes"),
    ],
)
def test_mismatched_classes_raise_input_error(test_labels, output_count, message, load_arrays):
    dataset = load_arrays(x_train=PIXELS, y_train=LABELS, x_test=PIXELS, y_test=test_labels)
    with pytest.raises(InputError, match=message):
        align_classes(dataset, (), output_count)


def test_copied_test_set_or_class_raises_input_error(load_arrays):
    with pytest.raises(InputError, match="6 of the 6 test images are also in the training set"):
        check_duplicates(load_arrays(x_train=PIXELS, y_train=LABELS, x_test=PIXELS, y_test=LABELS))
    with pytest.raises(InputError, match="class '2' are duplicates of images of '0'"):
        check_duplicates(load_arrays(x=PIXELS[[0, 1, 0, 3, 4, 3]], y=LABELS))


@pytest.mark.parametrize("image_count", [100_000, 20_000])
def test_oversized_array_is_rejected_from_its_header(image_count, tmp_path):
    with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
        for key, shape in {"x_train": (image_count, 224, 224), "y_train": (image_count,)}.items():
            with archive.open(f"{key}.npy", "w") as file:
                header = {"shape": shape, "fortran_order": False, "descr": "|u1"}
                np.lib.format.write_array_header_1_0(file, header)
    message = f"{image_count * 224**2 / 2**30:.1f} GB"
    with pytest.raises(InputError, match=message):
        data.load_dataset("set.npz", tmp_path)
    with pytest.raises(InputError, match=message if image_count > 20_000 else "not a readable"):
        data.read_arrays(tmp_path / "set.npz")


def test_loading_holds_one_copy_of_the_pixels(tmp_path):
    shape = (3000, 64, 64, 3)
    np.savez(tmp_path / "set.npz", x=np.full(shape, 9, np.uint8), y=np.arange(3000) % 2)
    tracemalloc.start()
    data.load_dataset("set.npz", tmp_path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.2 * np.prod(shape)
