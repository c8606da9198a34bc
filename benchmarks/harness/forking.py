"""Starts real asyncrl commands quickly, by forking them from a server that has imported torch and transformers."""

import multiprocessing
import os
import sys

import torch

from asyncrl.__main__ import main

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["benchmarks.harness.preload"])


def fork_command(arguments, cwd, stdout, stderr, prepare=None):
    """Starts a command with this process's environment variables, and returns its `multiprocessing.Process`.

    Its output is appended to the files `stdout` and `stderr`. `prepare` is called in the new process before the
    command, and must be picklable.
    """
    arguments = [str(argument) for argument in arguments]
    process = FORK_SERVER.Process(target=_run, args=(arguments, dict(os.environ), cwd, stdout, stderr, prepare))
    process.start()
    return process


def _run(arguments, environment, cwd, stdout, stderr, prepare):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    sys.argv = ["asyncrl", *arguments]
    main()
