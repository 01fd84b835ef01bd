"""The command-line interface. Each command parses its flags, calls one library function, and prints the result.

Commands import library functions lazily, so that `--help` loads neither pydantic nor a numerical library.
"""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any, override

import click

from auxbench import __version__
from auxbench.errors import AuxbenchError, UsageError
lazy from auxbench.model.nn.distributed import init_process_group

# In workflow order, which is also the order in `--help`.
COMMAND_MODULES = (
    "fit", "predict", "score", "export", "download", "build_levels", "neighbours", "shard", "train", "evaluate", "tune",
    "run", "reproduce", "report", "status", "compare", "analyse", "audit", "verify", "why", "episodes",
)  # fmt: skip


class _UsageException(click.ClickException):
    """Exits with status 2. Unlike `click.UsageError`, it does not print the usage line."""

    exit_code = 2


class _StderrHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(record.getMessage(), err=True)


@contextmanager
def _handle_sigterm_as_interrupt() -> Iterator[None]:
    """Makes SIGTERM raise `KeyboardInterrupt`, so that a terminated command saves its state as it does on Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread may set signal handlers
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _init_distributed_context() -> AbstractContextManager[None]:
    """Joins the process group if torchrun started more than one rank."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE") == "1":
        return nullcontext()
    return init_process_group()


class _CommandGroup(click.Group):
    """Sends log messages to stderr, and converts exceptions to error messages and exit statuses."""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # click would sort them

    @override
    def invoke(self, ctx: click.Context) -> Any:
        logger = logging.getLogger("auxbench")
        logger.handlers, logger.propagate = [_StderrHandler()], False
        logger.setLevel(logging.INFO)
        try:
            with _handle_sigterm_as_interrupt(), _init_distributed_context():
                return super().invoke(ctx)
        except UsageError as error:
            raise _UsageException(str(error)) from error
        except AuxbenchError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:  # click handles it
            raise
        except OSError as error:
            raise click.ClickException(f"{error}. Fix the error, then run the same command to resume.") from error
        except KeyboardInterrupt:
            raise click.ClickException("Interrupted. Run the same command to resume.") from None


@click.group(
    cls=_CommandGroup,
    commands=[import_module(f"auxbench.cli.{module_name}").command for module_name in COMMAND_MODULES],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Example: auxbench run demo",
)
@click.version_option(__version__, prog_name="auxbench")
def main() -> None:
    """Few-shot image classification with auxiliary data."""
