"""tokenmill overlap."""

import argparse

import msgspec

from tokenmill.cli import flags, text
from tokenmill.cli.commands.build import READING_FLAGS, sources_of
from tokenmill.cli.lasting_flags import add_allow_code
from tokenmill.cli.progress import Progress
from tokenmill.cli.runner_flags import add_runner, runner_of
from tokenmill.schemas.overlap import Place
from tokenmill.schemas.source import Source


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(commands, "overlap", command, "Measure how much of each held-out split is in train.")
    flags.add_dataset(parser)
    parser.add_argument(
        "--against", action="append", default=[], metavar="PATH", help="Measure these texts instead. Repeatable."
    )
    parser.add_argument("--scratch", metavar="DIR", help="Where remote workers report. Default: the dataset's work/.")
    flags.add_settings(parser.add_argument_group("reading the texts of --against"), Source, READING_FLAGS)
    flags.add_json(parser)
    add_allow_code(parser)
    add_runner(parser)


def command(arguments: argparse.Namespace) -> None:
    from tokenmill.pipelines import overlap

    against = msgspec.convert(sources_of(arguments.against, flags.given(arguments, Source)), list[Source])
    options = {"against": against, "version": arguments.version, "scratch": arguments.scratch}
    with Progress("comparing") as progress:
        figures = overlap(
            arguments.root, runner_of(arguments), allow_code=arguments.allow_code, watcher=progress, **options
        )
    if arguments.json:
        text.print_json(figures)
        return
    for line, each in zip(text.overlap(figures), figures.values(), strict=True):
        text.say(
            line, *(f"  {pair.share:4.0%} of {_place(pair.text)} is in {_place(pair.train)}" for pair in each.pairs)
        )


def _place(place: Place) -> str:
    return f"{place.source}/{place.file}, row {place.row}" if place.file else f"the text with hash {place.hash}"
