import shutil

import pytest
import torch
from hypothesis import settings
from playwright.sync_api import expect, sync_playwright
from torch import nn

import nbsupport
from nbsupport.seeding import use_seed
from nbsupport.study.config.paths import PROFILE_PATHS
from tests.commands import run_module

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
TIMEOUT_MS = 120_000


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give each costly fixture to one xdist worker, and start with the costliest, `run`."""
    items.sort(key=lambda item: "run" not in item.fixturenames)
    for item in items:
        file_name = "-".join(item.path.parts[-2:])
        item.add_marker(pytest.mark.xdist_group("run" if "run" in item.fixturenames else file_name))


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """The ci study on the CPU, where the oracles run. `run` and test_devices.py use any GPU."""
    directories = {"out": tmp_path_factory.mktemp("ci"), "cache": tmp_path_factory.mktemp("cache")}
    return nbsupport.Study("ci", directories | {"device": "cpu"})


@pytest.fixture(scope="session")
def run(tmp_path_factory, pytestconfig):
    """The output directory and stdout of a full ci run with replays. Its name contains markup."""
    working_directory = tmp_path_factory.mktemp("working_directory")
    arguments = "tests.study.replay", "run", PROFILE_PATHS["ci"], "--set", "name='<b>{ci}'"
    stdout = run_module(*arguments, cwd=working_directory, PYTHONPATH=str(pytestconfig.rootpath))
    return working_directory / "runs" / "<b>{ci}", stdout


@pytest.fixture(scope="session")
def model(study):
    """A small CNN, trained on the shipped images."""
    return study.cnn.model


@pytest.fixture(scope="session")
def correct(study):
    """Sixteen images that `model` classifies correctly, and their labels."""
    indices = study.cnn.get_correct_indices("rest")[:16]
    return study.cnn.images(indices), study.cnn.labels(indices)


@pytest.fixture
def linear():
    """A linear model and mid-grey images, for which the optimal attacks have closed forms."""
    with use_seed(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 4, bias=False))
        nn.init.normal_(model[1].weight)
        model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
        images = torch.randint(90, 166, (12, 1, 8, 8)) / 255
    return model, images, model(images).argmax(1)


@pytest.fixture
def page():
    """A laptop-sized page. Page and console errors are appended to `page.errors`."""
    if not CHROMIUM:
        pytest.skip("the browser tests need Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 1366, "height": 1100})
        page.set_default_timeout(TIMEOUT_MS)
        expect.set_options(timeout=TIMEOUT_MS)
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on(
            "console", lambda message: message.type == "error" and page.errors.append(message.text)
        )
        yield page
        browser.close()
