# ResNet-v2-50 from scratch on generated images of shapes. It needs no download.
#   deeplab train --config demo
data: generated:shapes
weights: none
steps: 300
crop_size: 97
validations: 3
