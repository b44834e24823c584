# The paper's recipe for PASCAL VOC 2012 with SBD (arXiv 1706.05587), for GPUs.
#   deeplab train --config voc --data DIRECTORY_WITH_VOC_AND_SBD
# Not measured here. The published val mIoU for ResNet-50 at stride 16 is 0.769.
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
steps: 30000
batch_size: 16
crop_size: 513
scale: [0.5, 2]
colour_jitter: 0
rare_crops: 0
dice: 0
class_weights: none
loss_stride: 1
freeze: none
