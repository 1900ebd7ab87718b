# VGG-16 with batch norm, with torchvision's shapes and parameter names: 138,365,992 parameters.
name: vgg16_bn
input: [3, 224, 224]
layers:
  - {name: features.0, type: conv, out: 64, kernel: 3, padding: 1}
  - {name: features.1, type: batch_norm}
  - {type: relu}
  - {name: features.3, type: conv, out: 64, kernel: 3, padding: 1}
  - {name: features.4, type: batch_norm}
  - {type: relu}
  - {type: max_pool, kernel: 2, stride: 2}
  - {name: features.7, type: conv, out: 128, kernel: 3, padding: 1}
  - {name: features.8, type: batch_norm}
  - {type: relu}
  - {name: features.10, type: conv, out: 128, kernel: 3, padding: 1}
  - {name: features.11, type: batch_norm}
  - {type: relu}
  - {type: max_pool, kernel: 2, stride: 2}
  - {name: features.14, type: conv, out: 256, kernel: 3, padding: 1}
  - {name: features.15, type: batch_norm}
  - {type: relu}
  - {name: features.17, type: conv, out: 256, kernel: 3, padding: 1}
  - {name: features.18, type: batch_norm}
  - {type: relu}
  - {name: features.20, type: conv, out: 256, kernel: 3, padding: 1}
  - {name: features.21, type: batch_norm}
  - {type: relu}
  - {type: max_pool, kernel: 2, stride: 2}
  - {name: features.24, type: conv, out: 512, kernel: 3, padding: 1}
  - {name: features.25, type: batch_norm}
  - {type: relu}
  - {name: features.27, type: conv, out: 512, kernel: 3, padding: 1}
  - {name: features.28, type: batch_norm}
  - {type: relu}
  - {name: features.30, type: conv, out: 512, kernel: 3, padding: 1}
  - {name: features.31, type: batch_norm}
  - {type: relu}
  - {type: max_pool, kernel: 2, stride: 2}
  - {name: features.34, type: conv, out: 512, kernel: 3, padding: 1}
  - {name: features.35, type: batch_norm}
  - {type: relu}
  - {name: features.37, type: conv, out: 512, kernel: 3, padding: 1}
  - {name: features.38, type: batch_norm}
  - {type: relu}
  - {name: features.40, type: conv, out: 512, kernel: 3, padding: 1}
  - {name: features.41, type: batch_norm}
  - {type: relu}
  - {type: max_pool, kernel: 2, stride: 2}
  - {type: flatten}
  - {name: classifier.0, type: linear, out: 4096}
  - {type: relu}
  - {type: dropout, p: 0.5}
  - {name: classifier.3, type: linear, out: 4096}
  - {type: relu}
  - {type: dropout, p: 0.5}
  - {name: classifier.6, type: linear, out: 1000}
train:
  batch: 256
  epochs: 90
  optimizer: {type: sgd, lr: 0.1, momentum: 0.9, weight_decay: 0.0001}
  schedule: {type: step, every_epochs: 30, gamma: 0.1}
data:
  resize: 256
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  augment: [random_resized_crop, flip]
