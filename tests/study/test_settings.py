import json

import pytest
import yaml
from papermill.translators import PythonTranslator
from typer.testing import CliRunner

from nbsupport import InputError, Study
from nbsupport.cli import app
from nbsupport.study.config.paths import PROFILE_PATHS
from nbsupport.study.config.profiles import load_settings, parse_assignments


def build_alias_chain(template):
    """Return a short profile in which each of 7 anchors refers ten times to the previous one."""
    lines = ["settings:", "  a0: &a0 {key: value}"]
    for level in range(1, 8):
        aliases = ", ".join([f"*a{level - 1}"] * 10)
        lines.append(f"  a{level}: &a{level} {template.format(aliases)}")
    return "\n".join(lines)


def iterate_numeric_keys(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict):
            yield from iterate_numeric_keys(value, f"{prefix}{key}.")
        elif type(value) in (int, float):
            yield prefix + key


@pytest.mark.parametrize("name", PROFILE_PATHS)
def test_shipped_profile_loads_identically_through_papermill(name):
    actual = load_settings(yaml.safe_load(PROFILE_PATHS[name].read_bytes())["settings"])
    untyped = {"sweep": {"grid"}}  # its values are converted when the runs are planned
    assert actual.model_dump(exclude=untyped) == load_settings(name).model_dump(exclude=untyped)


def test_text_values_are_converted_to_field_types():
    training = {"learning_rate": "1e-3", "flip": "false"}
    settings = load_settings(
        {"training": training, "swarm": {"eps": "8/255"}, "notebooks": [1, "08"]}
    )
    assert (settings.training.learning_rate, settings.training.flip) == (0.001, False)
    assert (settings.swarm.eps, settings.notebooks) == (8 / 255, ["01", "08"])


@pytest.mark.parametrize("text", ["2024_05", "1.10", "010", "no", "null", "1e3", "2024-05-01"])
def test_scalars_stay_as_typed_in_files_assignments_and_notebooks(text, tmp_path):
    profile = tmp_path / "typed.yaml"
    profile.write_text(
        f"settings: {{name: {text}, data: {text}, model: {{classes: [{text}, 01]}}}}"
    )
    settings = load_settings(profile)
    assert (settings.name, settings.data, settings.model.classes) == (text, text, [text, "01"])
    assignments = [f"name={text}", f"data={text}", f"model.classes=[{text}, 01]"]
    assert load_settings({}, parse_assignments(assignments)) == settings
    injected = eval(PythonTranslator.translate(settings.model_dump(mode="json")))
    assert load_settings(injected) == settings


def test_unquoted_text_is_converted_by_field_type():
    assignments = ["seed=010", "parts.rest=null", "out='null'", "surrogates.fit_size=2_000"]
    assignments += ["model={pretrained: x, arguments: {a: true, b: 3, c: 1.0, d: [1, 2]}}"]
    settings = load_settings("ci", parse_assignments(assignments))
    assert (settings.seed, settings.parts.rest, settings.out.name) == (10, None, "null")
    assert settings.surrogates.fit_size == 2000
    assert repr(settings.model.arguments) == "{'a': True, 'b': 3, 'c': 1.0, 'd': [1, 2]}"


@pytest.mark.parametrize(
    "text",
    [
        "data: 2024_05",
        "name: 1.10",
        "out: 010",
        "model: {classes: [01, 02]}",
        "model: {classes: [no, yes]}",
        "model: {classes: [cat, null]}",
        "model: {layers: [1.10]}",
        "detectors: {on: 'a:b'}",
    ],
)
def test_text_converted_by_papermill_raises_input_error(text):
    with pytest.raises(InputError, match="Quote it"):
        load_settings(yaml.safe_load(text))


def test_class_and_layer_indices_are_accepted_as_names():
    model = load_settings({"model": {"classes": [1, 0, 2], "layers": [0, 4]}}).model
    assert (model.classes, model.layers) == (["1", "0", "2"], ["0", "4"])


@pytest.mark.parametrize("norm", [".inf", "inf", '"inf"'])
def test_art_settings_round_trip_through_json(norm):
    nested = "{eps: 8/255, max_iter: 5, decay: null, targeted: false}"
    text = f"{{name: X, settings: {{norm: {norm}, attacker: fgsm, attacker_params: {nested}}}}}"
    attacker_params = {"eps": 8 / 255, "max_iter": 5, "decay": None, "targeted": False}
    expected = {"norm": "inf", "attacker": "fgsm", "attacker_params": attacker_params}
    for overrides in (
        parse_assignments([f"attacks.art={text}"]),
        {"attacks.art": yaml.safe_load(text)},
    ):
        stored = json.dumps(load_settings({}, overrides).model_dump(mode="json"), allow_nan=False)
        assert repr(load_settings(json.loads(stored)).attacks.art[0].settings) == repr(expected)


def test_aliases_and_merge_keys_are_expanded(tmp_path):
    profile = tmp_path / "merged.yaml"
    profile.write_text(
        "settings: {white_box: &a {images: 7, steps: 11}, sieve: {<<: *a, steps: 5}}"
    )
    sieve = load_settings(profile).sieve
    assert (sieve.images, sieve.steps) == (7, 5)


def test_grid_keys_keep_their_dots_in_assignments():
    assignments = ["sweep.grid.model.width=[8, 16]", "sweep.grid={model.depth: [4]}"]
    grid = load_settings({}, parse_assignments(assignments)).sweep.grid
    assert list(grid) == ["model.width", "model.depth"]


@pytest.mark.parametrize("value", ["1e10", "1e999999999", "nan"])
def test_every_numeric_setting_has_an_upper_bound(value):
    for key in iterate_numeric_keys(load_settings("ci").model_dump()):
        with pytest.raises(InputError, match=f"^{key} = "):
            load_settings({}, {key: value})


@pytest.mark.parametrize(
    ("key", "value", "limit"),
    [
        ("baselines.pixelcnn_width", 1_000_000, "512"),
        ("surrogates.spaces", "pca999999", "pca4096"),
        ("model", {"depth": 250, "width": 512}, "20,000"),
        ("model.classes", [f"class{index}" for index in range(1001)], "1000"),
        ("attacks.hard_eps", [index / 255 for index in range(1, 200)], "100"),
        ("attacks.art", {"name": "X", "settings": {"eps": "1e999999999"}}, "1e.12"),
        ("sweep.grid", {"seed": list(range(101)), "parts.test": list(range(100))}, "10,000"),
    ],
)
def test_value_past_its_limit_raises_short_message(key, value, limit):
    with pytest.raises(InputError, match=limit) as error:
        load_settings({}, {key: value})
    assert len(str(error.value)) < 300


def test_assignments_override_only_named_keys():
    assignments = ["attacks.hard_eps=[1/255, 0.1]", "parts={test: 1e2}", "surrogates.spaces=hog"]
    settings = load_settings("ci", parse_assignments(assignments))
    assert settings.attacks.hard_eps == [1 / 255, 0.1]
    assert (settings.parts.test, settings.parts.tuning) == (100, load_settings("ci").parts.tuning)
    assert settings.surrogates.spaces == ["hog"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_profile_with_bom_and_crlf_loads_under_its_file_name(encoding, tmp_path):
    (tmp_path / "mine.yaml").write_text(PROFILE_PATHS["ci"].read_text(), encoding, newline="\r\n")
    copy = load_settings(tmp_path / "mine.yaml")
    assert (copy.name, copy.dump_result_settings()) == (
        "mine",
        load_settings("ci").dump_result_settings(),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1", "single top-level key `settings`.*keys: ..seed"),
        ("", "single top-level key"),
        ("settings:\n  seed: 1\n  seed: 2", "duplicate key"),
        ("settings: !!python/object/apply:print [1]", "unsupported tag"),
        ("settings: {[seed]: 1}", "key that is not text"),
        ("settings: {name: !include other.yaml}", "unsupported tag !include"),
        ("settings: {}\n---\nsettings: {}", "single document"),
        ("settings: &self {model: *self}", "nested more than 20 levels"),
        pytest.param("settings: " + "[" * 600, "nested more than 20 levels", id="deep"),
        pytest.param("#" * 300_000, "larger than 256,000 bytes", id="large"),
        pytest.param(build_alias_chain("[{}]"), "aliases expand", id="aliases"),
        pytest.param(build_alias_chain("{{<<: [{}]}}"), "aliases expand", id="merge_keys"),
        pytest.param("settings: {data: " + "x" * 9000 + "}", "at most 4096", id="long_text"),
        pytest.param(
            "settings: " + json.dumps(dict.fromkeys(range(300), 1)), "290 more", id="many_errors"
        ),
    ],
)
def test_invalid_profile_raises_input_error(text, message, tmp_path):
    (tmp_path / "invalid.yaml").write_text(text)
    with pytest.raises(InputError, match=message) as error:
        load_settings(tmp_path / "invalid.yaml")
    assert len(str(error.value)) < 3000


@pytest.mark.parametrize(
    ("assignment", "expected_fragments"),
    [
        ("training.epoch=3", ["training.epoch = '3'", "epochs, batch_size"]),
        ("training.epochs=true", ["training.epochs = 'true'", "number"]),
        ("fp=5", ["fp = 5", "less than 1"]),
        ("fp=0.001", ["at least 999 calibration images"]),
        ("engine=foolbox", ["engine = 'foolbox'", "'torch' or 'art'"]),
        ("notebooks=[1, 44]", ["notebooks = '44'", "01, 02"]),
        ("model={architecture: dualpath}", ["10, 16, 22", "not 4"]),
        ("parts.test=9000", ["9000", "2500"]),
        ("data=mnsit", ["'mnsit'", "fashion_mnist"]),
        ("attacks.only=PGD", ["'PGD'", "PGD-0.1"]),
        ("attacks.art=Square", ["'Square'", "SquareAttack"]),
        ("attacks.art={name: SquareAttack, settings: {epsilon: 1}}", ["'epsilon'", "max_iter"]),
        (
            "attacks.art={name: SquareAttack, settings: {eps: -8/255}}",
            ["-0.031", "larger than zero"],
        ),
        ("surrogates.grids.svm.width=1", ["'width'", "gamma"]),
        ("swarm.attacker_data=nowhere.npz", ["'nowhere.npz'", "Put the .npz file"]),
        ("sieve.target=10", ["sieve.target = 10", "0 to 9"]),
        ("model.pretrained=resnet-18", ["'resnet-18'"]),
        ("model.source=os:system", ["source needs weights"]),
        ("model={source: 'a:b', weights: w.pt}", ["mean: 0 and std: 1"]),
        (
            "model={source: 'torch.nn:Identity', weights: w.pt, mean: 0, std: 1}",
            ["weights file", "w.pt"],
        ),
        ("model.arguments.command=ls", ["model.arguments = 'ls'", "number"]),
        ("model.layers=head", ["'head'", "Choose from: 0"]),
        ("detectors.mine=nowhere:fit", ["Could not import nowhere:fit"]),
        ("detectors.fused=json:loads", ["fused is taken"]),
        ("attacks.own.mine=nowhere.npz", ["'nowhere.npz'"]),
        ("expect.fuse.sae.min=90", ["'fuse'", "fused"]),
        ("expect.fused.recall.min=90", ["'recall'", "sae_all"]),
        ("expect.fused.sae.min=0.9", ["90 for 90%"]),
        ("expect.fused.sae=90", ["expect.fused.sae = '90'", "{min: 90}"]),
        ("seed", ["KEY=VALUE"]),
    ],
)
def test_invalid_setting_exits_before_creating_output(assignment, expected_fragments, tmp_path):
    result = CliRunner().invoke(
        app, ["run", "ci", "--out", str(tmp_path / "run"), "--set", assignment]
    )
    assert result.exit_code == 2
    assert all(fragment in result.stderr for fragment in expected_fragments), result.stderr
    assert not (tmp_path / "run").exists()


def test_run_does_not_overwrite_unrelated_files(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    paths = {"out": tmp_path, "cache": tmp_path / "cache"}
    study = Study("ci", paths | {"parts.training": 128, "training.epochs": 1})
    with (
        pytest.raises(InputError, match=r"would overwrite its summary\.csv"),
        study.claim_directory(),
    ):
        pass
    assert (tmp_path / "summary.csv").read_text() == "mine"
