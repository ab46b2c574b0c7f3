"""tokenmill report."""

import argparse

from tokenmill.cli import flags, text
from tokenmill.schemas.errors import UsageError
from tokenmill.storage import files, urls


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(commands, "report", command, "Describe a dataset on one self-contained HTML page.")
    flags.add_dataset(parser)
    parser.add_argument("--out", default="report.html", metavar="FILE", help="Default: report.html.")


def command(arguments: argparse.Namespace) -> None:
    from tokenmill.cli.report.page import MARK, page
    from tokenmill.reader import Dataset

    dataset, out = Dataset.open(arguments.root, arguments.version), urls.absolute(arguments.out)
    if (found := files.stat(out)) and found.size and MARK.encode() not in files.read(out, 0, min(found.size, 500)):
        raise UsageError(f"{out} exists, and is not a tokenmill report. Choose another --out.")
    files.write(out, page(dataset).encode())
    text.say(f"wrote the report of version {dataset.manifest.version} to {out}")
