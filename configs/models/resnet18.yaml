# ResNet-18 with torchvision's shapes and parameter names: 11,689,512 parameters.
name: resnet18
input: [3, 224, 224]
layers:
  - {name: conv1, type: conv, out: 64, kernel: 7, stride: 2, padding: 3, bias: false}
  - {name: bn1, type: batch_norm}
  - {type: relu}
  - {name: maxpool, type: max_pool, kernel: 3, stride: 2, padding: 1}

  - {name: layer1.0.conv1, type: conv, out: 64, kernel: 3, padding: 1, bias: false}
  - {name: layer1.0.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer1.0.conv2, type: conv, out: 64, kernel: 3, padding: 1, bias: false}
  - {name: layer1.0.bn2, type: batch_norm}
  - {name: layer1.0.add, type: add, from: [layer1.0.bn2, maxpool]}
  - {name: layer1.0.relu, type: relu}

  - {name: layer1.1.conv1, type: conv, out: 64, kernel: 3, padding: 1, bias: false}
  - {name: layer1.1.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer1.1.conv2, type: conv, out: 64, kernel: 3, padding: 1, bias: false}
  - {name: layer1.1.bn2, type: batch_norm}
  - {name: layer1.1.add, type: add, from: [layer1.1.bn2, layer1.0.relu]}
  - {name: layer1.1.relu, type: relu}

  - {name: layer2.0.conv1, type: conv, out: 128, kernel: 3, stride: 2, padding: 1, bias: false}
  - {name: layer2.0.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer2.0.conv2, type: conv, out: 128, kernel: 3, padding: 1, bias: false}
  - {name: layer2.0.bn2, type: batch_norm}
  - {name: layer2.0.downsample.0, type: conv, from: layer1.1.relu, out: 128, kernel: 1, stride: 2, bias: false}
  - {name: layer2.0.downsample.1, type: batch_norm}
  - {name: layer2.0.add, type: add, from: [layer2.0.bn2, layer2.0.downsample.1]}
  - {name: layer2.0.relu, type: relu}

  - {name: layer2.1.conv1, type: conv, out: 128, kernel: 3, padding: 1, bias: false}
  - {name: layer2.1.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer2.1.conv2, type: conv, out: 128, kernel: 3, padding: 1, bias: false}
  - {name: layer2.1.bn2, type: batch_norm}
  - {name: layer2.1.add, type: add, from: [layer2.1.bn2, layer2.0.relu]}
  - {name: layer2.1.relu, type: relu}

  - {name: layer3.0.conv1, type: conv, out: 256, kernel: 3, stride: 2, padding: 1, bias: false}
  - {name: layer3.0.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer3.0.conv2, type: conv, out: 256, kernel: 3, padding: 1, bias: false}
  - {name: layer3.0.bn2, type: batch_norm}
  - {name: layer3.0.downsample.0, type: conv, from: layer2.1.relu, out: 256, kernel: 1, stride: 2, bias: false}
  - {name: layer3.0.downsample.1, type: batch_norm}
  - {name: layer3.0.add, type: add, from: [layer3.0.bn2, layer3.0.downsample.1]}
  - {name: layer3.0.relu, type: relu}

  - {name: layer3.1.conv1, type: conv, out: 256, kernel: 3, padding: 1, bias: false}
  - {name: layer3.1.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer3.1.conv2, type: conv, out: 256, kernel: 3, padding: 1, bias: false}
  - {name: layer3.1.bn2, type: batch_norm}
  - {name: layer3.1.add, type: add, from: [layer3.1.bn2, layer3.0.relu]}
  - {name: layer3.1.relu, type: relu}

  - {name: layer4.0.conv1, type: conv, out: 512, kernel: 3, stride: 2, padding: 1, bias: false}
  - {name: layer4.0.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer4.0.conv2, type: conv, out: 512, kernel: 3, padding: 1, bias: false}
  - {name: layer4.0.bn2, type: batch_norm}
  - {name: layer4.0.downsample.0, type: conv, from: layer3.1.relu, out: 512, kernel: 1, stride: 2, bias: false}
  - {name: layer4.0.downsample.1, type: batch_norm}
  - {name: layer4.0.add, type: add, from: [layer4.0.bn2, layer4.0.downsample.1]}
  - {name: layer4.0.relu, type: relu}

  - {name: layer4.1.conv1, type: conv, out: 512, kernel: 3, padding: 1, bias: false}
  - {name: layer4.1.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer4.1.conv2, type: conv, out: 512, kernel: 3, padding: 1, bias: false}
  - {name: layer4.1.bn2, type: batch_norm}
  - {name: layer4.1.add, type: add, from: [layer4.1.bn2, layer4.0.relu]}
  - {name: layer4.1.relu, type: relu}

  - {name: avgpool, type: global_avg_pool}
  - {type: flatten}
  - {name: fc, type: linear, out: 1000}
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
