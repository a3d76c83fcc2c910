"""Print the dataflow between a capture's modules, with each array's shape and dtype."""

import argparse

from nnxprof._api.profile import load
from nnxprof._api.programs import Graph
from nnxprof._cli.arguments import PATH_HELP, add_cache, add_output, warn, whole_number, write

_FORMATS = {"dot": Graph.to_dot, "mermaid": Graph.to_mermaid, "json": Graph.to_json}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=PATH_HELP)
    parser.add_argument("--format", choices=_FORMATS, default="dot")
    add_output(parser)
    nodes = parser.add_mutually_exclusive_group()
    nodes.add_argument("--depth", type=whole_number, metavar="N", help="levels below each root")
    nodes.add_argument("--ops", metavar="MODULE", help="draw the ops inside this module")
    parser.add_argument(
        "--program", metavar="NAME", help="by default, where the modules took longest"
    )
    add_cache(parser)


def run(arguments: argparse.Namespace) -> int:
    profile = load(arguments.path, cache=not arguments.no_cache).select(program=arguments.program)
    graph = profile.graph(arguments.depth, ops=arguments.ops)
    write(_FORMATS[arguments.format](graph), arguments.output)
    warn(profile.warnings)  # Such as that the trace has no module names.
    return 0
