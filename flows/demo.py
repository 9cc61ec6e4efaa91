"""`lmcore demo`: the whole pipeline on data that needs no download."""

from pathlib import Path
from typing import Any

from flows.running import connected
from flows.summary import describe_result, short_path
from lmcore.demo import PROMPT, write_demo


def run_demo(folder: Path) -> tuple[dict[str, Any], str]:
    recipe = write_demo(folder.absolute())
    with connected() as flows:
        result = flows.pipeline(str(recipe))
    from lmcore.training.generate import generate

    sample = PROMPT + generate(result["training"]["model"], PROMPT, max_tokens=60, seed=0)
    text = (
        f"{describe_result(result)}\n\nSample: {sample}\n\n"
        f"The results are in {short_path(str(recipe.parent))}. Edit {short_path(str(recipe))} and "
        "`lmcore run` it to see that only what changed is redone."
    )
    return result | {"sample": sample}, text
