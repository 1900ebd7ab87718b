# A GPT-2 of 0.8 million parameters whose tokens are bytes, so it trains on any text file, in minutes on a CPU.
version: 1
name: gpt-small
config: {model_type: gpt2, vocab_size: 256, n_positions: 256, n_embd: 128, n_layer: 4, n_head: 4, embd_pdrop: 0, attn_pdrop: 0, resid_pdrop: 0, bos_token_id: 0, eos_token_id: 0}
context: 128
train:
  batch: 16
  epochs: 3
  clip_norm: 1
  optimizer: {type: adamw, lr: 2e-3, weight_decay: 0.01}
  schedule: {type: cosine, warmup_steps: 20}
