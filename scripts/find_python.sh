#!/bin/sh
# Prints the path of an interpreter of the version in .python-version, or says how to get one.
version=$(cat "$(dirname "$0")/../.python-version")
for candidate in "$PYTHON" "python$version" python3 \
    "$(PYENV_VERSION=$version pyenv which python 2>/dev/null)" \
    "$(uv python find --no-project --system "$version" 2>/dev/null)"; do
    "$candidate" -c "import sys
assert '%d.%d' % sys.version_info[:2] == '$version'
print(sys.executable)" 2>/dev/null && exit
done
cat >&2 <<END
deeplab needs Python $version, because TensorFlow has no build for a later version. None was found.
Install it with \`uv python install $version\` or \`pyenv install $version\`, then run make again.
To use an interpreter that is not on PATH: make PYTHON=/path/to/python$version
END
exit 2
