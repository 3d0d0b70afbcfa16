"""`python -m thunder_magic demo` and `python -m thunder_magic doctor`."""

import argparse
import importlib
import sys

_COMMANDS = {
    "demo": "run a %%%%thunder cell on a small GPT, and show its claims and its speed",
    "doctor": "report versions, devices, executors and the JupyterLab extension's state",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m thunder_magic")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _COMMANDS.items():
        commands.add_parser(name, help=purpose)
    return importlib.import_module(f"thunder_magic.{parser.parse_args().command}").main()


if __name__ == "__main__":
    sys.exit(main())
