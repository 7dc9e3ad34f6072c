"""`python -m stoker.entrypoints.openai.api_server` is `stoker serve`."""

import sys

from stoker.cli.main import main

if __name__ == "__main__":
    sys.exit(main(command="serve"))
