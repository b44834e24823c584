#!/usr/bin/env bash
# Builds the CPU image, then trains, stops, resumes, evaluates and predicts in it, as two uids.
# It uses buildah, which needs no Docker engine. Arguments go to `buildah build`.
# With WEIGHTS=imagenet, each uid also downloads ResNet-18 from Hugging Face.
set -euo pipefail
cd "$(dirname "$0")/.."
export BUILDAH_ISOLATION=${BUILDAH_ISOLATION:-chroot} STORAGE_DRIVER=${STORAGE_DRIVER:-vfs}

buildah build --format docker --tag deeplab-check "$@" .
container=$(buildah from deeplab-check)
buildah config --volume /data- --volume /runs- "$container"  # or buildah hides the bind mounts
temporary_directory=$(mktemp -d)
trap 'buildah rm "$container"; buildah rmi deeplab-check; rm -rf "$temporary_directory"' EXIT
data=$temporary_directory/data runs=$temporary_directory/runs
chmod 755 "$temporary_directory"
install -d -m 1777 "$data" "$runs"

run_as() {
    buildah run --user "$1" -v "$data:/data" -v "$runs:/runs" "$container" -- "${@:2}"
}
assert_equal() {
    test "$1" = "$2" || { echo "Line ${BASH_LINENO[0]}: expected '$2', got '$1'." >&2; exit 1; }
}

assert_equal "$(buildah inspect --format '{{.Docker.Config.Entrypoint}}' "$container")" "[deeplab]"
assert_equal "$(buildah run "$container" -- id -u)" 1000
# A named volume inherits this mode.
assert_equal "$(buildah run "$container" -- stat -c %a /runs)" 1777
run_as 1000 python -c "from pathlib import Path; from deeplab.datasets.synthetic import write_shapes
write_shapes(Path('/data'), {'train': 12, 'val': 4}, (65, 49))"

train=(deeplab train --data /data --backbone resnet_v1_18 --weights "${WEIGHTS:-none}" --crop-size 33)
# The shell sends SIGTERM after the first logged step, and exits with the trainer's status.
status=0
run_as 1000 timeout 300 sh -c '"$@" &
    until test -s /runs/first/metrics.jsonl; do kill -0 $! || exit 1; sleep 0.1; done
    kill $! && wait $!' sh "${train[@]}" --out /runs/first --minutes 0.1 || status=$?
assert_equal "$status" 143
run_as 1000 "${train[@]}" --out /runs/first --minutes 0.1 2>&1 | tee "$temporary_directory/log"
grep -q Resuming "$temporary_directory/log"
run_as 1000 deeplab eval /runs/first

# This uid has no passwd entry, as with `docker run --user`. It uses the same data and the first run.
run_as 2000 "${train[@]}" --out /runs/second --steps 3
run_as 2000 deeplab eval /runs/first
run_as 2000 deeplab predict /runs/first /data/images/val --out /runs/masks
assert_equal "$(find "$runs/masks" -name '*.png' | wc -l)" 4
assert_equal "$(cut -d / -f 3 "$runs/second/records.txt")" .home-2000
echo "The image trains, resumes, evaluates and predicts, and two uids share /runs."
