"""TRL's side of chat.py. It prints the seconds for preparing and for one epoch, without imports or loading."""

import json
import sys
import tempfile
import time

import datasets
import transformers
import trl

model_name, file, mode = sys.argv[1:]  # mode is prepare, train or packed
model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")  # as TRL loads it
tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
with tempfile.TemporaryDirectory() as folder:
    started = time.perf_counter()
    rows = datasets.load_dataset("json", data_files=file, split="train", cache_dir=folder)
    settings = trl.SFTConfig(
        folder, use_cpu=True, num_train_epochs=1, save_strategy="no", packing=mode == "packed"
    )
    trainer = trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    prepared = time.perf_counter()
    if mode != "prepare":
        trainer.train()
    print(json.dumps({"prepare": prepared - started, "train": time.perf_counter() - prepared}))
