"""What a file's name says about its content."""

import os
import re

from lmcore.sources.registry import reader_for_suffix

COMPRESSED_NAME = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


IMAGE_SUFFIXES = _suffixes("jpg jpeg jfif png webp gif bmp tif tiff avif heic ppm pgm jp2")
VIDEO_SUFFIXES = _suffixes("mp4 m4v mov webm mkv avi mpg mpeg flv ogv wmv")
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
ZIP_SUFFIXES, TAR_SUFFIXES = _suffixes("zip"), _suffixes("tar tgz tbz tbz2 txz tzst")
PROSE_SUFFIXES = _suffixes("txt text md markdown mdx rst adoc asciidoc org tex")
CODE_SUFFIXES = _suffixes(
    "py pyi pyx js mjs cjs jsx ts tsx vue svelte css scss less c h cc cpp cxx hpp cu cs java kt scala go rs swift m mm "
    "rb php pl pm lua r jl dart zig hs ml ex exs erl clj el lisp sh bash zsh ps1 bat sql proto tf cmake gradle mk "
    "asm s f90 v sv yaml yml toml ini cfg conf properties xml"
)

PICTURE, SOUND_OR_VIDEO = "a picture", "sound or video"
OTHER_DOCUMENT = "a document that no reader takes; save it as DOCX or PDF"
OTHER_ARCHIVE = "an archive that no reader takes; pack it as .zip or .tar"
DATABASE, BINARY = "a database or an array", "a binary"
# Not .so, .mo or .pt, which also end the Somali, Moldavian and Portuguese side of a parallel corpus.
NOT_TEXT = {
    suffix: kind
    for kind, suffixes in {
        PICTURE: IMAGE_SUFFIXES | _suffixes("ico icns svg psd ai eps"),
        SOUND_OR_VIDEO: VIDEO_SUFFIXES | _suffixes("mp3 wav flac ogg m4a aac opus"),
        OTHER_DOCUMENT: _suffixes("doc odt rtf pages ppt pptx odp numbers mobi"),
        OTHER_ARCHIVE: _suffixes("7z rar iso dmg"),
        DATABASE: _suffixes(
            "sqlite sqlite3 db npy npz orc avro pickle pkl pth ckpt safetensors onnx gguf h5"
        ),
        BINARY: _suffixes("exe dll dylib class jar whl pyc wasm deb rpm msi apk ttf otf woff woff2 eot"),
    }.items()
    for suffix in suffixes
}


def plain_name(name: str) -> str:
    """Return a file's base name in lower case, without a suffix such as .gz."""
    return COMPRESSED_NAME.sub("", name.rpartition("/")[2]).lower()


def suffix_of(name: str) -> str:
    """Return the suffix that tells a file's format. A shard's number or a date is none."""
    suffix = os.path.splitext(plain_name(name))[1]
    return suffix if suffix[1:2].isalpha() or suffix == ".7z" else ""


def is_container(name: str) -> bool:
    """Whether a file is named as an archive or a workbook, which hold files and sheets as a folder would."""
    suffix = suffix_of(name)
    reader = reader_for_suffix(suffix)
    return suffix in ZIP_SUFFIXES or suffix in TAR_SUFFIXES or (reader is not None and reader.name == "excel")


def leads_into_container(path: str) -> bool:
    """Whether a path is like data.zip/train.jsonl."""
    return any(map(is_container, path.partition("?")[0].rpartition("://")[2].split("/")[1:-1]))


def is_named_as_loose(name: str) -> bool:
    """Whether a file's suffix is that of text, code or a document, and not that of records."""
    reader = reader_for_suffix(suffix := suffix_of(name))
    return reader.is_loose if reader else bool(suffix) and not is_container(name)
