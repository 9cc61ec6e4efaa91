"""The files that let transformers' processor, and `lmcore generate`, prepare inputs as training did."""

import json

from lmcore.vision.geometry import (
    EMBEDDING_CLIP_PIXELS,
    EMBEDDING_FRAME_PIXELS,
    EMBEDDING_MAX_FRAMES,
    GROUP_FRAMES,
    MIN_CLIP_PIXELS,
    PATCH_SIDE,
    min_image_pixels,
)
from lmcore.vision.layout import PADS, max_clip_tokens, max_picture_pixels
from lmcore.vision.settings import DEFAULT_INSTRUCTION, TOKEN_SIDE, EncoderSettings

SETTINGS_FILE = "lmcore_vision.json"
CHAT_TEMPLATE = """\
{%- set seen = namespace(prompt=false) %}
{%- for message in messages if message.role == "user" %}
    {%- if message.content is string or message.content | selectattr("text") | list %}
        {%- set seen.prompt = true %}
    {%- endif %}
{%- endfor %}
{%- set instruction = with_prompt if seen.prompt else without_prompt %}
{%- if instruction and messages[0].role != "system" %}
    {{- "<|im_start|>system\\n" + instruction + "<|im_end|>\\n" }}
{%- endif %}
{%- for message in messages %}
    {{- "<|im_start|>" + message.role + "\\n" }}
    {%- for item in ([{"text": message.content}] if message.content is string else message.content) %}
        {%- if item.text %}
            {{- item.text }}
        {%- elif item.type != "text" and "text" not in item %}
            {{- "<|vision_start|><|" + ("video" if item.type == "video" or item.video else "image") }}
            {{- "_pad|><|vision_end|>" }}
        {%- endif %}
    {%- endfor %}
    {{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\\n" }}
{%- endif %}
"""
# A processor has the tokenizer add this token. A tokenizer that applies a template itself adds none.
CLOSING = '{%- if closed %}{{- "<|endoftext|>" }}{%- endif %}\n'
LINE_END = "\n"  # Jinja drops one from the end of a template


def processor_files(
    settings: EncoderSettings, tokenizer_template: object, trained_on_chats: bool = False
) -> dict[str, str]:
    """Return each file's text. The tokenizer's own chat template is kept if it can show pictures."""
    max_pixels = max_picture_pixels(settings)
    min_pixels = max_pixels if settings.size else min(min_image_pixels(settings), max_pixels)
    shared = {
        # sentence-transformers takes what AutoProcessor gives. Qwen3VLProcessor would not load without torchvision.
        "processor_class": "PreTrainedTokenizerFast" if settings.for_embedding else "Qwen3VLProcessor",
        "patch_size": PATCH_SIDE,
        "merge_size": TOKEN_SIDE // PATCH_SIDE,
        "temporal_patch_size": GROUP_FRAMES,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    image = shared | {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": min_pixels, "longest_edge": max_pixels},
    }
    clip_pixels = max_clip_tokens([], ["video"], settings) * TOKEN_SIDE**2 * GROUP_FRAMES
    video = shared | {
        "video_processor_type": "Qwen3VLVideoProcessor",
        "size": {"shortest_edge": MIN_CLIP_PIXELS, "longest_edge": clip_pixels},
        "cap_pixels_per_frame": True,
        "max_video_tokens": max_pixels // TOKEN_SIDE**2,
    }
    if settings.for_embedding:
        video |= {
            "size": {"shortest_edge": MIN_CLIP_PIXELS, "longest_edge": EMBEDDING_CLIP_PIXELS * GROUP_FRAMES},
            "max_video_tokens": min(max_pixels, EMBEDDING_FRAME_PIXELS[1]) // TOKEN_SIDE**2,
            "max_frames": EMBEDDING_MAX_FRAMES,
        }
    if settings.groups:
        video |= {"num_frames": GROUP_FRAMES * settings.groups, "fps": None}
    else:
        video |= {"fps": settings.fps}
    instruction = settings.instruction
    if instruction is None and isinstance(tokenizer_template, str) and PADS["image"] in tokenizer_template:
        template = tokenizer_template
    else:
        template = _jinja_set("with_prompt", instruction or "")
        template += _jinja_set("without_prompt", DEFAULT_INSTRUCTION if instruction is None else instruction)
        template += CHAT_TEMPLATE + (CLOSING if settings.for_embedding else "")
        if trained_on_chats:
            # A processor gives each message's content as a list of parts, and a plain chat gives it as a string.
            template = (
                "{% if messages | map(attribute='content') | reject('string') | select | list %}\n"
                f"{template.removesuffix(LINE_END)}{{% else %}}\n"
                f"{str(tokenizer_template).removesuffix(LINE_END)}{{% endif %}}"
            )
    files = {
        "preprocessor_config.json": json.dumps(image, indent=2),
        "video_preprocessor_config.json": json.dumps(video, indent=2),
        "chat_template.jinja": template,
    }
    if not settings.for_embedding:  # such a model has its settings in config.json
        files[SETTINGS_FILE] = json.dumps(settings.for_encoder(), indent=2)
    return files


def _jinja_set(name: str, value: str) -> str:
    return f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n"
