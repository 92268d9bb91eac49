"""The command ``fsdp-lowbit-state``. It parses arguments and prints; `tools` does the work."""

import argparse
import contextlib
import gc
import signal
import sys
from collections.abc import Sequence

import fsdp_lowbit_state
from fsdp_lowbit_state.cli import printing

_PATH_HELP = "a file, a checkpoint folder, or a run's output folder"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fsdp-lowbit-state",
        description="Inspects, verifies, compares and converts the optimizer state in checkpoints, "
        "and exports their weights.",
        epilog="Exit status: 0 if all is well, 1 if a checkpoint is bad or two checkpoints do not "
        "match, and 2 if the command could not be carried out.",
    )
    parser.add_argument("--version", action="version", version=fsdp_lowbit_state.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, purpose: str, *paths: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        for path in paths:
            command.add_argument(path, metavar=path.upper(), help=_PATH_HELP)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        return command

    add("inspect", "show what a checkpoint holds, from its metadata", "path")
    add("verify", "read all of a checkpoint, and say what is wrong with it", "path")
    diff = add("diff", "show the error of each moment between two checkpoints", "a", "b")
    convert = add("convert", "write a checkpoint in another format", "source")
    convert.add_argument("destination", metavar="DESTINATION", help="the file or folder to write")
    convert.add_argument("--to", required=True, choices=("torch", "dcp", "packed", "safetensors"))
    convert.add_argument("--overwrite", action="store_true", help="replace DESTINATION")
    export = convert.add_argument_group("with --to safetensors")
    export.add_argument("--dtype", help="cast the weights to bfloat16, float16 or float32")
    export.add_argument("--config", metavar="FOLDER", help="take the model's config from there")
    export.add_argument("--max-shard-size", metavar="SIZE", help="of one file (default: 5GB)")
    for command in (diff, convert):
        command.add_argument("--optimizer", metavar="KEY", help="choose among several optimizers")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    command, as_json = options.pop("command"), options.pop("json")
    if command != "inspect":
        options["progress"] = True

    from fsdp_lowbit_state import tools  # imports torch, which --help does not need

    try:
        result = getattr(tools, command)(**options)
    except fsdp_lowbit_state.LowBitStateError as error:
        print(f"fsdp-lowbit-state: {printing.escaped(str(error))}", file=sys.stderr)
        return 2
    output = printing.as_json(result) if as_json else printing.as_text(command, result)
    try:
        print(output, flush=True)
    except OSError as error:
        print(f"fsdp-lowbit-state: Cannot print the result: {error.strerror}.", file=sys.stderr)
        with contextlib.suppress(OSError):  # otherwise Python flushes again at exit
            sys.stdout.close()
        return 2
    is_bad = (command == "verify" and not result.ok) or (command == "diff" and result.unmatched)
    return 1 if is_bad else 0


def run() -> None:
    """The entry point. A signal raises ``SystemExit``, so that partial output is removed."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Collecting among torch's objects, while importing it and again at exit, takes half a second.
    gc.disable()
    status = main()
    gc.freeze()
    sys.exit(status)
