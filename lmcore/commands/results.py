"""What `prepare`, `train` and `run` return, and print with --json."""

from pydantic import Field, SerializeAsAny

from lmcore.dataset.dataset import Dataset
from lmcore.dataset.manifest import Vocabulary
from lmcore.dataset.summary import summarize
from lmcore.export.writing import ExportResult
from lmcore.preparation.changes import FileCounts
from lmcore.preparation.publishing import UsedDataset
from lmcore.runs.results import TrainingResult
from lmcore.storage.opening import open_store
from lmcore.storage.store import Stored


class VocabularyResult(Stored):
    path: str
    vocab_size: int
    end_of_text: int


class Result(Stored):
    dataset: SerializeAsAny[UsedDataset] | None = None
    vocabulary: VocabularyResult | None = Field(None, exclude_if=lambda vocabulary: not vocabulary)
    export: ExportResult | None = None
    training: TrainingResult | None = None

    def with_training(self, training: TrainingResult) -> "Result":
        return self.model_copy(update={"training": training})


def vocabulary_result(output: str, vocabulary: Vocabulary) -> Result:
    """Return the result of `prepare --until vocab`."""
    path = open_store(output).path(vocabulary.folder)
    return Result(
        vocabulary=VocabularyResult(path=path, vocab_size=vocabulary.size, end_of_text=vocabulary.end_of_text)
    )


def training_result(output: str, training: TrainingResult) -> Result:
    """Return the result of `train`, with the counts of the version that it trained on."""
    manifest = Dataset.open(output, training.dataset).manifest
    files = FileCounts(processed=0, reused=manifest.input_files)
    return Result(dataset=UsedDataset(**dict(summarize(manifest)), files=files), training=training)
