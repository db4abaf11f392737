"""Asks an engine's real parser. Run it with that engine's interpreter; the answer is the last line, as JSON.

real_parser.py ENGINE describe    every option: its names, nargs and choices
real_parser.py ENGINE parse       for each argument list in the JSON list on stdin, null or the error
"""

import argparse
import contextlib
import importlib
import io
import json
import os
import sys


def vllm_parser():
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"  # building the parser needs some platform, and there may be no GPU
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve = importlib.import_module("vllm.entrypoints.cli.serve")
    root = FlexibleArgumentParser(prog="vllm")
    parser = serve.ServeSubcommand().subparser_init(root.add_subparsers(dest="subparser"))
    # The root parser is the one that rewrites underscores, dotted keys and --config.
    return parser, lambda words: serve.validate_parsed_serve_args(root.parse_args(["serve", *words]))


def sglang_parser():
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(prog="sglang.launch_server")
    ServerArgs.add_cli_args(parser)
    return parser, parser.parse_args


def describe(parser):
    """Includes the spellings that help hides, and gives a switch's on and off forms as two options."""
    options = {}
    for name, action in parser._option_string_actions.items():
        stored = argparse.Namespace()
        if isinstance(action, argparse.BooleanOptionalAction):
            action(parser, stored, [], name)
        if action.dest != "help":
            option = {"names": [], "nargs": action.nargs, "choices": [str(choice) for choice in action.choices or ()]}
            options.setdefault((id(action), repr(stored)), option)["names"].append(name)
    return list(options.values())


def error_of(check, words):
    printed = io.StringIO()
    try:
        with contextlib.redirect_stderr(printed):
            check(words)
    except SystemExit as stop:
        return printed.getvalue().split(": error: ", 1)[-1].strip() or f"exited with status {stop.code}"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def main():
    engines = {"vllm": vllm_parser, "sglang": sglang_parser}
    command = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    command.add_argument("engine", choices=engines)
    command.add_argument("question", choices=["describe", "parse"])
    arguments = command.parse_args()
    parser, check = engines[arguments.engine]()
    if arguments.question == "describe":
        answer = describe(parser)
    else:
        answer = [error_of(check, words) for words in json.load(sys.stdin)]
    print("\n" + json.dumps(answer))


if __name__ == "__main__":
    main()
