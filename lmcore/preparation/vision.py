"""The vision stages of a build: tables, then media, then samples."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from lmcore.base.errors import InputError, quoted_names
from lmcore.base.hashing import digest
from lmcore.base.redaction import public_url
from lmcore.chat.keys import LOSS_FLAGS
from lmcore.chat.names import shown
from lmcore.chat.rows import names_for
from lmcore.chat.turns import COLUMNS
from lmcore.dataset.manifest import VisionEntry, Vocabulary
from lmcore.preparation.samples import Resolved, SampleJob, SampleSelection, SampleShard, media_set
from lmcore.preparation.tables import TABLE_VERSION, LoadedTable, MediaRef, TableJob, as_planned
from lmcore.recipe import Recipe
from lmcore.sources.files import InputFile, Listing, shown_location
from lmcore.sources.fingerprints import FingerprintJob, Fingerprints
from lmcore.sources.readers import fault
from lmcore.sources.readers.fields import fold
from lmcore.sources.units import READER_VERSION, grouped
from lmcore.storage.integrity import Integrity
from lmcore.storage.store import Store, StoredFile
from lmcore.vision.locating import NoFileError, locate, sort_files
from lmcore.vision.media import MediaItem, MediaJob, MediaShard
from lmcore.vision.splits import assign_splits

# Names for the fingerprints, which no source can have by accident.
TABLES, MEDIA = "\0tables", "\0media"
LOOSE_FILES_A_JOB, CLIPS_A_JOB = 1024, 4
PICTURES_A_JOB = ((64 << 10, 256), (1 << 20, 64), (float("inf"), 16))  # on average, for files under each size
Identity = tuple[str, str, int]  # of decoded media: kind, checksum, room


class VisionStages:
    """With no `vision` in the recipe, every stage is empty."""

    def __init__(
        self, recipe: Recipe, store: Store, listing: Listing, fingerprints: Fingerprints, integrity: Integrity
    ) -> None:
        self.settings, self.validation = recipe.vision, recipe.split.validation
        self.skip = recipe.bad_records == "skip"
        self.store, self.listing, self.fingerprints, self.integrity = store, listing, fingerprints, integrity
        self.sorted = sort_files(listing)
        self.loaded: dict[str, LoadedTable] = {}
        self.media: dict[str, MediaShard] = {}
        self.shards: dict[str, SampleShard] = {}
        self.redone: set[str] = set()  # the locations of the tables and captions on which any work was done
        self._decoded: set[str] = set()  # checksums
        self._sample_jobs: list[SampleJob] = []

    @property
    def text_files(self) -> list[InputFile]:
        return [*self.sorted.tables, *dict.fromkeys(caption for _, caption in self.sorted.loose if caption)]

    def fingerprint_jobs(self) -> list[FingerprintJob]:
        return self.fingerprints.jobs(TABLES, self.text_files, None)

    @cached_property
    def tables(self) -> list[TableJob]:
        if not (settings := self.settings):
            return []
        reading = settings.model_dump(
            exclude={"path", "root", "fps", "groups", "timestamps", "append_end_of_text"}
        )

        def checksum(file: InputFile | None) -> str | None:
            return self.fingerprints.of(TABLES, file)[0] if file else None

        jobs = [
            TableJob(
                self.store,
                digest(READER_VERSION, TABLE_VERSION, reading, table.name, checksum(table)),
                settings,
                self.skip,
                table,
            )
            for table in self.sorted.tables
        ]
        for pairs in grouped(self.sorted.loose, lambda pair: (pair[0].name, LOOSE_FILES_A_JOB)):
            key = digest(
                READER_VERSION,
                TABLE_VERSION,
                reading,
                [(media.name, checksum(caption)) for media, caption in pairs],
            )
            jobs.append(TableJob(self.store, key, settings, self.skip, None, pairs))
        return jobs

    def table_jobs(self) -> list[TableJob]:
        records = self.integrity.reusable((job.record_name for job in self.tables), LoadedTable)
        for job, cached in zip(self.tables, records, strict=True):
            if cached and (self.skip or not cached.broken):
                self.loaded[job.key] = cached
        return [job for job in self.tables if job.key not in self.loaded]

    def add_table(self, job: TableJob, loaded: LoadedTable) -> None:
        self.loaded[job.key] = loaded
        self.redone.update(file.location for file in job.files)
        self.integrity.trust(loaded.files)

    def look_ahead(self, unread: list[TableJob]) -> None:
        """For a plan: take tables that are not loaded as naming nothing, and loose media as naming themselves."""
        for job in unread:
            self.loaded[job.key] = as_planned(job)

    def cache_keys(self) -> list[str]:
        return [job.key for job in self.tables] + [job.key for job in self._media_jobs] + list(self.shards)

    def _named(self) -> Iterator[tuple[TableJob, MediaRef, int]]:
        for job in self.tables:
            for part in self.loaded[job.key].parts:
                yield from ((job, ref, line) for ref, line in part.media)

    @cached_property
    def _located(self) -> dict[tuple[str, str], InputFile | str]:
        """By table and path: the file, or why there is none. Needs every table loaded."""
        located: dict[tuple[str, str], InputFile | str] = {
            (job.key, media.name.strip()): media for job in self.tables for media, _ in job.loose
        }
        for job, ref, line in self._named():
            if job.table and not ref.stored and (job.key, ref.name) not in located:
                try:
                    located[job.key, ref.name] = locate(ref.name, job.table, job.settings.root)
                except NoFileError as error:
                    if not self.skip:
                        looked_in = " and ".join(error.folders)
                        raise fault(job.table, line, f"{error.reason}. Looked in {looked_in}") from None
                    located[job.key, ref.name] = error.reason
        return located

    @cached_property
    def media_files(self) -> list[InputFile]:
        return list(dict.fromkeys(file for file in self._located.values() if isinstance(file, InputFile)))

    def media_fingerprint_jobs(self) -> list[FingerprintJob]:
        return self.fingerprints.jobs(MEDIA, self.media_files, None)

    def _item(self, job: TableJob, ref: MediaRef, line: int) -> MediaItem | str:
        table = f"{job.table.location}, line {line}" if job.table else ""
        if ref.stored:
            pack = self.loaded[job.key].pack
            assert pack and job.table
            name = f"{job.table.name}, row {line:09d}"
            return MediaItem(ref.kind, ref.name, ref.room, name, table, None, (pack.path, *ref.stored))
        file = self._located[job.key, ref.name]
        if isinstance(file, str):
            return file
        named_at = f"{table}: {shown(ref.name)}" if table else file.location
        return MediaItem(
            ref.kind, self.fingerprints.of(MEDIA, file)[0], ref.room, ref.name, named_at, file, None
        )

    @cached_property
    def _media_jobs(self) -> list[MediaJob]:
        """Needs every media file's fingerprint. Copies are decoded once, under their first name."""
        if not self.settings:
            return []
        items = [item for named in self._named() if isinstance(item := self._item(*named), MediaItem)]
        unique: dict[Identity, MediaItem] = {}
        for item in sorted(items, key=lambda item: (item.name, item.checksum, item.room)):
            unique.setdefault((item.kind, item.checksum, item.room), item)

        def boundary(item: MediaItem) -> tuple[str, int]:
            pictures = next(count for size, count in PICTURES_A_JOB if item.size < size)
            return item.name, pictures if item.kind == "image" else CLIPS_A_JOB

        return [
            MediaJob(self.store, group, self.settings, self.skip)
            for kind in ("image", "video")
            for group in grouped([item for item in unique.values() if item.kind == kind], boundary)
        ]

    def media_jobs(self) -> list[MediaJob]:
        records = self.store.load_records((job.record_name for job in self._media_jobs), MediaShard)
        for job, cached in zip(self._media_jobs, records, strict=True):
            whole = cached and (self.skip or not any(isinstance(item, str) for item in cached.items))
            if cached and whole and self.integrity.intact(cached.file):
                self.media[job.key] = cached
        return [job for job in self._media_jobs if job.key not in self.media]

    def add_media(self, job: MediaJob, shard: MediaShard) -> None:
        self.media[job.key] = shard
        self._decoded.update(item.checksum for item in job.items)
        self.integrity.trust([shard.file])

    def media_shards(self) -> dict[str, StoredFile]:
        """By their paths in a version."""
        return {f"media/{job.key}.parquet": self.media[job.key].file for job in self._media_jobs}

    @cached_property
    def selections(self) -> list[SampleSelection]:
        """Needs all media decoded."""
        decoded: dict[Identity, Resolved | str] = {}
        for media_job in self._media_jobs:
            for item, at in zip(media_job.items, self.media[media_job.key].items, strict=True):
                decoded[item.kind, item.checksum, item.room] = (
                    f"{shown(item.name)}: {at}"
                    if isinstance(at, str)
                    else Resolved(
                        at.source_hash,
                        at.pixel_hash,
                        int(item.checksum[:16], 16),
                        at.shape,
                        f"media/{media_job.key}.parquet",
                        at.row_group,
                        at.row,
                    )
                )

        def resolve(item: MediaItem | str) -> Resolved | str:
            return item if isinstance(item, str) else decoded[item.kind, item.checksum, item.room]

        parts = [(job, part) for job in self.tables for part in self.loaded[job.key].parts]
        media = [[resolve(self._item(job, *named)) for named in part.media] for job, part in parts]
        sets = [
            {numbers: media_set(resolved, numbers) for numbers in part.media_sets}
            for (_, part), resolved in zip(parts, media, strict=True)
        ]
        # Over all parts at once, since samples anywhere may share a picture.
        splits = assign_splits({one for own in sets for one in own.values() if one}, self.validation)
        return [
            SampleSelection(
                job.label,
                job.table,
                part,
                resolved,
                {numbers: splits[one] if one else None for numbers, one in own.items()},
                self.validation,
            )
            for (job, part), resolved, own in zip(parts, media, sets, strict=True)
        ]

    def selections_without(self, answers: frozenset[int]) -> list[SampleSelection]:
        return [replace(one, held_out_answers=answers) for one in self.selections]

    def sample_jobs(self, vocabulary: Vocabulary, held_out_answers: frozenset[int]) -> list[SampleJob]:
        if not self.settings:
            return []
        self._sample_jobs = [
            SampleJob(self.store, one, vocabulary, self.settings, self.skip)
            for one in self.selections_without(held_out_answers)
        ]
        records = self.store.load_records((job.record_name for job in self._sample_jobs), SampleShard)
        for job, cached in zip(self._sample_jobs, records, strict=True):
            if (
                cached
                and (self.skip or not cached.broken)
                and all(map(self.integrity.intact, cached.all_files))
            ):
                self.shards[job.key] = cached
        return [job for job in self._sample_jobs if job.key not in self.shards]

    def add_samples(self, job: SampleJob, shard: SampleShard) -> None:
        self.shards[job.key] = shard
        self.redone.update([job.selection.table.location] if job.selection.table else [])
        self.integrity.trust(shard.all_files)

    def ordered_shards(self) -> list[SampleShard]:
        return [self.shards[job.key] for job in self._sample_jobs]

    def _steps(self) -> list[LoadedTable | SampleShard]:
        return [*(self.loaded[job.key] for job in self.tables), *self.ordered_shards()]

    def set_aside(self) -> list[StoredFile]:
        return [step.broken_file for step in self._steps() if step.broken_file]

    def files_redone(self) -> int:
        return len(self.redone) + sum(
            self.fingerprints.of(MEDIA, file)[0] in self._decoded for file in self.media_files
        )

    def short_name(self, file: InputFile) -> str:
        """A media file from a table is named by its whole path, which would change if the folder moved."""
        first = self.listing.files[0]
        return file.name.removeprefix(public_url(first.location).removesuffix(first.name))

    def unused_columns(self) -> list[str]:
        used = (
            {
                fold(name.partition(".")[0])
                for role in COLUMNS
                for name in names_for(role, self.settings.columns)
            }
            | LOSS_FLAGS
            if self.settings
            else ()
        )
        found = dict.fromkeys(column for job in self.tables for column in self.loaded[job.key].columns)
        keys = dict.fromkeys(key for job in self.tables for key in self.loaded[job.key].unused_keys)
        return [column for column in found if fold(column) not in used] + list(keys)

    def passed_over(self) -> list[str]:
        used = {file.stamp for file in self.media_files}
        unused = [file.location for file in self.sorted.unused if file.stamp not in used]
        return self.listing.passed_over + list(map(shown_location, unused))

    def account(self) -> VisionEntry | None:
        if not self.settings:
            return None
        tables = [self.loaded[job.key] for job in self.tables]
        dropped = {
            "bad_record": sum(step.broken for step in self._steps()),
            "empty": sum(t.empty for t in tables),
            "held_out": sum(shard.held_out for shard in self.ordered_shards()),
        }
        kept = sum(file.rows for shard in self.ordered_shards() for file in shard.files)
        if not kept:
            first = next(
                (f" The first fault: {step.first_fault}" for step in self._steps() if step.first_fault), ""
            )
            raise InputError(f"vision.path gives no usable sample.{first}")
        columns = list(dict.fromkeys(column for table in tables for column in table.columns))
        if not self._media_jobs:
            raise InputError(
                f"No sample in vision.path has a picture or a clip. Columns found: {quoted_names(columns)}. "
                "Name the right one in vision.columns."
            )
        return VisionEntry(
            read=sum(t.broken + t.empty + sum(part.samples for part in t.parts) for t in tables),
            kept=kept,
            dropped={reason: count for reason, count in dropped.items() if count},
            files=len(self.text_files) + len(self.media_files),
            columns=columns,
            settings=self.settings.for_encoder(),
        )
