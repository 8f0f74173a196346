"""The flags by which the generator and the tuner are told a user's shapes."""

import argparse
import sys
from pathlib import Path

from octile_gen.shapes import AnyShape, ShapeError
from octile_gen.shapes.files import read_shape_file
from octile_gen.shapes.models import read_model_shapes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("shapes", "Repeat or combine the files for more.").add_argument
    add("--shapes", action="append", type=Path, metavar="FILE", help="sizes as CSV or JSON")
    add("--model", action="append", type=Path, metavar="CONFIG", help="a model's config.json")
    add("--tp", type=int, metavar="N", help="with --model: its tensor-parallel GPUs (default: 1)")


def read_shapes(options: argparse.Namespace) -> list[AnyShape]:
    """The shapes that the flags name, each once; none without the flags."""
    if options.tp is not None and not options.model:
        raise ShapeError("--tp splits a model's layers, so it needs --model")
    if options.tp is not None and options.tp < 1:
        raise ShapeError(f"--tp is {options.tp}; it must be at least 1")
    shapes = [shape for path in options.shapes or () for shape in read_shape_file(path)]
    for path in options.model or ():
        model = read_model_shapes(path, options.tp or 1)
        shapes += model.shapes
        if model.unaccounted:
            print(
                f"note: {path}: --model could not account for {'; '.join(model.unaccounted)}. "
                "Add their shapes with --shapes.",
                file=sys.stderr,
            )
    return list(dict.fromkeys(shapes))
