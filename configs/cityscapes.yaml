# The paper's recipe for Cityscapes (arXiv 1706.05587), for GPUs.
#   deeplab train --config cityscapes --data DIRECTORY_WITH_leftImg8bit_AND_gtFine
# Not measured here.
backbone: resnet_v2_50
output_stride: 16
multi_grid: [1, 2, 4]
aspp_rates: [6, 12, 18]
stages: 4
head: standard
decoder: false
pool_size: 0
resize: 1
flip: true
optimizer: sgd
learning_rate: 0.007
backbone_rate: 1
warmup: 0
l2: 0.0001
steps: 90000
batch_size: 16
crop_size: 769
scale: [0.5, 2]
colour_jitter: 0
rare_crops: 0
dice: 0
class_weights: none
loss_stride: 1
freeze: none
