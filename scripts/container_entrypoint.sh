#!/bin/sh
# The image's `deeplab` command. Each uid gets its own HOME on the /runs volume, because it cannot
# write the cached records, lock files and downloads that another uid created.
HOME=/runs/.home-$(id -u)
export HOME
# With exec, the SIGTERM of `docker stop` reaches the trainer, which saves and exits.
exec /opt/deeplab/bin/deeplab "$@"
