"""The figures of images: their pixels, their numbers, and their layout on a phone."""

import base64
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image

import nbsupport
from nbsupport.figures.images import Decision, plot_attack, plot_gallery

MARKUP = "<img src=x onerror=alert(1)> & co"


def decode_images(figure):
    encoded_images = re.findall(r"base64,([^\"]+)", figure.data)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(x)))) for x in encoded_images]


def plot_pair(shape, *decisions, class_names=("a", "b", "c", "d", "e")):
    pair = torch.full((2, *shape), 100 / 255)
    pair[1, :, 0, 0] += 8 / 255
    probabilities = torch.tensor([[0, 0.7, 0.3, 0, 0], [0, 0.1, 0, 0, 0.9]])
    return plot_attack(pair, {"CNN": probabilities}, class_names, "Title", *decisions)


@pytest.mark.parametrize("shape", [(1, 5, 9), (3, 224, 224)])
def test_only_the_perturbation_is_contrast_scaled(shape):
    figure = plot_pair(shape)
    clean, attacked, perturbation = decode_images(figure)
    assert clean.shape[:2] == shape[1:]
    assert np.unique(clean).tolist() == [100]
    assert np.unique(attacked).tolist() == [100, 108]
    assert np.unique(perturbation).tolist() == [128, 255]
    assert "±8/255" in figure.data


def test_bars_show_the_predicted_classes_first():
    texts = re.findall(r">([a-e]|\d+%)<", plot_pair((1, 4, 4)).data)
    assert texts == ["b", "70%", "10%", "e", "0%", "90%", "c", "30%", "0%"]


def test_score_is_flagged_only_above_its_threshold():
    text = plot_pair((1, 4, 4), Decision("score", [0.5, 0.50001], 0.5)).data
    assert "clean: 0.50 ≤ 0.50, not flagged" in text
    assert "attacked: 0.50001 &gt; 0.50000, <b>flagged" in text


def test_decision_agrees_with_the_detector(linear):
    images = torch.rand(600, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    detector = nbsupport.fit_detector("max_softmax", linear[0], images[:100], images[100:300])
    _, scores, thresholds = Decision.from_detector("", detector, images[300:])
    assert np.array_equal(scores > thresholds, detector.flag(images[300:]))
    assert (scores > thresholds).any()


def test_figures_fit_a_phone_and_show_names_as_text(page):
    names = [MARKUP, MARKUP.replace("<", "&lt;"), *["W" * 60] * 8]
    decision = Decision(MARKUP, [0, 1], 0.5)
    attack = plot_pair((3, 300, 600), decision, class_names=names)
    gallery = plot_gallery({MARKUP: torch.zeros(10, 1, 28, 28)}, names, MARKUP)
    page.set_viewport_size({"width": 390, "height": 800})
    page.set_content(attack.data + gallery.data)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("img").count() == 3 + 10
    assert page.inner_text("body").count(MARKUP) == 5
    assert page.evaluate("Math.min(...[...document.images].map(image => image.width))") >= 78
