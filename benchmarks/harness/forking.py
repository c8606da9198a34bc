"""Starts real asyncrl commands quickly, by forking them from a server that has imported torch and transformers.

The learners, workers and ranks that such a command starts are forked in turn. Each is a real child process, with its
own session, descriptors and environment, so only the interpreter's start and the imports are skipped. A test of those
should use `command` or `started` in runs.py.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import torch

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["benchmarks.harness.preload"])

# A grader's process is not among these, because it must start without torch.
FORKED_MODULES = ("asyncrl", "asyncrl.session.ranks")


def fork_command(arguments, cwd, stdout, stderr, prepare=None):
    """Starts an asyncrl command. See `fork_python`."""
    return fork_python(["-m", "asyncrl", *arguments], cwd, stdout, stderr, prepare)


def fork_python(arguments, cwd, stdout, stderr, prepare=None):
    """Starts `python SCRIPT ...` or `python -m MODULE ...`, and returns its `multiprocessing.Process`.

    It has this process's environment variables. Its output is appended to the files `stdout` and `stderr`. `prepare`
    is called in the new process first, and must be picklable.
    """
    arguments = [str(argument) for argument in arguments]
    process = FORK_SERVER.Process(target=_start, args=(arguments, dict(os.environ), cwd, stdout, stderr, prepare))
    process.start()
    return process


def _start(arguments, environment, cwd, stdout, stderr, prepare):
    os.chdir(cwd)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    torch.set_num_threads(1)
    subprocess.Popen = _ForkingPopen
    if prepare:
        prepare()
    _run_python(arguments, environment)


def _run_python(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        module = arguments[1]
        Path("/proc/self/comm").write_text(module.rpartition(".")[2])  # Its command line is still the fork server's.
        if not hasattr(sys.modules.get(module), "__path__"):
            sys.modules.pop(module, None)  # runpy warns about a module that has been imported.
        runpy.run_module(module, run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


class _ForkingPopen(subprocess.Popen):
    """A `Popen` that runs one of `FORKED_MODULES` in its forked child, in place of executing a new interpreter."""

    def __init__(self, args, **options):
        prefixes = [[sys.executable, "-P", "-m", module] for module in FORKED_MODULES]
        if isinstance(args, list | tuple) and list(args[:4]) in prefixes:
            arguments = [str(argument) for argument in args[2:]]
            environment = dict(options.get("env") or os.environ)
            options["preexec_fn"] = partial(_run_without_exec, arguments, environment, options.get("pass_fds", ()))
            sys.stdout.flush()  # The child would otherwise write the buffer again.
        super().__init__(args, **options)


def _run_without_exec(arguments, environment, kept_descriptors):
    """Runs in `Popen`'s child, and never returns."""
    status = 1
    try:
        _drop_parents_state(kept_descriptors)
        _run_python(arguments, environment)
        status = 0
    except SystemExit as error:
        status = int(error.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _drop_parents_state(kept_descriptors):
    """Does what an exec would do. Closing `Popen`'s own pipe also tells the parent that the child has started."""
    gc.freeze()  # The parent's objects must never be finalised: their descriptors' numbers will be used again.
    gc.enable()  # Popen disables it around the fork.
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    first = 3
    for kept in [*sorted(kept_descriptors), os.sysconf("SC_OPEN_MAX")]:
        os.closerange(first, kept)
        first = kept + 1
    sys.stdin = os.fdopen(0, closefd=False)
    # The parent's `sys.stdout` remembers that it could seek, but this descriptor may now be a pipe.
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
