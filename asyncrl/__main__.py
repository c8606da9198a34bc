"""The entry point of the `asyncrl` command."""

import io
import platform
import signal
import sys


def main() -> None:
    # This check comes before the other imports, since some of them fail on other systems.
    system = platform.system()
    if system != "Linux":
        sys.exit(f"asyncrl needs Linux, and this system is {system}. Use a Linux machine, a container or WSL 2.")
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # until a service takes over, Ctrl-C needs no traceback
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a character of the data.
    from asyncrl.cli import app as cli

    cli.main()


if __name__ == "__main__":
    main()
