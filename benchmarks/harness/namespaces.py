"""Runs a program as root of its own user, mount and network namespaces, where it can harm nothing."""

import os
import subprocess
import sys

_INSIDE = "IN_NAMESPACES"


def in_namespaces(command):
    """Returns a command line that runs `command` in new namespaces, whose only network is loopback."""
    script = f'ip link set lo up && {_INSIDE}=1 exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "--net", "sh", "-c", script, "sh", *command]


def enter_namespaces():
    """Starts this program again in new namespaces, unless `in_namespaces` has started it."""
    if not os.environ.get(_INSIDE):
        command = in_namespaces([sys.executable, *sys.orig_argv[1:]])
        os.execvp(command[0], command)


def mount_tmpfs(folder, *options):
    """Covers a folder with an empty file system in memory."""
    subprocess.run(["mount", "-t", "tmpfs", *options, "none", folder], check=True)
