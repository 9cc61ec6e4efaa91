# Classical Chinese poems, one token a character.
# Data: the CSV files of https://github.com/Werneror/Poetry (MIT licence, 853,385 poems).
#   git clone --depth 1 https://github.com/Werneror/Poetry data/poetry
output: ../out/poetry
sources:
  poems:
    path: ../data/poetry/*.csv
    text: 内容
tokenizer: {type: char}
optimizer: {lr: 2e-3}
train: {steps: 1500, seq_length: 128, batch_size: 16}

profiles:
  dev:  # one dynasty, in under a minute
    sources:
      poems: {path: ../data/poetry/魏晋.csv}
    train: {steps: 100}
  prod:  # for a GPU
    model: {hidden_size: 512, num_hidden_layers: 8}
    optimizer: {lr: 1e-3, weight_decay: 0.1}
    train: {steps: 20000, seq_length: 256, batch_size: 64}
