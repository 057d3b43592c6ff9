"""What each exercise's answer says, as assertions on the variables that its solution leaves.

`check_06_2` is the claim of exercise 2 of notebook 06. Its parameters name variables there. The
optional `check_06_text` holds what the notebook's fixed sentences say about its outputs.
"""

import inspect


def check_claim(number, index, namespace):
    check = globals()[f"check_{number}_{index}"]
    check(*(namespace[name] for name in inspect.signature(check).parameters))


# Notebooks 00 to 06


def check_00_text(model, pair, label, detector, adaptive_pair, result):
    for versions, is_flagged in ((pair, True), (adaptive_pair, False)):
        assert (model(versions).argmax(1) == label).tolist() == [True, False]
        assert detector.flag(versions).tolist() == [False, is_flagged]
    assert model(pair).softmax(1)[1].max() > 0.9
    assert len(result.images) == 6
    assert result.fooled[0]
    assert not result.evaded.any()


def check_00_1(success_counts):
    assert 0 < success_counts[1] < success_counts[2] < success_counts[4]


def check_00_2(noise_error_count, attack):
    assert noise_error_count <= 4
    assert attack.fooled.sum() >= 15


def check_01_1(is_set_aside):
    assert 0.05 < is_set_aside.mean() < 1


def check_01_2(all_indices):
    assert len(all_indices) == len(all_indices.unique()) > 0


def check_02_text(medians):
    assert medians[["CW", "DeepFool"]].max() < 60
    assert medians["FGSM"] < medians[["BIM", "PGD"]].min()


def check_02_1(loss_before, loss_after):
    assert loss_after < loss_before


def check_02_2(losses):
    small_gap, large_gap = (losses["pgd"][eps] - losses["fgsm"][eps] for eps in losses["pgd"])
    assert large_gap > abs(small_gap)


def check_03_1(agreement_by_size):
    assert agreement_by_size[100] > 0.8 * agreement_by_size[1000]


def check_03_2(attacked_agreement, result):
    assert result.fooled.float().mean() > 0.5
    assert attacked_agreement > 0.5


def check_04_text(successes, threshold):
    assert successes.d_score.min() < threshold < successes.d_score.max()


def check_04_1(measured_rates, low_rate, high_rate):
    assert abs(sum(measured_rates) / len(measured_rates) - 5) < 0.3
    assert low_rate < 2.5
    assert 8 < high_rate < 14


def check_04_2(harmonic_rates):
    assert harmonic_rates == ["74.4", "96.5"]


def check_05_text(has_risen):
    assert has_risen.float().mean() > 0.5


def check_05_1(flagged_counts, clean):
    assert min(flagged_counts["PGD"], flagged_counts["noise"]) > len(clean) / 2
    assert flagged_counts["DeepFool"] <= len(clean) / 4


def check_05_2(family_rates):
    members = family_rates.dropna().drop(columns="both")
    both = family_rates.both.dropna()
    assert (both >= members.min(axis=1)).mean() > 0.8
    assert (both < members.max(axis=1)).any()


def check_06_1(mean_rates):
    assert (mean_rates["it"] > mean_rates["others"]).mean() > 0.5


def check_06_2(winner_tuning_rate, winner_test_rate):
    assert (round(winner_tuning_rate, 2), round(winner_test_rate, 2)) == (0.86, 0.7)


# Notebooks 07 to 10


def check_07_text(result, history, snapshots, cnn, label):
    assert result.queries == history.numel()
    assert max(snapshots) == len(history) - 1
    assert cnn.network.predict(result.images) != label


def check_07_1(result, halved_result):
    assert halved_result.queries > result.queries


def check_07_2(step_count, result):
    assert step_count < min(40, result.queries)


def check_08_1(f1):
    assert f"{f1:.1%}" == "94.7%"


def check_08_2(correct_counts):
    assert correct_counts["filter and CNN"] < correct_counts["the CNN"]


def check_09_text(cnn, attacked, selected_rows, trade_off):
    assert [cnn.network.predict(x[None]) for x in attacked] == selected_rows.predicted.tolist()
    assert trade_off.certified.iloc[-1] > trade_off.certified[0]


def check_09_1(margin_rates):
    assert margin_rates["deepfool"] > 0.5 > margin_rates["pgd"]


def check_09_2(pass_rates):
    all_signals, one_pass = pass_rates[["hard_all", "paper_all"]].to_numpy()
    hard_loss, paper_loss = all_signals - one_pass
    assert hard_loss > max(paper_loss, 0)


def check_10_text(cnn, trajectory, excess, min_eps):
    clean_class, *classes = cnn.network.predict(trajectory).tolist()
    assert clean_class not in classes
    assert (excess > 0).tolist() == [False, *[True] * (len(classes) - 1), False]
    assert min_eps.ge(min_eps.cnn_only, axis=0).all(axis=None)


def check_10_1(step_levels):
    assert step_levels[10].mean() > step_levels[80].clamp(max=256).mean()


def check_10_2(fp_levels, detector):
    assert fp_levels[0.25].median().isfinite()
    assert fp_levels[0.25].mean() > fp_levels[detector.fp].clamp(max=256).mean()


# Notebook 11


def check_11_1(rates):
    assert (rates.sae[["BIM-0.3", "PGD-0.3"]] <= rates.fp["all"]).all()


def check_11_2(by_votes):
    for rates in (by_votes.sae, by_votes.fp):
        assert rates.is_monotonic_decreasing
        assert rates[1] > rates[5]


def check_11_3(by_class, overall_fp):
    assert by_class.max() > 1.5 * overall_fp
    assert by_class.min() < overall_fp / 2


# Notebooks 12 and 13


def check_12_1(detector, recalibrated, later_traffic, fp, rate_before, rate_after):
    assert detector.flag(later_traffic).mean() > 2 * fp
    assert abs(recalibrated.flag(later_traffic).mean() - fp) < 0.035
    assert rate_after < rate_before


def check_12_2(fp_message):
    assert "at least 9999 calibration images" in fp_message


def check_12_3(batch_message):
    assert "fit_standardised" in batch_message
    assert "batch" in batch_message


def check_13_text(first_layer, corners, centre, radius, slack, result, decision):
    assert ((first_layer(corners) - centre).abs() <= radius + 1e-5).all()
    assert (slack["IBP"] <= slack["CROWN"] + 1e-4).all()
    assert (slack["CROWN"] <= slack["attack"] + 1e-4).all()
    assert (decision.scores > decision.threshold).tolist() == [False, result.fooled]


def check_13_1(reached, bound):
    assert abs(reached - bound) < 1e-4


def check_13_2(certified_radius, adaptive_results):
    assert certified_radius > 0
    assert not adaptive_results[0].evaded
