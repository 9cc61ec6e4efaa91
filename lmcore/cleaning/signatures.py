"""Each part's MinHash signatures, cached so that a new file costs only its own."""

from lmcore.base.arrays import as_array
from lmcore.base.hashing import digest
from lmcore.cleaning.minhash import signatures
from lmcore.documents.parts import PartJob, read_part
from lmcore.storage.jobs import JobResult
from lmcore.storage.store import Store, StoredFile

SIGNATURE_VERSION = 2  # raise it when the same documents would give other signatures


class Signatures(JobResult):
    file: StoredFile

    @property
    def files(self) -> list[StoredFile]:
        return [self.file]


class MinHashJob(PartJob[Signatures]):
    name, folder, result_type = "minhash", "clean", Signatures

    @property
    def key(self) -> str:
        return digest("signatures", SIGNATURE_VERSION, self.part.content)

    def run(self, store: Store) -> Signatures:
        with store.create(self.file(".pack")) as file:
            for batch in read_part(store, self.part, ["text", "text_hash"]):
                file.write(signatures(as_array(batch["text"]), batch["text_hash"].to_numpy()).data)
        return Signatures(file=store.describe(self.file(".pack")))
