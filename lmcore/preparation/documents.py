"""The stage that reads every source's records into cached parts: documents for text, and samples for vision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lmcore.base.errors import InputError, quoted_names
from lmcore.chat.messages import USUAL_COLUMNS
from lmcore.documents.kept_fields import FieldType, column_name, common_types
from lmcore.documents.loading import LoadedUnit, LoadJob
from lmcore.documents.rereading import is_quick_to_read, with_input_text
from lmcore.preparation.build import Build
from lmcore.preparation.files import Files
from lmcore.preparation.one_pass import LoadAndTokenizeJob, tokenizing_at_once
from lmcore.preparation.pair_tables import pair_jobs
from lmcore.preparation.tables import table_jobs
from lmcore.sources.readers import never_found
from lmcore.sources.settings import Source
from lmcore.sources.units import Unit, plan_units


class Loaded(NamedTuple):
    unit: Unit
    result: LoadedUnit


@dataclass(frozen=True)
class Documents:
    files: Files
    units: Sequence[Loaded]  # in the dataset's order

    def of(self, source: str) -> list[LoadedUnit]:
        return [result for unit, result in self.units if unit.source == source]

    @cached_property
    def kept_fields(self) -> dict[str, FieldType]:
        return common_types(field for _, result in self.units for field in result.kept_fields)


def load_documents(build: Build, files: Files, will_tokenize: bool = True) -> Documents:
    recipe = build.recipe
    text_jobs: list[LoadJob] = []
    sample_jobs: list[LoadJob] = []
    for name, source in recipe.all_sources.items():
        if recipe.has_pairs:
            sample_jobs += pair_jobs(recipe, name, files)
        elif isinstance(source, Source):
            units = plan_units(
                name, files.listings[name].files, recipe.request_for(name), files.fingerprints[name]
            )
            text_jobs += [_text_job(build, source, unit, will_tokenize) for unit in units]
        else:
            sample_jobs += table_jobs(recipe, source, files)
    results = build.cache.results(sample_jobs)
    for kind in (LoadJob, LoadAndTokenizeJob):
        results |= build.cache.results([job for job in text_jobs if type(job) is kind])
    loaded = [
        Loaded(job.unit, with_input_text(job, results[job.key]))
        for job in text_jobs + sample_jobs
        if job.key in results
    ]
    documents = Documents(files, loaded)
    if not build.dry_run:
        for name, source in recipe.sources.items():
            _check_readable(name, documents.of(name))
            _check_kept_fields(name, source.keep, documents.of(name))
            if source.kind == "chat":
                _check_chat_columns(name, source.columns, documents.of(name))
    return documents


def _text_job(build: Build, source: Source, unit: Unit, will_tokenize: bool) -> LoadJob:
    recipe = build.recipe
    reading = unit, build.skip_bad_records, recipe.clean.masks, recipe.extraction_processes
    if source.kind != "text" or recipe.clean.needs_stored_text or not is_quick_to_read(unit):
        return LoadJob(*reading)
    if will_tokenize and (tokenizing := tokenizing_at_once(build, source, unit)):
        return LoadAndTokenizeJob(*reading, tokenizing, stores_text=False)
    return LoadJob(*reading, stores_text=False)


def _check_readable(source: str, units: Sequence[LoadedUnit]) -> None:
    errors = [unit.set_aside.first_error for unit in units if unit.set_aside.count]
    if errors and not any(unit.parts for unit in units):
        raise InputError(f"Every record of the source {source!r} is broken. The first: {errors[0]}")
    if reason := never_found([fields for unit in units for fields in unit.absent.values()]):
        raise InputError(f"In the source {source!r}, {reason}.")


def _check_chat_columns(source: str, columns: Mapping[str, str], units: Sequence[LoadedUnit]) -> None:
    found = {name for unit in units for name in unit.chat_columns}
    for part, name in columns.items():
        if name not in found and name not in USUAL_COLUMNS[part]:
            raise InputError(
                f"sources.{source}.columns.{part}: no record has the field {name!r}. Check its name."
            )


def _check_kept_fields(source: str, keep: Sequence[str], units: Sequence[LoadedUnit]) -> None:
    found = {field for unit in units for field, _ in unit.kept_fields}
    if missing := [field for field in keep if column_name(field) not in found]:
        raise InputError(
            f"sources.{source}.keep: no record has the field {quoted_names(missing)}. Check its name; a nested one is "
            "written as metadata.author."
        )
