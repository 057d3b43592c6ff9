"""Division of a data set into splits that share no image."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nbsupport.data.dataset import UNLABELLED
from nbsupport.data.sampling import interleave_classes, rank_within_class
from nbsupport.errors import require


def _remove_indices(indices: Tensor, removed: Tensor) -> Tensor:
    return indices[~torch.isin(indices, removed)]


def _take_splits(pool: Tensor, sizes: dict[str, int]) -> tuple[dict[str, Tensor], Tensor]:
    """Cut consecutive splits of `sizes` from the start of `pool`. Also returns the remainder."""
    *splits, remainder = pool.split([*sizes.values(), len(pool) - sum(sizes.values())])
    return dict(zip(sizes, splits, strict=True)), remainder


def _draw_attacked_splits(
    candidates: Tensor, labels: Tensor, sizes: dict[str, int], source_classes: Sequence[int]
) -> dict[str, Tensor]:
    """Draw stratified splits of `sizes` in turn, so that the first one gets the rare images."""
    if source_classes:
        candidates = candidates[torch.isin(labels[candidates], torch.tensor(source_classes))]
        require(
            sum(sizes.values()) <= len(candidates),
            f"The splits {sizes} need {sum(sizes.values())} images of the source classes, but "
            f"there are {len(candidates)} for them. Lower parts.test or parts.tuning.",
        )
    splits = {}
    for name, size in sizes.items():
        splits[name] = interleave_classes(candidates, labels)[:size]
        candidates = _remove_indices(candidates, splits[name])
    return splits


def split_dataset(
    training_set_size: int,
    test_set_size: int,
    *,
    training: int | Tensor | None,
    validation: int,
    calibration: int,
    attacker: int,
    tuning: int,
    test: int,
    rest: int | None,
    seed: int,
    training_set_seen: bool = False,
    labels: Tensor | None = None,
    original_indices: Tensor | None = None,
    source_classes: Sequence[int] = (),
) -> dict[str, Tensor]:
    """Draw the sample indices of each split. They count the training set, then the test set.

    `training` is a size, None for all that is left, or the indices that saved weights were trained
    on, which no seed or size then moves into another split. The tuning, test and rest splits come
    from the test set, or without one from what the others leave. If `training_set_seen`, the
    validation and calibration splits come from the test set too.

    The tuning and test splits are stratified by `labels`, and hold only `source_classes` if any are
    given. The calibration, validation and attacker splits are drawn before them, as simple random
    samples. Of the images that have the same entry in `original_indices`, only one is used.
    """
    sample_indices = torch.arange(training_set_size + test_set_size)
    labels = torch.full_like(sample_indices, UNLABELLED) if labels is None else labels
    original_indices = sample_indices if original_indices is None else original_indices
    is_available = original_indices == sample_indices
    duplicate_count = int((~is_available).sum())
    remedy = "Lower some of these sizes in parts."
    if duplicate_count:
        remedy = f"{duplicate_count} duplicate images are not used. {remedy}"
    if isinstance(training, Tensor):
        is_available[original_indices[training]] = False

    generator = torch.Generator().manual_seed(seed)
    training_pool = torch.randperm(training_set_size, generator=generator)
    test_pool = training_set_size + torch.randperm(test_set_size, generator=generator)
    training_pool = training_pool[is_available[training_pool]]
    test_pool = test_pool[is_available[test_pool]]

    held_out_sizes = {"calibration": calibration, "validation": validation, "attacker": attacker}
    moved_names = ("calibration", "validation") if training_set_seen else ()
    moved_sizes = {name: held_out_sizes.pop(name) for name in moved_names}
    attacked_sizes = {"test": test, "tuning": tuning}
    evaluation_sizes = attacked_sizes | moved_sizes | {"rest": rest or 0}
    held_out_count, evaluation_count = sum(held_out_sizes.values()), sum(evaluation_sizes.values())

    if training is None:
        reserved_count = held_out_count + (0 if test_set_size else evaluation_count)
        training = max(len(training_pool) - reserved_count, 1)
    drawn_count = 0 if isinstance(training, Tensor) else training
    require(
        drawn_count <= len(training_pool),
        f"parts.training = {training}, but the training set has {len(training_pool)} "
        "distinct images.",
    )
    unseen_count = len(training_pool) - drawn_count
    require(
        held_out_count <= unseen_count,
        f"The splits {held_out_sizes} need {held_out_count} images that the network was not "
        f"trained on, but its training images leave {unseen_count}. {remedy}",
    )
    available_count = len(test_pool) if test_set_size else unseen_count - held_out_count
    require(
        evaluation_count <= available_count,
        f"The splits {evaluation_sizes} need {evaluation_count} images, but there are "
        f"{available_count} for them. {remedy}",
    )

    # Each from the far end, so that their sizes change the training and test splits the least.
    held_out_splits, training_pool = _take_splits(training_pool.flip(0), held_out_sizes)
    pool = test_pool if test_set_size else training_pool
    moved_splits, pool = _take_splits(pool.flip(0), moved_sizes)
    pool = pool.flip(0)
    spare_count = available_count - sum(moved_sizes.values())
    # A rare class may take images that are meant for training, but leaves half of them.
    ranks, class_sizes = rank_within_class(labels[pool])
    is_candidate = (torch.arange(len(pool)) < spare_count) | (ranks < class_sizes // 2)
    attacked_splits = _draw_attacked_splits(
        pool[is_candidate], labels, attacked_sizes, source_classes
    )
    pool = _remove_indices(pool, torch.cat(list(attacked_splits.values())))
    if not isinstance(training, Tensor):
        training = (training_pool if test_set_size else pool).flip(0)[:training]
    rest_split = _remove_indices(pool, training)[:rest]
    return (
        {"training": training}
        | held_out_splits
        | {"tuning": attacked_splits["tuning"], "test": attacked_splits["test"]}
        | moved_splits
        | {"rest": rest_split}
    )
