# GPT-2 with 124 million parameters, under the names and config keys of transformers' GPT2LMHeadModel.
version: 1
name: gpt2
config: {model_type: gpt2, vocab_size: 50257, n_positions: 1024, n_embd: 768, n_layer: 12, n_head: 12, embd_pdrop: 0.1, attn_pdrop: 0.1, resid_pdrop: 0.1}
context: 1024
train:
  batch: 4
  clip_norm: 1
  optimizer: {type: adamw, lr: 3e-4, weight_decay: 0.01}
  schedule: {type: cosine, warmup_steps: 100}
