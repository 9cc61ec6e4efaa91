"""The tasks that make a dataset. Those that take jobs run on the workers, and only they read documents."""

from typing import Any

from lmcore.cleaning import leaks, merging, parts
from lmcore.dataset import vocabulary
from lmcore.documents import loading
from lmcore.preparation import samples, shards, tables
from lmcore.preparation.build import Build
from lmcore.report.dataset import ReportJob, write_report
from lmcore.sources import fingerprints
from lmcore.storage import integrity
from lmcore.vision import media
from tasks.runtime.artifacts import Artifact
from tasks.runtime.progress import progress_bar
from tasks.runtime.stage import stage, stage_of_jobs


def _report(job: ReportJob) -> None:
    for section in write_report(job):
        Artifact(section.key).show(section)


check_cache = stage_of_jobs("check cache", integrity.sum_files)
check_files = stage_of_jobs("check files", fingerprints.fingerprint_files)
load_documents = stage_of_jobs("load documents", loading.load_unit)
index_evaluation = stage_of_jobs("index evaluation files", leaks.write_index)
filter_documents = stage_of_jobs("filter", parts.filter_part)
sign_documents = stage_of_jobs("sign", parts.sign_part)
select_documents = stage_of_jobs("select documents", merging.write_merge)
build_vocabulary = stage_of_jobs("build vocabulary", vocabulary.build)
tokenize_shard = stage_of_jobs("tokenize", shards.write_shard)
load_samples = stage_of_jobs("load samples", tables.load_table)
decode_media = stage_of_jobs("decode media", media.write_media)
make_vision_inputs = stage_of_jobs("make vision inputs", samples.write_samples)
report_dataset = stage_of_jobs("report", _report)


@stage("publish")
def publish_dataset(build: Build, max_loss: float | None) -> dict[str, Any]:
    return build.publish(max_loss)


@stage("export")
def export_dataset(build: Build) -> dict[str, Any] | None:
    with progress_bar("Export"):
        return build.export()
