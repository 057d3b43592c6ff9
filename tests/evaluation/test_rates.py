import numpy as np
import pandas as pd
import pytest
import torch

from nbsupport.evaluation.paper import load_paper_results
from nbsupport.evaluation.rates import Rate, compute_harmonic_rate
from nbsupport.evaluation.spectra import compute_power_spectrum
from tests.evaluation.score_tables import build_rows


@pytest.mark.parametrize("data", ["mnist", "fashion_mnist", "cifar10"])
def test_harmonic_rates_match_paper(data):
    paper = load_paper_results("detectors", data)
    harmonic, f1 = (compute_harmonic_rate(paper.sae, paper.fp, beta) for beta in (1.5, 1))
    np.testing.assert_allclose(harmonic, paper.harmonic, atol=0.02)
    np.testing.assert_allclose(f1, paper.f1, atol=0.02)


def test_mean_over_families_matches_paper_table_4():
    rates = {"CW": 97.80, "DeepFool": 98.31, "JSMA": 99.85, "FGSM": 97.84, "Universal": 99.66}
    rates |= {"BIM-1": 97.90, "BIM-2": 97.82, "BIM-3": 96.66}
    rates |= {"PGD-1": 98.25, "PGD-2": 98.55, "PGD-3": 98.26}
    table = pd.concat(
        build_rows("test", name, "successful", np.arange(10_000) < round(100 * rate))
        for name, rate in rates.items()
    )
    rate, flags = Rate(table, table.outcome == "successful", by_family=True), table.a.to_numpy()
    assert rate(flags) == pytest.approx(98.47, abs=0.005)
    assert 100 * rate.compute_row_weights() @ flags == pytest.approx(98.47, abs=0.005)


def test_power_spectrum_is_flat_for_white_noise_and_peaks_for_sinusoid():
    noise = torch.randn(500, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(compute_power_spectrum(noise), 1, atol=0.1)
    sinusoid = torch.cos(2 * torch.pi * 10 / 32 * torch.arange(32)).expand(1, 1, 32, 32)
    assert compute_power_spectrum(sinusoid).idxmax() == pytest.approx(10 / 32, abs=1 / 48)
