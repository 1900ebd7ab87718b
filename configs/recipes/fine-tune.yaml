# For pretrained weights and a few hundred to a few thousand images of one's own.
train:
  batch: 32
  epochs: 10
  optimizer: {type: adamw, lr: 0.001, weight_decay: 0.01}
  schedule: {type: cosine, warmup_steps: 10}
