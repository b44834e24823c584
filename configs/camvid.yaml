# CamVid's 11-class version, on a CPU. Everything else is the default.
#   deeplab train --config camvid --data DIRECTORY
# docs/benchmarks.md has its score.
ignore: [11]
backbone: resnet_v1_18
minutes: 2.5
