"""`python -m stoker.launch_server` is `stoker serve`, on SGLang's port."""

import sys

from stoker.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]], defaults=["--port", "30000"]))
