import pandas as pd
import pytest
import torch

from nbsupport.explorer.encoding import encode_json
from nbsupport.explorer.images import (
    MAX_TOTAL_BYTES,
    count_affordable_images,
    encode_attack,
    encode_image,
    sample_evenly,
)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (3, 224, 224), (3, 30, 900)])
def test_sample_of_incompressible_images_stays_near_its_budget(shape):
    source, image = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    card = encode_attack(source, image) | {"source": encode_image(source)}
    assert count_affordable_images(shape) * len(encode_json(card)) < 3 * MAX_TOTAL_BYTES


def test_sample_takes_each_stratum_and_class_in_turn():
    strata = pd.DataFrame({"attack": [0] * 90 + [1] * 10, "label": [0] * 89 + [1] + [0] * 10})
    sample = strata.loc[sample_evenly(strata, 4, seed=0)]
    assert sample.value_counts().to_dict() == {(0, 0): 1, (0, 1): 1, (1, 0): 2}
