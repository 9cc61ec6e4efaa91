"""`lmcore prepare` on 1,000 twelve-megapixel JPEGs, against transformers' image processor on one core."""

import os
import time
from pathlib import Path

import transformers
from PIL import Image

from harness import Bench, header, row

PICTURES, REFERENCE_PICTURES, SCENES = 1000, 60, 8


def photos(bench: Bench) -> Path:
    """Real photographs, enlarged. A different comment in each file keeps them from being stored once."""
    if not (bench.work / "photos").exists():
        with bench.making("photos") as folder:
            source = Image.open(bench.shared / "data/media/images/Landscape_1.jpg")
            for scene in range(SCENES):
                box = (20 * scene, 0, 20 * scene + 1600, 1200)
                source.resize((4000, 3000), box=box).save(
                    folder / "scene", "JPEG", quality=90, comment="0000"
                )
                content = (folder / "scene").read_bytes()
                for number in range(scene, PICTURES, SCENES):
                    comment = b"\xff\xfe\x00\x06%04d"
                    (folder / f"{number:04}.jpg").write_bytes(
                        content.replace(comment % 0, comment % number, 1)
                    )
            (folder / "scene").unlink()
    return bench.work / "photos"


def main() -> None:
    bench = Bench(__doc__)
    folder, qwen = photos(bench), bench.shared / "tokenizers/qwen3-vl"
    processor = transformers.AutoImageProcessor.from_pretrained(
        qwen, size={"shortest_edge": 65536, "longest_edge": 768 * 768}
    )

    def reference() -> tuple[float, float]:
        started = time.perf_counter()
        paths = sorted(folder.iterdir())[: REFERENCE_PICTURES // 2]
        sizes = [processor(Image.open(path), return_tensors="np")["pixel_values"].nbytes for path in paths]
        return time.perf_counter() - started, sum(sizes) / len(sizes)

    os.sync()  # or making the photographs would still be writing to the disk
    with bench.server() as running:
        before, size = reference()
        ours = bench.prepare(
            {"vision": {"path": folder}, "tokenizer": {"type": "pretrained", "path": qwen}}, running
        )
    rate = REFERENCE_PICTURES / (before + reference()[0])
    assert ours.dataset["vision"]["samples"] == PICTURES
    stored = sum(file.stat().st_size for file in (bench.work / "out/dataset").rglob("*.parquet")) / PICTURES
    per_core = PICTURES / ours.seconds / bench.cores
    header("", "Pictures a second a core", "Times the reference", "MB a picture", "Peak MB")
    row("transformers", f"{rate:.2f}", "1.00", f"{size / 1e6:.2f}", "")
    row(
        f"lmcore prepare, {bench.cores} cores",
        f"{per_core:.2f}",
        f"{per_core / rate:.2f}",
        f"{stored / 1e6:.2f}",
        ours.peak_bytes // 10**6,
    )


if __name__ == "__main__":
    main()
