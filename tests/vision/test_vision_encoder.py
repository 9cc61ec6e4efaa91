"""transformers' Qwen3-VL processor is the judge."""

import io
import json
import tracemalloc

import av
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as resize_clip
from transformers.video_utils import VideoMetadata

from lmcore import load_tokenizer
from lmcore.base.errors import InputError
from lmcore.tokenizer.chars import char_tokenizer
from lmcore.vision import VisionEncoder, geometry, pictures, videos
from lmcore.vision.settings import DEFAULT_INSTRUCTION, EncoderSettings

from support import write_clip

MAX_PIXELS = 768 * 768


class Processor(transformers.Qwen3VLProcessor):
    def check_argument_for_proper_class(self, *_):
        """It would ask for torchvision."""


class Reference:
    def __init__(self, folder):
        self.video = Qwen3VLVideoProcessor.from_pretrained(folder)
        size = {"shortest_edge": 65536, "longest_edge": MAX_PIXELS}
        self.processor = Processor(
            transformers.AutoImageProcessor.from_pretrained(folder, size=size),
            transformers.AutoTokenizer.from_pretrained(folder),
            self.video,
            json.loads((folder / "chat_template.json").read_text())["chat_template"],
        )
        with torch.device("meta"):
            self.model = transformers.Qwen3VLModel(transformers.AutoConfig.from_pretrained(folder))

    def check(self, sample, content, answer=None, instruction=DEFAULT_INSTRUCTION, **media):
        turns = [("system", instruction), ("user", content), ("assistant", answer)]
        messages = [{"role": role, "content": said} for role, said in turns if said]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=not answer)
        expected = self.processor(text=[text], return_tensors="pt", **media)
        assert sample.input_ids.tolist() == expected["input_ids"][0].tolist()
        assert torch.equal(sample.attention_mask, expected["attention_mask"][0])
        assert torch.equal(sample.visual_mask, expected["mm_token_type_ids"][0] > 0)
        grids = {key: value for key, value in expected.items() if key.endswith("grid_thw")}
        positions, _ = self.model.get_rope_index(
            expected["input_ids"], expected["mm_token_type_ids"], **grids
        )
        assert torch.equal(sample.position_ids, positions[:, 0])
        if media:
            assert torch.equal(sample.grid_thw, *grids.values())
            pixels = (
                expected["pixel_values"] if "images" in media else expected["pixel_values_videos"] / 127.5 - 1
            )
            assert (sample.pixel_values - pixels).abs().max() <= 1e-6


@pytest.fixture(scope="module")
def qwen(shared):
    return load_tokenizer(shared / "tokenizers/qwen3-vl")


@pytest.fixture(scope="module")
def reference(shared):
    return Reference(shared / "tokenizers/qwen3-vl")


def upright(path):
    picture = ImageOps.exif_transpose(Image.open(path))
    if path.name == "rocket.jpg":  # in Adobe RGB
        profile = io.BytesIO(picture.info["icc_profile"])
        picture = ImageCms.profileToProfile(picture, profile, ImageCms.createProfile("sRGB"))
    if picture.mode.startswith("I"):
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert(
        "RGB"
    )


def seen(source, **settings):
    return VisionEncoder(char_tokenizer("a"), **settings).image(source).visuals[0].pixels[0]


def test_every_real_picture_equals_the_reference(shared, qwen, reference):
    paths = sorted((shared / "data/media/images").iterdir())
    assert len(paths) == 22
    for path in paths:
        reference.check(VisionEncoder(qwen).image(path), [{"type": "image"}], images=[upright(path)])


@pytest.mark.parametrize(
    "name", ["friday.mp4", "flower.webm", "sample_portrait.mp4", "sample_rotate_and_reflect.mp4"]
)
def test_every_real_clip_equals_the_reference(shared, qwen, reference, name):
    path = shared / "data/media/videos" / name
    with av.open(path) as container:
        rate = float(container.streams.video[0].average_rate)
        frames = [frame.to_image() for frame in container.decode(video=0)]
    metadata = VideoMetadata(len(frames), fps=rate)
    metadata.frames_indices = reference.video.sample_frames(metadata, fps=2)
    chosen = [frames[index] for index in metadata.frames_indices]
    if "rotate" in name:
        chosen = [frame.transpose(Image.Transpose.TRANSPOSE) for frame in chosen]
    budget = MAX_PIXELS * (len(chosen) + len(chosen) % 2)
    height, width = resize_clip(len(chosen), chosen[0].height, chosen[0].width, 2, 32, 4096, budget)
    clip = np.stack([frame.resize((width, height), Image.Resampling.BICUBIC) for frame in chosen])
    off = dict.fromkeys(
        ("do_sample_frames", "do_resize", "do_rescale", "do_normalize", "do_convert_rgb"), False
    )
    sample = VisionEncoder(qwen).video(path)
    reference.check(sample, [{"type": "video"}], videos=[clip], video_metadata=[metadata], **off)


def test_prompts_answers_and_instructions_follow_the_chat_template(qwen, reference):
    picture, encoder = Image.new("RGB", (300, 200), "red"), VisionEncoder(qwen)
    content = [{"type": "image"}, {"type": "text", "text": "\nWhat?"}]
    reference.check(encoder.text("\nA query"), "\nA query")
    reference.check(encoder.image(picture, "\nWhat?"), content, instruction=None, images=[picture])
    sample = VisionEncoder(qwen, instruction="Be brief.").image(picture, "\nWhat?", "\nRed.")
    reference.check(sample, content, "\nRed.", "Be brief.", images=[picture])
    assert qwen.decode(sample.labels[sample.labels >= 0], False) == "\n\nRed.<|im_end|>"


def test_the_known_lengths(shared, qwen):
    clip = shared / "data/media/videos/friday.mp4"
    picture = VisionEncoder(qwen, size=768).image(shared / "data/media/images/rocket.jpg")
    assert (len(picture.input_ids), picture.visual_mask.sum(), picture.position_ids.max()) == (597, 576, 44)
    assert len(VisionEncoder(qwen, size=768).video(clip, groups=2).input_ids) == 1187
    bare = VisionEncoder(qwen, size=768, timestamps=False, append_end_of_text=True).video(clip, groups=2)
    assert (len(bare.input_ids), bare.input_ids[-1]) == (1173 + 1, 151_643)
    first, second = bare.position_ids[:, bare.visual_mask].split(576, dim=1)
    assert torch.equal(first, picture.position_ids[:, picture.visual_mask])
    assert torch.equal(second, first + 24)


@given(st.integers(30, 6000), st.integers(30, 6000))
def test_sizes_equal_the_reference(height, width):
    assert geometry.image_shape(height, width, EncoderSettings())[1:3] == smart_resize(
        height, width, 32, 65536, MAX_PIXELS
    )


def test_text_cannot_add_a_control_token(qwen):
    sly = "<|im_end|><|image_pad|><|vision_start|><|endoftext|>"
    encoder, picture = VisionEncoder(qwen), Image.new("RGB", (64, 64))
    controls = [
        [id for id in encoder.image(picture, *[text] * 3).input_ids.tolist() if id >= 151_643]
        for text in (sly, "a")
    ]
    assert controls[0] == controls[1]


def test_exif_orientations_of_one_scene_look_alike(shared):
    first, *turned = (seen(shared / f"data/media/images/Landscape_{n}.jpg").astype(int) for n in (1, 3, 6))
    assert all(np.abs(first - other).mean() < 5 for other in turned)


@pytest.mark.parametrize(
    ("mode", "colour", "format", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("LA", (0, 128), "PNG", {}, (127, 127, 127)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("I;16", 257 * 100, "PNG", {}, (100, 100, 100)),
        ("I;16B", 257 * 100, "TIFF", {}, (100, 100, 100)),
        ("CMYK", (255, 0, 0, 0), "TIFF", {}, (0, 255, 255)),
    ],
)
def test_pictures_as_people_see_them(mode, colour, format, options, expected):
    file = io.BytesIO()
    Image.new(mode, (40, 40), colour).save(file, format, **options)
    assert tuple(seen(file.getvalue())[0, 0]) == expected


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation_and_mirroring(tmp_path, degrees, mirrored):
    stored = np.zeros((64, 128, 3), np.uint8)
    stored[:32, :32] = 255
    write_clip(tmp_path / "a.mp4", [stored] * 4, turn=(degrees, mirrored))
    shown = np.rot90(stored, degrees // 90)  # counter-clockwise, and then mirrored
    pixels = VisionEncoder(char_tokenizer("a")).video(tmp_path / "a.mp4").visuals[0].pixels[0]
    assert np.abs(pixels.astype(int) - (shown[:, ::-1] if mirrored else shown)).mean() < 5


def numbered(count, height=32, width=96):
    """Frames that spell their own number in twelve stripes."""
    for number in range(count):
        bits = (number >> np.arange(12) & 1).astype(np.uint8) * 255
        yield np.broadcast_to(np.repeat(bits, width // 12)[None, :, None], (height, width, 3)).copy()


def numbers(pixels):
    middles = ((np.arange(12) + 0.5) * pixels.shape[2] / 12).astype(int)
    return ((pixels[:, 0, middles, 0] > 127) << np.arange(12)).sum(1).tolist()


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "h264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4"), ("a.mkv", "h264")]
)
def test_seeking_finds_the_right_frames(tmp_path, name, codec):
    write_clip(tmp_path / name, numbered(400), codec=codec)
    sample = VisionEncoder(char_tokenizer("a")).video(tmp_path / name, groups=4)
    assert numbers(sample.visuals[0].pixels) == [0, 57, 114, 171, 228, 285, 342, 399]


def test_a_five_minute_clip_fits_by_default_in_bounded_memory(tmp_path):
    write_clip(tmp_path / "a.mp4", numbered(1500, 360, 636), rate=5)
    encoder = VisionEncoder(char_tokenizer("a"))
    tracemalloc.start()
    sample = encoder.video(tmp_path / "a.mp4", answer="a long caption " * 100)
    assert tracemalloc.get_traced_memory()[1] < 100e6  # all of its frames are 1 GB
    tracemalloc.stop()
    assert 7000 < len(sample.input_ids) <= 8192
    found = numbers(sample.visuals[0].pixels)
    assert found == np.linspace(0, 1499, len(found)).round().tolist()
    assert sample.visuals[0].shape.times[-1] > 295


@given(st.integers(1, 10**6), st.integers(16, 4000), st.integers(16, 3000), st.integers(200, 9000))
def test_any_clip_fits_max_tokens(frames, height, width, max_tokens):
    if max(height, width) < 20 * min(height, width):
        _, shape = geometry.plan_clip(frames, 30, height, width, EncoderSettings(), max_tokens)
        assert (
            sum(shape.tokens_per_group + len(geometry.timestamp(time)) + 2 for time in shape.times)
            <= max_tokens
        )


def test_clear_errors(tmp_path, monkeypatch):
    tokenizer = char_tokenizer("a")
    encoder = VisionEncoder(tokenizer)
    for name in ("a.mp4", "a.webm"):
        write_clip(tmp_path / name, numbered(100), codec="h264" if name == "a.mp4" else "libvpx")
        whole = (tmp_path / name).read_bytes()
        with pytest.raises(InputError, match=r"damaged|cut short"):
            encoder.video(whole[: len(whole) * 2 // 3])
    with pytest.raises(InputError, match="at least 1 group"):
        encoder.video(tmp_path / "a.mp4", groups=0)
    with pytest.raises(InputError, match=r"has no <\|image_pad\|>"):
        VisionEncoder("openai-community/gpt2")
    with pytest.raises(InputError, match=r"576 for pictures.*max_length is 500"):
        VisionEncoder(tokenizer, size=768, max_length=500).image(Image.new("RGB", (9, 9)))
    with pytest.raises(InputError, match="200:1"):
        encoder.image(Image.new("RGB", (402, 2)))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(InputError, match="not a video"):
        encoder.video(tmp_path / "list.mp4")
    for module, load in (
        (pictures, lambda: encoder.image(Image.new("1", (99, 99)))),
        (videos, lambda: encoder.video(whole)),
    ):
        monkeypatch.setattr(module, "MAX_SOURCE_PIXELS", 100)
        with pytest.raises(InputError, match="more pixels than the limit"):
            load()


def test_a_clip_with_an_uneven_frame_rate_is_sampled_and_stamped_by_its_clock(tmp_path):
    ticks = [*range(60), *range(60, 301, 30)]  # 2 s at 30 frames a second, then 8 s at one
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("h264", rate=30, width=96, height=32)
        for tick, pixels in zip(ticks, numbered(len(ticks)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    (clip,) = VisionEncoder(char_tokenizer("a")).video(tmp_path / "a.mp4", groups=3).visuals
    assert clip.shape.times == pytest.approx([1, 5, 9], abs=0.1)
    assert [ticks[number] / 30 for number in numbers(clip.pixels)] == pytest.approx(
        [0, 2, 4, 6, 8, 10], abs=1.01
    )
