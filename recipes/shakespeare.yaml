# Shakespeare's plays, one token a character, at the size of nanoGPT's example for CPUs.
# Data: data/tinyshakespeare/input.txt of https://github.com/karpathy/char-rnn (public-domain text).
# Save it as data/shakespeare/input.txt.
output: ../out/shakespeare
sources:
  plays: {path: ../data/shakespeare/input.txt}
split: {validation: 0.1, by: tail}
tokenizer: {type: char}
model: {type: qwen3, hidden_size: 128, num_hidden_layers: 4, num_attention_heads: 4, intermediate_size: 336}
optimizer: {type: muon, lr: 4e-3, weight_decay: 0.1}
scheduler: {type: wsd, warmup_steps: 40}
train: {steps: 2000, seq_length: 64, batch_size: 12, eval_every: 500}

profiles:
  dev:
    train: {steps: 400}
