# ViT-B/16, under the names of torchvision's, so that its weights load.
version: 1
name: vit_b_16
config: {model_type: vit, image_size: 224, patch_size: 16, hidden_size: 768, intermediate_size: 3072, num_hidden_layers: 12, num_attention_heads: 12, layer_norm_eps: 1e-6}
names: torchvision
classes: 1000
train:
  batch: 32
  epochs: 90
  clip_norm: 1
  optimizer: {type: adamw, lr: 3e-4, weight_decay: 0.05}
  schedule: {type: cosine, warmup_steps: 500}
data: {resize: 256, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225], augment: [random_resized_crop, flip]}
