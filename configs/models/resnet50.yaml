# ResNet-50 with torchvision's shapes and parameter names: 25,557,032 parameters.
name: resnet50
input: [3, 224, 224]
layers:
  - {name: conv1, type: conv, out: 64, kernel: 7, stride: 2, padding: 3, bias: false}
  - {name: bn1, type: batch_norm}
  - {type: relu}
  - {name: maxpool, type: max_pool, kernel: 3, stride: 2, padding: 1}

  - {name: layer1.0.conv1, type: conv, out: 64, kernel: 1, bias: false}
  - {name: layer1.0.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer1.0.conv2, type: conv, out: 64, kernel: 3, padding: 1, bias: false}
  - {name: layer1.0.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer1.0.conv3, type: conv, out: 256, kernel: 1, bias: false}
  - {name: layer1.0.bn3, type: batch_norm}
  - {name: layer1.0.downsample.0, type: conv, from: maxpool, out: 256, kernel: 1, bias: false}
  - {name: layer1.0.downsample.1, type: batch_norm}
  - {name: layer1.0.add, type: add, from: [layer1.0.bn3, layer1.0.downsample.1]}
  - {name: layer1.0.relu, type: relu}

  - {name: layer1.1.conv1, type: conv, out: 64, kernel: 1, bias: false}
  - {name: layer1.1.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer1.1.conv2, type: conv, out: 64, kernel: 3, padding: 1, bias: false}
  - {name: layer1.1.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer1.1.conv3, type: conv, out: 256, kernel: 1, bias: false}
  - {name: layer1.1.bn3, type: batch_norm}
  - {name: layer1.1.add, type: add, from: [layer1.1.bn3, layer1.0.relu]}
  - {name: layer1.1.relu, type: relu}

  - {name: layer1.2.conv1, type: conv, out: 64, kernel: 1, bias: false}
  - {name: layer1.2.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer1.2.conv2, type: conv, out: 64, kernel: 3, padding: 1, bias: false}
  - {name: layer1.2.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer1.2.conv3, type: conv, out: 256, kernel: 1, bias: false}
  - {name: layer1.2.bn3, type: batch_norm}
  - {name: layer1.2.add, type: add, from: [layer1.2.bn3, layer1.1.relu]}
  - {name: layer1.2.relu, type: relu}

  - {name: layer2.0.conv1, type: conv, out: 128, kernel: 1, bias: false}
  - {name: layer2.0.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer2.0.conv2, type: conv, out: 128, kernel: 3, stride: 2, padding: 1, bias: false}
  - {name: layer2.0.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer2.0.conv3, type: conv, out: 512, kernel: 1, bias: false}
  - {name: layer2.0.bn3, type: batch_norm}
  - {name: layer2.0.downsample.0, type: conv, from: layer1.2.relu, out: 512, kernel: 1, stride: 2, bias: false}
  - {name: layer2.0.downsample.1, type: batch_norm}
  - {name: layer2.0.add, type: add, from: [layer2.0.bn3, layer2.0.downsample.1]}
  - {name: layer2.0.relu, type: relu}

  - {name: layer2.1.conv1, type: conv, out: 128, kernel: 1, bias: false}
  - {name: layer2.1.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer2.1.conv2, type: conv, out: 128, kernel: 3, padding: 1, bias: false}
  - {name: layer2.1.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer2.1.conv3, type: conv, out: 512, kernel: 1, bias: false}
  - {name: layer2.1.bn3, type: batch_norm}
  - {name: layer2.1.add, type: add, from: [layer2.1.bn3, layer2.0.relu]}
  - {name: layer2.1.relu, type: relu}

  - {name: layer2.2.conv1, type: conv, out: 128, kernel: 1, bias: false}
  - {name: layer2.2.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer2.2.conv2, type: conv, out: 128, kernel: 3, padding: 1, bias: false}
  - {name: layer2.2.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer2.2.conv3, type: conv, out: 512, kernel: 1, bias: false}
  - {name: layer2.2.bn3, type: batch_norm}
  - {name: layer2.2.add, type: add, from: [layer2.2.bn3, layer2.1.relu]}
  - {name: layer2.2.relu, type: relu}

  - {name: layer2.3.conv1, type: conv, out: 128, kernel: 1, bias: false}
  - {name: layer2.3.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer2.3.conv2, type: conv, out: 128, kernel: 3, padding: 1, bias: false}
  - {name: layer2.3.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer2.3.conv3, type: conv, out: 512, kernel: 1, bias: false}
  - {name: layer2.3.bn3, type: batch_norm}
  - {name: layer2.3.add, type: add, from: [layer2.3.bn3, layer2.2.relu]}
  - {name: layer2.3.relu, type: relu}

  - {name: layer3.0.conv1, type: conv, out: 256, kernel: 1, bias: false}
  - {name: layer3.0.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer3.0.conv2, type: conv, out: 256, kernel: 3, stride: 2, padding: 1, bias: false}
  - {name: layer3.0.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer3.0.conv3, type: conv, out: 1024, kernel: 1, bias: false}
  - {name: layer3.0.bn3, type: batch_norm}
  - {name: layer3.0.downsample.0, type: conv, from: layer2.3.relu, out: 1024, kernel: 1, stride: 2, bias: false}
  - {name: layer3.0.downsample.1, type: batch_norm}
  - {name: layer3.0.add, type: add, from: [layer3.0.bn3, layer3.0.downsample.1]}
  - {name: layer3.0.relu, type: relu}

  - {name: layer3.1.conv1, type: conv, out: 256, kernel: 1, bias: false}
  - {name: layer3.1.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer3.1.conv2, type: conv, out: 256, kernel: 3, padding: 1, bias: false}
  - {name: layer3.1.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer3.1.conv3, type: conv, out: 1024, kernel: 1, bias: false}
  - {name: layer3.1.bn3, type: batch_norm}
  - {name: layer3.1.add, type: add, from: [layer3.1.bn3, layer3.0.relu]}
  - {name: layer3.1.relu, type: relu}

  - {name: layer3.2.conv1, type: conv, out: 256, kernel: 1, bias: false}
  - {name: layer3.2.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer3.2.conv2, type: conv, out: 256, kernel: 3, padding: 1, bias: false}
  - {name: layer3.2.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer3.2.conv3, type: conv, out: 1024, kernel: 1, bias: false}
  - {name: layer3.2.bn3, type: batch_norm}
  - {name: layer3.2.add, type: add, from: [layer3.2.bn3, layer3.1.relu]}
  - {name: layer3.2.relu, type: relu}

  - {name: layer3.3.conv1, type: conv, out: 256, kernel: 1, bias: false}
  - {name: layer3.3.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer3.3.conv2, type: conv, out: 256, kernel: 3, padding: 1, bias: false}
  - {name: layer3.3.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer3.3.conv3, type: conv, out: 1024, kernel: 1, bias: false}
  - {name: layer3.3.bn3, type: batch_norm}
  - {name: layer3.3.add, type: add, from: [layer3.3.bn3, layer3.2.relu]}
  - {name: layer3.3.relu, type: relu}

  - {name: layer3.4.conv1, type: conv, out: 256, kernel: 1, bias: false}
  - {name: layer3.4.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer3.4.conv2, type: conv, out: 256, kernel: 3, padding: 1, bias: false}
  - {name: layer3.4.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer3.4.conv3, type: conv, out: 1024, kernel: 1, bias: false}
  - {name: layer3.4.bn3, type: batch_norm}
  - {name: layer3.4.add, type: add, from: [layer3.4.bn3, layer3.3.relu]}
  - {name: layer3.4.relu, type: relu}

  - {name: layer3.5.conv1, type: conv, out: 256, kernel: 1, bias: false}
  - {name: layer3.5.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer3.5.conv2, type: conv, out: 256, kernel: 3, padding: 1, bias: false}
  - {name: layer3.5.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer3.5.conv3, type: conv, out: 1024, kernel: 1, bias: false}
  - {name: layer3.5.bn3, type: batch_norm}
  - {name: layer3.5.add, type: add, from: [layer3.5.bn3, layer3.4.relu]}
  - {name: layer3.5.relu, type: relu}

  - {name: layer4.0.conv1, type: conv, out: 512, kernel: 1, bias: false}
  - {name: layer4.0.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer4.0.conv2, type: conv, out: 512, kernel: 3, stride: 2, padding: 1, bias: false}
  - {name: layer4.0.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer4.0.conv3, type: conv, out: 2048, kernel: 1, bias: false}
  - {name: layer4.0.bn3, type: batch_norm}
  - {name: layer4.0.downsample.0, type: conv, from: layer3.5.relu, out: 2048, kernel: 1, stride: 2, bias: false}
  - {name: layer4.0.downsample.1, type: batch_norm}
  - {name: layer4.0.add, type: add, from: [layer4.0.bn3, layer4.0.downsample.1]}
  - {name: layer4.0.relu, type: relu}

  - {name: layer4.1.conv1, type: conv, out: 512, kernel: 1, bias: false}
  - {name: layer4.1.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer4.1.conv2, type: conv, out: 512, kernel: 3, padding: 1, bias: false}
  - {name: layer4.1.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer4.1.conv3, type: conv, out: 2048, kernel: 1, bias: false}
  - {name: layer4.1.bn3, type: batch_norm}
  - {name: layer4.1.add, type: add, from: [layer4.1.bn3, layer4.0.relu]}
  - {name: layer4.1.relu, type: relu}

  - {name: layer4.2.conv1, type: conv, out: 512, kernel: 1, bias: false}
  - {name: layer4.2.bn1, type: batch_norm}
  - {type: relu}
  - {name: layer4.2.conv2, type: conv, out: 512, kernel: 3, padding: 1, bias: false}
  - {name: layer4.2.bn2, type: batch_norm}
  - {type: relu}
  - {name: layer4.2.conv3, type: conv, out: 2048, kernel: 1, bias: false}
  - {name: layer4.2.bn3, type: batch_norm}
  - {name: layer4.2.add, type: add, from: [layer4.2.bn3, layer4.1.relu]}
  - {name: layer4.2.relu, type: relu}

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
