"""The file that the Flex Template runs."""

import sys

from tokenmill.pipelines.jobs.flex_template import main

if __name__ == "__main__":
    sys.exit(main())
