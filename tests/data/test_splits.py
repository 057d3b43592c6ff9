import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbsupport import InputError
from nbsupport.data.sampling import compute_sampling_weights
from nbsupport.data.splits import split_dataset

SIZES = {
    "training": None,
    "validation": 10,
    "calibration": 10,
    "attacker": 5,
    "tuning": 6,
    "test": 9,
    "rest": None,
}
# Each hundred has the classes at 90%, 8% and 2%.
LABELS = torch.tensor([0] * 90 + [1] * 8 + [2] * 2).repeat(10)


def count_classes(indices):
    return LABELS[indices].bincount(minlength=3).tolist()


@given(
    seed=st.integers(0, 99),
    test_set_size=st.sampled_from([0, 15, 140]),
    calibration=st.integers(1, 40),
)
def test_splits_partition_the_data(seed, test_set_size, calibration):
    sizes, labels = SIZES | {"calibration": calibration}, LABELS[: 100 + test_set_size]
    splits = split_dataset(100, test_set_size, **sizes, seed=seed, labels=labels)
    assert sorted(torch.cat(list(splits.values())).tolist()) == list(range(100 + test_set_size))
    assert all(size in (None, len(splits[name])) for name, size in sizes.items())
    assert (splits["test"] >= 100).all() == bool(test_set_size)


@given(seed=st.integers(0, 99), validation=st.integers(0, 60))
def test_held_out_splits_exclude_recorded_training_indices(seed, validation):
    sizes = SIZES | {"training": torch.arange(0, 100, 2), "validation": validation}
    if validation > 35:
        with pytest.raises(InputError, match="training images leave 50"):
            split_dataset(100, 20, **sizes, seed=seed)
    else:
        splits = split_dataset(100, 20, **sizes, seed=seed)
        assert all((splits[name] % 2).all() for name in ("validation", "calibration", "attacker"))


def test_seen_training_set_moves_calibration_to_the_test_set():
    splits = split_dataset(100, 60, **SIZES, seed=0, training_set_seen=True)
    assert min(splits[name].min() for name in ("validation", "calibration", "test")) >= 100
    assert torch.cat(list(splits.values())).sort().values.tolist() == list(range(160))


@pytest.mark.parametrize("training", [None, torch.arange(80, 100)])
def test_each_group_of_duplicates_is_used_once(training):
    original_indices = torch.arange(160)
    original_indices[90:110] = torch.arange(20)
    original_indices[150:] = 110
    sizes = SIZES | {"training": training}
    splits = split_dataset(100, 60, **sizes, seed=0, original_indices=original_indices)
    groups = original_indices[torch.cat(list(splits.values()))]
    assert len(groups) == len(groups.unique())


def test_test_split_is_stratified_and_has_priority_for_rare_images():
    splits = split_dataset(500, 500, **SIZES | {"test": 24, "tuning": 22}, seed=0, labels=LABELS)
    assert count_classes(splits["test"]) == [8, 8, 8]
    assert count_classes(splits["test"][:6]) == [2, 2, 2]
    assert count_classes(splits["tuning"]) == [10, 10, 2]


@pytest.mark.parametrize(("test_set_size", "is_seen"), [(0, False), (500, False), (500, True)])
def test_stratification_leaves_held_out_splits_unchanged(test_set_size, is_seen):
    keywords = SIZES | {"seed": 0, "training_set_seen": is_seen}
    plain, stratified = (
        split_dataset(1000 - test_set_size, test_set_size, **keywords, labels=labels)
        for labels in (None, LABELS)
    )
    assert count_classes(stratified["test"]) == [3, 3, 3]
    assert all(torch.equal(plain[name], stratified[name]) for name in list(SIZES)[1:4])


def test_rare_class_keeps_half_of_its_images_for_training():
    splits = split_dataset(1000, 0, **SIZES | {"test": 90}, seed=0, labels=LABELS)
    rare_counts = {name: count_classes(indices)[2] for name, indices in splits.items()}
    assert rare_counts["training"] - rare_counts["test"] in (0, 1)
    assert rare_counts["test"] >= 8


def test_source_classes_restrict_only_the_attacked_splits():
    keywords = SIZES | {"seed": 0, "labels": LABELS}
    splits = split_dataset(500, 500, **keywords, source_classes=[1])
    assert count_classes(torch.cat([splits["test"], splits["tuning"]])) == [0, 15, 0]
    assert count_classes(splits["rest"]) == [450, 25, 10]
    with pytest.raises(InputError, match="15 images of the source classes, but there are 10"):
        split_dataset(500, 500, **keywords, source_classes=[2])


def test_unlabelled_images_keep_their_frequency_among_1000_classes():
    labels = torch.cat([torch.arange(1000).repeat(3), torch.full((3000,), -1)])
    splits = split_dataset(6000, 0, **SIZES | {"test": 140}, seed=0, labels=labels)
    test_labels = labels[splits["test"]]
    is_labelled = test_labels >= 0
    assert len(test_labels[is_labelled].unique()) == is_labelled.sum() == pytest.approx(70, abs=15)
    assert compute_sampling_weights(test_labels, labels)[is_labelled].sum() == pytest.approx(70)


def test_weights_restore_class_frequencies():
    weights = compute_sampling_weights(torch.tensor([0, 1, 2, 2]), LABELS)
    assert weights.tolist() == pytest.approx([0.9 / 0.25, 0.08 / 0.25, 0.02 / 0.5, 0.02 / 0.5])
    assert compute_sampling_weights(torch.tensor([1, 2]), LABELS).tolist() == pytest.approx(
        [1.6, 0.4]
    )
    assert compute_sampling_weights(LABELS[:0], LABELS).tolist() == []
