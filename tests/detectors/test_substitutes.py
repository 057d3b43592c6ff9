import pytest

import nbsupport
from nbsupport.detectors.substitutes import attack_substitute
from nbsupport.errors import InputError
from nbsupport.models.network import Network


def test_swarm_succeeds_only_in_target_classes(linear):
    model, images, labels = linear
    network, budget = Network(model, images), {"eps": 0.3, "block": 2, "queries": 200}
    examples = attack_substitute(network, images, labels, budget, 0, [2])
    expected = (network.predict(examples.images) == 2) & (labels != 2)
    assert examples.rows.fooled.tolist() == expected.tolist()
    assert expected.sum() > (labels != 2).sum() / 2


@pytest.mark.parametrize(
    ("attacker_data", "rest", "expected"),
    [(None, 100, False), ("emnist_balanced", 100, True), ("emnist_balanced", 10, False)],
)
def test_matched_attacker_needs_other_data_and_enough_unused_images(attacker_data, rest, expected):
    overrides = {"swarm.attacker_data": attacker_data, "parts.attacker": 0, "parts.rest": rest}
    assert nbsupport.Study("ci", overrides).swarm.has_matched_attacker == expected


def test_swarm_rejects_zero_images():
    with pytest.raises(InputError, match=r"swarm\.images = 0"):
        nbsupport.Study("ci", {"swarm.images": 0}).swarm.check_attacker_data()
