"""The attacks that a study generates, on each split and with each engine."""

import torch

from nbsupport import Study


def test_splits_get_different_universal_perturbations_of_correct_images(study):
    perturbations = []
    for split in ("tuning", "test"):
        examples = study.attacks.get_examples("UnivFGSM-0.1", split)
        sources = study.cnn.images(torch.tensor(examples.rows.source.to_numpy()))
        assert study.cnn.network.predict(sources).tolist() == examples.rows.label.tolist()
        perturbations.append((examples.images - sources).amax(0))
    assert (perturbations[0] - perturbations[1]).abs().max() > 0.05


def test_art_engine_runs_suite_and_attacks_named_by_class(study, tmp_path):
    momentum_attack = {
        "name": "MomentumIterativeMethod",
        "settings": {"eps": 0.1, "eps_step": 0.02, "max_iter": 8},
    }
    changes = {
        "attacks.only": ["FGSM-0.1", "UnivFGSM-0.1", "TargetedPGD-8/255"],
        "attacks.art": [momentum_attack],
        "engine": "art",
    }
    art_study = Study("ci", changes | {"out": tmp_path, "cache": study.cache.directory})
    table = art_study.attacks.summarise_attacks().set_index("attack")
    assert table.success["MomentumIterativeMethod"] > 80
    assert table.linf["MomentumIterativeMethod"] <= 0.1
    assert table.success["UnivFGSM-0.1"] > 0
    assert table.hit["TargetedPGD-8/255"] > 0
    torch_examples = study.attacks.get_examples("FGSM-0.1")
    art_examples = art_study.attacks.get_examples("FGSM-0.1")
    assert torch_examples.seconds != art_examples.seconds  # two separate cache entries
    assert torch_examples.rows.outcome.equals(art_examples.rows.outcome)


def test_sieve_targets_all_other_classes_from_source_class(study, tmp_path):
    changes = {
        "sieve": {"source_class": 1, "target": "all", "images": 2, "steps": 2},
        "parts.test": 60,
    }
    sieve_study = Study("ci", changes | {"out": tmp_path, "cache": study.cache.directory})
    rows = sieve_study.attacks.get_examples("Descent").rows
    assert set(rows.label) == {1}
    assert rows.target.tolist() == [0, *range(2, 10)] * 2
