"""The same as `deeplab train`."""

import sys

from deeplab.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
