"""`python -m stoker.entrypoints.openai.run_batch` is `stoker run-batch`."""

import sys

from stoker.cli.main import main

if __name__ == "__main__":
    sys.exit(main(command="run-batch"))
