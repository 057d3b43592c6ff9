"""One kernel for all the notebooks of a run, so that the imports run once."""

import os
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from nbsupport.progress import COMMAND_KERNEL_VARIABLE


class SharedKernel(AsyncKernelManager):
    """Starts this interpreter. The user's `python3` kernel may belong to another environment."""

    def __init__(self) -> None:
        native_specs = KernelSpecManager(kernel_dirs=[])
        super().__init__(kernel_spec_manager=native_specs, transport_encryption="auto")

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        arguments = [
            "--IPKernelApp.log_level=CRITICAL",  # it may log its own shutdown as an error
            "--IPKernelApp.capture_fd_output=False",  # so progress bars bypass the notebook
        ]
        environment = os.environ | {COMMAND_KERNEL_VARIABLE: "1"}
        await super().start_kernel(**options | {"extra_arguments": arguments, "env": environment})

    def client(self, **options: Any) -> Any:
        self._notebooks_client = super().client(**options)  # papermill leaves it open
        return self._notebooks_client

    def reset_namespace(self) -> None:
        """Reset the last notebook's variables and working directory."""
        code = f"__import__('os').chdir({os.getcwd()!r})\n%reset -f"
        execute = run_sync(self._notebooks_client.execute_interactive)
        execute(code, silent=True, output_hook=lambda message: None)  # Ctrl-C prints no traceback
        self._notebooks_client.stop_channels()

    def close(self) -> None:
        if self.has_kernel:
            run_sync(self.shutdown_kernel)()
