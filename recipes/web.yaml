# English web text with a byte-level BPE.
# Data: any .json.gz files of C4's English part, https://huggingface.co/datasets/allenai/c4 (ODC-By; the
# pages keep their own copyright). Save them under data/web.
output: ../out/web
sources:
  web: {path: ../data/web}
tokenizer: {type: bpe, vocab_size: 32768}
optimizer: {lr: 2e-3}

profiles:
  dev:  # a small vocabulary and a short run
    tokenizer: {vocab_size: 4096, sample_bytes: 4000000}
    train: {steps: 100}
  prod:  # GPT-2's size, for a GPU
    split: {validation: 0.001}
    model: {hidden_size: 768, num_hidden_layers: 12, intermediate_size: 2048}
    optimizer: {lr: 6e-4, weight_decay: 0.1}
    train: {steps: 20000, seq_length: 1024, batch_size: 128}
