import signal


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # until a service takes over, Ctrl-C needs no traceback
    from asyncrl.cli import app as cli

    cli.main()


if __name__ == "__main__":
    main()
