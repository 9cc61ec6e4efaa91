"""The demo, whose models are the proof that the whole pipeline learns."""

from lmcore.commands.demo.drawing import draw_table
from lmcore.models.generate import Sampler


def test_the_demo_runs_offline_and_its_models_learn(lmcore, server, tmp_path):
    result = lmcore("demo", "--json", env=server | {"HF_HUB_OFFLINE": "1"})
    assert result["dataset"]["documents"]["kept"] > 500
    assert result["training"]["validation_loss"] < 6  # guessing gives 7.6
    assert len(result["sample"].split()) > 3

    sampler = Sampler(tmp_path / "out/demo/vision", max_tokens=8)
    rows = draw_table(tmp_path / "new.jsonl", pictures=100, clips=40, seed=99)
    pictures, clips = rows[:100], rows[100:]

    def accuracy(kind, asked, shown):
        answers = [sampler.answer(row["prompt"], **{kind: tmp_path / row[kind]}) for row in shown]
        return sum(answer == row["text"] for answer, row in zip(answers, asked, strict=True)) / len(asked)

    found = (
        accuracy("image", pictures, pictures),
        accuracy("image", pictures, pictures[::-1]),
        accuracy("video", clips, clips),
    )
    print("pictures, swapped pictures, clips:", found)
    assert found[0] >= 0.9
    assert found[1] < 0.25  # chance is 1 in 9
    assert found[2] >= 0.9

    first = clips[0]
    said = lmcore(
        "generate", "out/demo/vision", "--video", first["video"], "--prompt", first["prompt"]
    ).stdout
    assert said.strip() == sampler.answer(first["prompt"], video=tmp_path / first["video"])
    assert "<|image_pad|>x4" in lmcore("inspect", "out/demo/vision").stdout
    assert (tmp_path / "out/demo/vision/contact_sheet.png").exists()
