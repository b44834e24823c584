# The network of the original 2017 program (sthalles/deeplab_v3), on plain cross-entropy and L2.
#   deeplab train --config classic --data DIRECTORY
# Its logits match the original's (docs/model.md). No training score has been measured here.
variant: classic
backbone: resnet_v2_50
multi_grid: [1, 2, 4]
aspp_rates: [6, 12, 18]
stages: 4
head: standard
pool_size: 0
resize: 1
flip: true
crop_size: 513
freeze: none
dice: 0
class_weights: none
rare_crops: 0
loss_stride: 1
