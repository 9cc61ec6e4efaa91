"""The tasks that make a dataset."""

from collections import UserList
from typing import Any

from lmcore.build.build import Build
from lmcore.dataset import shards
from lmcore.dataset.manifest import Vocabulary
from lmcore.documents import fingerprints, loading
from lmcore.documents.cleaning import parts
from lmcore.report.dataset import dataset_sections
from lmcore.report.page import update_page
from lmcore.tokenizer import vocabulary
from lmcore.vision import media, samples, tables
from tasks.artifacts import Artifact
from tasks.progress import progress_bar
from tasks.stage import stage


@stage("check files")
def check_files(job: fingerprints.FingerprintJob) -> UserList[fingerprints.Fingerprint]:
    return UserList(fingerprints.fingerprint_files(job))  # Prefect would walk through a plain list


@stage("load documents")
def load_documents(job: loading.LoadJob) -> loading.LoadedUnit:
    return loading.load_unit(job)


@stage("filter")
def filter_documents(job: parts.FilterJob) -> parts.Filtered:
    return parts.filter_part(job)


@stage("sign")
def sign_documents(job: parts.SignJob) -> parts.Signed:
    return parts.sign_part(job)


@stage("select documents")
def select_documents(build: Build) -> None:
    with progress_bar("Select documents"):
        build.text.settle_selections()


@stage("build vocabulary")
def build_vocabulary(job: vocabulary.VocabularyJob) -> Vocabulary:
    return vocabulary.build(job)


@stage("tokenize")
def tokenize_shard(job: shards.ShardJob) -> shards.Shard:
    return shards.write_shard(job)


@stage("load samples")
def load_samples(job: tables.TableJob) -> tables.LoadedTable:
    return tables.load_table(job)


@stage("decode media")
def decode_media(job: media.MediaJob) -> media.MediaShard:
    return media.write_media(job)


@stage("make vision inputs")
def make_vision_inputs(job: samples.SampleJob) -> samples.SampleShard:
    return samples.write_samples(job)


@stage("publish")
def publish_dataset(build: Build, max_loss: float | None) -> dict[str, Any]:
    summary = build.publish(max_loss)
    sections = dataset_sections(build, summary)
    for section in sections:
        Artifact(section.key).show(section)
    update_page(build.store, build.recipe.file.stem, "dataset", sections)
    return summary


@stage("export")
def export_dataset(build: Build) -> dict[str, Any] | None:
    with progress_bar("Export"):
        return build.export()
