"""Images and video as Qwen3-VL inputs."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lmcore.vision.encoder import VisionEncoder

__all__ = ["VisionEncoder"]


def __getattr__(name: str) -> Any:
    # On first use, because it loads torch and `prepare` must not.
    if name != "VisionEncoder":
        raise AttributeError(f"module 'lmcore.vision' has no attribute {name!r}")
    from lmcore.vision.encoder import VisionEncoder

    return VisionEncoder
