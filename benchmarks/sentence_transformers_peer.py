"""sentence-transformers' side of embeddings.py. Each mode prints its figures as a line of JSON."""

import json
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from tokenizers.processors import TemplateProcessing


def rows_of(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def last_token_model(base, max_length, ends_texts):
    transformer = modules.Transformer(base, max_seq_length=max_length, model_kwargs={"dtype": "float32"})
    tokenizer = transformer.tokenizer
    tokenizer.pad_token = end = "<|endoftext|>"
    if ends_texts:  # as lmcore trains, and as last-token models usually are
        special = [(end, tokenizer.convert_tokens_to_ids(end))]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"$A {end}", special_tokens=special)
    pooling = modules.Pooling(transformer.get_embedding_dimension(), "lasttoken")
    return SentenceTransformer(modules=[transformer, pooling, modules.Normalize()], device="cpu")


def ndcg(model, file):
    rows = rows_of(file)
    relevant = {}
    for row in rows:
        relevant.setdefault(row["query"], set()).add(row["positive"])
    queries, corpus = ({row[side]: row[side] for row in rows} for side in ("query", "positive"))
    return evaluation.InformationRetrievalEvaluator(queries, corpus, relevant)(model)["cosine_ndcg@10"]


def train(base, folder, settings):
    import datasets
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments

    settings = json.loads(settings)
    model = last_token_model(base, settings.pop("max_length"), ends_texts=True)
    before = ndcg(model, f"{folder}/test.jsonl")  # as lmcore scores its start
    with tempfile.TemporaryDirectory() as output:
        arguments = SentenceTransformerTrainingArguments(
            output, use_cpu=True, warmup_steps=0.1, batch_sampler="no_duplicates", **settings
        )
        pairs = datasets.Dataset.from_list(rows_of(f"{folder}/train.jsonl"))
        loss = losses.MultipleNegativesRankingLoss(model)
        trainer = SentenceTransformerTrainer(model, arguments, pairs, loss=loss)
        started = time.perf_counter()
        trainer.train()
        steps = time.perf_counter() - started
    return {"steps": steps, "before": before, "ndcg": ndcg(model, f"{folder}/test.jsonl")}


def score(folder, file):
    return {"ndcg": ndcg(SentenceTransformer(folder, device="cpu"), file)}


def encode(base, file, to):
    model = last_token_model(base, 1024, ends_texts=False)
    texts = [row["text"] for row in rows_of(file)]
    started = time.perf_counter()
    vectors = model.encode(texts)
    seconds = time.perf_counter() - started
    pq.write_table(
        pa.table({"embedding": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])}), to
    )
    return {"encode": seconds}


if __name__ == "__main__":
    print(json.dumps({"train": train, "score": score, "encode": encode}[sys.argv[1]](*sys.argv[2:])))
