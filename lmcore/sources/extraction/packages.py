"""Opening the zip files of XML that Word documents, workbooks and EPUB books are."""

import io
import zipfile

from lxml import etree

from lmcore.sources.extraction.failures import LOCKED, MAX_FILE_BYTES, OVERSIZE, Damaged, NoText

OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # starts .doc and .xls files, and newer ones that have a password


def check_not_locked(content: bytes) -> None:
    if content.startswith(OLD_OFFICE) and "EncryptedPackage".encode("utf-16le") in content:
        raise NoText(LOCKED)


class Package:
    def __init__(self, content: bytes) -> None:
        check_not_locked(content)
        if content.startswith(OLD_OFFICE):
            raise Damaged("it is in Word's old .doc format. Save it as .docx")
        self._zip = zipfile.ZipFile(io.BytesIO(content))
        self.names = set(self._zip.namelist())
        self._unpacked = 0

    def read(self, name: str) -> bytes:
        self._unpacked += self._zip.getinfo(name).file_size
        if self._unpacked > MAX_FILE_BYTES:
            raise NoText(OVERSIZE)
        return self._zip.read(name)

    def xml(self, name: str) -> etree._Element:
        """Parse a part, or return an empty element if there is none."""
        if name not in self.names:
            return etree.Element("none")
        parser = etree.XMLParser(
            resolve_entities=False, remove_comments=True, remove_pis=True, huge_tree=True
        )
        return etree.fromstring(self.read(name), parser)
