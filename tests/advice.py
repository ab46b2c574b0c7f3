"""Takes the code out of what an export prints, so that tests run that very code."""

import itertools
import textwrap


def code_for(heading, usage):
    """The indented lines below the one that starts with these words."""
    (start,) = (index for index, line in enumerate(usage) if line.startswith(heading))
    return textwrap.dedent("\n".join(itertools.takewhile(lambda line: line.startswith("  "), usage[start + 1 :])))


def run_advice(heading, usage, **names):
    """Run that Python code with these variables, and return all that it has afterwards."""
    exec(code_for(heading, usage), names)
    return names
