"""`python -m stoker.launch_server` is `stoker serve`, on SGLang's port."""

import sys

from stoker.cli.main import main

if __name__ == "__main__":
    sys.exit(main(command="serve", port=30000))
