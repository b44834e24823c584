"""One module for each command. The package `deeplab` exports them as the Python API."""
