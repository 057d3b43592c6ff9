"""The kernel's side of a page: what its embedded data cannot answer."""

from pathlib import Path
from typing import Any

import anywidget
import traitlets

from nbsupport.errors import InputError, get_choice
from nbsupport.explorer.bundles import build_focused_bundle
from nbsupport.explorer.encoding import encode_json
from nbsupport.explorer.page import STATIC_DIRECTORY, describe_run
from nbsupport.explorer.playground import attack_image
from nbsupport.explorer.run_data import RunData
from nbsupport.explorer.selection import build_selection
from nbsupport.study.study import Study


class Service:
    """Answers a page's requests. Each names its run, so pages share no state through it."""

    def __init__(self, run: RunData) -> None:
        self._directory, self._runs = run.study.directory, {run.study.directory: run}

    def _find_directories(self) -> dict[str, Path]:
        siblings = (path.parent for path in self._directory.parent.glob("*/scores.parquet"))
        return {directory.name: directory for directory in sorted({self._directory, *siblings})}

    def _load_run(self, name: str) -> RunData:
        directory = get_choice(self._find_directories(), name, "run")
        if directory not in self._runs:
            self._runs[directory] = RunData(Study.open(directory))
        return self._runs[directory]

    def answer_request(self, request: dict[str, Any]) -> Any:
        match request:
            case {"action": "listRuns"}:
                return list(self._find_directories())
            case {"action": "openRun", "run": name}:
                run = self._load_run(name)
                return describe_run(run, build_selection(run))
            case {"action": "buildBundle", "run": name, "controls": controls, "seed": seed}:
                run = self._load_run(name)
                return build_focused_bundle(run, build_selection(run, **controls), seed)
            case {"action": "attackImage", "run": name, "controls": controls}:
                return attack_image(self._load_run(name), **controls)
        raise InputError(f"The explorer has no handler for the request {request}.")


class Channel(anywidget.AnyWidget):
    """Carries a page's requests to `service`. It is never displayed, so no output depends on it."""

    _esm = (STATIC_DIRECTORY / "channel.js").read_text("utf-8")
    channel_id = traitlets.Unicode().tag(sync=True)

    def __init__(self, service: Service, channel_id: str) -> None:
        super().__init__(channel_id=channel_id)
        self._service = service
        self.on_msg(self._handle_message)

    def _handle_message(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        try:
            reply = {"result": encode_json(self._service.answer_request(message["request"]))}
        except (Exception, KeyboardInterrupt) as error:  # the page must never wait for good
            is_explained = isinstance(error, InputError | OSError)
            reply = {"error": str(error) if is_explained else repr(error)}
        self.send(reply | {"id": message["id"]})
