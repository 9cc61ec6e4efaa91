"""The files that let transformers' processor, and `lmcore generate`, prepare inputs as training did."""

import json

from lmcore.vision.geometry import GROUP_FRAMES, MIN_CLIP_PIXELS, MIN_IMAGE_PIXELS, PATCH_SIDE
from lmcore.vision.layout import max_clip_tokens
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


def processor_files(settings: EncoderSettings, own_template: object) -> dict[str, str]:
    """`own_template` is the tokenizer's chat template, which is kept if it can show pictures."""
    most = settings.size**2 if settings.size else settings.max_pixels
    shared = {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": PATCH_SIDE,
        "merge_size": TOKEN_SIDE // PATCH_SIDE,
        "temporal_patch_size": GROUP_FRAMES,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    image = shared | {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {
            "shortest_edge": most if settings.size else min(MIN_IMAGE_PIXELS, most),
            "longest_edge": most,
        },
    }
    clip_pixels = max_clip_tokens([], ["video"], settings) * TOKEN_SIDE**2 * GROUP_FRAMES
    video = shared | {
        "video_processor_type": "Qwen3VLVideoProcessor",
        "size": {"shortest_edge": MIN_CLIP_PIXELS, "longest_edge": clip_pixels},
        "cap_pixels_per_frame": True,
        "max_video_tokens": most // TOKEN_SIDE**2,
        **(
            {"num_frames": GROUP_FRAMES * settings.groups, "fps": None}
            if settings.groups
            else {"fps": settings.fps}
        ),
    }
    given = settings.instruction
    instructions = {
        "with_prompt": given or "",
        "without_prompt": DEFAULT_INSTRUCTION if given is None else given,
    }
    template = "".join(
        f"{{%- set {k} = {json.dumps(v, ensure_ascii=False)} %}}\n" for k, v in instructions.items()
    )
    keep_own = isinstance(own_template, str) and "<|image_pad|>" in own_template and given is None
    return {
        "preprocessor_config.json": json.dumps(image, indent=2),
        "video_preprocessor_config.json": json.dumps(video, indent=2),
        "chat_template.jinja": str(own_template) if keep_own else template + CHAT_TEMPLATE,
        SETTINGS_FILE: json.dumps(settings.for_encoder(), indent=2),
    }
