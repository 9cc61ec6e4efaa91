import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import sentences, write_jsonl, write_recipe

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_a_recipe(lmcore, tmp_path, kind):
    if kind == "wheel":
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
        )
    package = next(tmp_path.glob("*.whl")) if kind == "wheel" else f"git+file://{ROOT}"
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", package], check=True
    )
    # It borrows this environment's dependencies, but not its link to the checkout.
    (site,) = (tmp_path / "venv/lib").glob("python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = subprocess.check_output(
        [python, "-c", "import lmcore; print(lmcore.__file__)"], cwd=tmp_path, text=True
    )
    assert where.startswith(str(site))

    write_jsonl(tmp_path / "data/a.jsonl", sentences(20))
    result = lmcore("prepare", write_recipe(tmp_path), "--json", command=tmp_path / "venv/bin/lmcore")
    assert result["dataset"]["documents"]["kept"] == 20
