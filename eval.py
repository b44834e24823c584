"""The same as `deeplab eval`."""

import sys

from deeplab.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
