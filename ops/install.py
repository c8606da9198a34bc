"""Runs `uv pip install` with the user's pip settings.

    .venv/bin/python ops/install.py ARGUMENTS...

uv installs many times faster than pip, but it reads neither pip.conf nor the PIP_ variables. Without them it would pass
over a private index, or a folder of wheels with the CPU build of torch. The Python that runs this needs pip and uv.
"""

import ast
import os
import subprocess
import sys
from collections.abc import Mapping

# The sections that `pip install` reads. A later one overrides an earlier one.
SECTIONS = ("global", "install", ":env:")

# These settings may hold a password, so they travel in variables: anyone on the machine can read a command line.
VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "proxy": "ALL_PROXY",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
}
REPEATED_FLAGS = {
    "find-links": "--find-links",
    "constraint": "--constraints",
    "trusted-host": "--allow-insecure-host",
}


def pip_settings() -> dict[str, str]:
    """Returns the settings that `pip install` would use, from its files and from the environment."""
    command = [sys.executable, "-m", "pip", "config", "list"]
    listing = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    settings = {}
    for section in SECTIONS:
        for line in listing.splitlines():
            key, _, quoted = line.partition("=")
            if key.startswith(f"{section}."):
                settings[key.removeprefix(f"{section}.")] = ast.literal_eval(quoted)
    return settings


def uv_flags(settings: Mapping[str, str]) -> list[str]:
    """Returns the flags that make uv choose and install what pip would."""
    # Like pip, take the best version from any index, and trust the system's certificates.
    flags = ["--index-strategy", "unsafe-best-match", "--system-certs"]
    for name, flag in REPEATED_FLAGS.items():
        for value in settings.get(name, "").split():
            flags += [flag, value]
    if _is_true(settings.get("no-index", "false")):
        flags.append("--no-index")
    if _is_true(settings.get("compile", "true")):
        flags.append("--compile-bytecode")
    return flags


def uv_variables(settings: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment variables that carry the rest of pip's settings."""
    variables = {}
    for name, variable in VARIABLES.items():
        if settings.get(name):
            variables[variable] = " ".join(settings[name].split())
    if timeout := settings.get("timeout", settings.get("default-timeout")):
        variables["UV_HTTP_TIMEOUT"] = str(round(float(timeout)))
    return variables


def _is_true(value: str) -> bool:
    return value.lower() in ("y", "yes", "t", "true", "on", "1")


def main() -> None:
    settings = pip_settings()
    command = [sys.executable, "-m", "uv", "pip", "install", *uv_flags(settings), *sys.argv[1:]]
    # A variable that the user has set for uv wins.
    os.execve(sys.executable, command, uv_variables(settings) | dict(os.environ))


if __name__ == "__main__":
    main()
