"""Runs commands in child processes of a fork server, which has already imported torch."""

import multiprocessing
import os
import resource
import signal
import sys
import time

import pytest
import torch

from auxbench.cli import main
from auxbench.model.training import loop
from tests.small_models import use_small_models

TIMEOUT_SECONDS = 600

# The fork server imports these once, so each command starts quickly, and its faults occur during work, not imports.
# This module is listed because every child unpickles `run_command` from it.
fork_context = multiprocessing.get_context("forkserver")
fork_context.set_forkserver_preload(
    [__name__, "auxbench.pipeline.experiment", "auxbench.pipeline.run", "torch._dynamo", "pyarrow.dataset"]
)


def run_command(arguments, environment, output_pipe, max_file_bytes, ready_event, setup):
    """The entry point of a child process. It starts a new process group, so that a signal also reaches its workers."""
    os.setsid()
    os.environ.update(environment)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output_pipe.fileno(), stream.fileno())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    torch.set_num_threads(1)
    use_small_models(pytest.MonkeyPatch())
    loop.SAVE_INTERVAL_SECONDS = 0.2
    if setup:
        setup()
    ready_event.set()
    main(arguments)


class CommandProcess:
    """An auxbench command that runs in a child process, after the function `setup` if there is one."""

    def __init__(self, cli, arguments, max_file_bytes=resource.RLIM_INFINITY, setup=None):
        self._output_reader, output_writer = fork_context.Pipe(duplex=False)
        ready_event = fork_context.Event()
        child_arguments = (cli.build_arguments(arguments), dict(os.environ), output_writer, max_file_bytes, ready_event)
        self.process = fork_context.Process(target=run_command, args=(*child_arguments, setup))
        self.process.start()
        assert ready_event.wait(TIMEOUT_SECONDS)
        self.start_time = time.monotonic()

    def wait_for_exit(self):
        """Returns the exit code, and the combined stdout and stderr."""
        self.process.join(TIMEOUT_SECONDS)
        output = os.read(self._output_reader.fileno(), 1 << 20).decode() if self._output_reader.poll() else ""
        return self.process.exitcode, output

    def assert_success(self):
        exit_code, output = self.wait_for_exit()
        assert exit_code == 0, output
