"""A run's settings and network as saved in its directory, which work without data or cache."""

from pathlib import Path

from torch import Tensor, nn

from nbsupport import storage
from nbsupport.data.preprocessing import Preprocessing
from nbsupport.errors import InputError, require
from nbsupport.models import external
from nbsupport.models.architectures import build_model
from nbsupport.models.checkpoints import StateDict, load_weights
from nbsupport.study.config.paths import get_working_directory
from nbsupport.study.config.plugins import Plugin, defer_plugin
from nbsupport.study.config.profiles import load_settings
from nbsupport.study.config.settings import Model, Settings
from nbsupport.study.output.record import RECORD_FILE, read_record


class SavedModel(storage.Stored):
    weights: dict[str, Tensor]
    channel_count: int = storage.store_as("channels")
    class_names: list[str] = storage.store_as("class_names")
    preprocessing: Preprocessing = Preprocessing()


def get_model_file(key: str) -> str:
    """Return the name of the file in which a run saves the model of the setting `key`."""
    return f"{key}.safetensors"


def build_external_model(
    settings: Model, source: Plugin | None, state: StateDict | None
) -> nn.Module:
    """Build the network of `source` or of `settings.pretrained`, for images in [0, 1]."""
    try:
        if source is None:
            model = external.create_timm_model(str(settings.pretrained), settings.arguments, state)
        else:
            model = source.load()(**settings.arguments)
            require(
                isinstance(model, nn.Module),
                f"{settings.source} returned {type(model).__name__}, not a torch.nn.Module.",
            )
            model = load_weights(model, state or {})
    except TypeError as error:
        raise InputError(f"model.arguments = {settings.arguments} do not fit: {error}") from error
    defaults = getattr(model, "pretrained_cfg", {})
    mean, std = settings.mean or defaults["mean"], settings.std or defaults["std"]
    return external.add_normalisation(model, mean, std)


def read_run_settings(directory: Path) -> Settings:
    """Return the settings of a run. They may name code, but none that came with the run."""
    record = read_record(directory)
    if record is None:
        raise InputError(f"{directory} is not a run's directory: it has no {RECORD_FILE}.")
    settings = load_settings(record["settings"], {"out": directory.absolute()})
    entries = [*settings.detectors.values(), *settings.attacks.own.values()]
    paths = [model.source for model in settings.models.values()]
    paths += [entry.source for entry in entries]
    for path in (path for path in paths if path and not path.endswith(".npz")):
        module_path = get_working_directory().joinpath(*path.partition(":")[0].split("."))
        require(
            not module_path.resolve().is_relative_to(directory.resolve()),
            f"{directory / RECORD_FILE} names {path}, which is code inside the run's own "
            "directory. If you trust it, work from outside the run, and put the module there.",
        )
    return settings


def read_saved_model(directory: Path, key: str = "model") -> SavedModel:
    return storage.load_record(SavedModel, directory / get_model_file(key), "saved network")


def load_saved_model(directory: Path, key: str) -> nn.Module:
    """Build the model of the setting `key`, with the weights that the run in `directory` saved."""
    models = read_run_settings(directory).models
    require(key in models, f"The run in {directory} has no {key}.")
    settings, saved = models[key], read_saved_model(directory, key)
    if settings.external:
        state = {name.removeprefix("model."): value for name, value in saved.weights.items()}
        source = defer_plugin(settings.source) if settings.source else None
        return build_external_model(settings, source, state)
    size = {"depth": settings.depth, "width": settings.width}
    model = build_model(settings.architecture, saved.channel_count, len(saved.class_names), **size)
    return load_weights(model, saved.weights).eval()


def load_model(run_directory: str | Path) -> nn.Module:
    """Load the network of a finished run.

    Parameters
    ----------
    run_directory : str or Path
        The run's directory. A network of your own code imports that code again.

    Returns
    -------
    torch.nn.Module
        The network, on the CPU and in eval mode. It takes images in [0, 1] and returns logits.

    Raises
    ------
    InputError
        If the directory holds no run or no saved network, or its code cannot be imported.
    """
    return load_saved_model(Path(run_directory).expanduser(), "model")


def load_surrogate(run_directory: str | Path) -> nn.Module:
    """Load the second model of a finished run, for `load_detector`.

    Parameters
    ----------
    run_directory : str or Path
        The directory of a run whose profile names a `surrogate`.

    Returns
    -------
    torch.nn.Module
        The second model, as `load_model` returns the first.

    Raises
    ------
    InputError
        If the directory holds no run or no saved surrogate, or its code cannot be imported.
    """
    return load_saved_model(Path(run_directory).expanduser(), "surrogate")
