"""What `lmcore gc` prints."""

from typing import Any

from flows.cli.views.common import counted, size


def describe_garbage(found: dict[str, Any]) -> str:
    verb = "Would remove" if found["dry_run"] else "Removed"
    return "\n".join(
        [
            f"{verb} {counted(len(found['versions']), 'version')} and {counted(found['files'], 'file')}, "
            f"{size(found['bytes'])}.",
            *(f"  {verb.lower()} {version}" for version in found["versions"]),
            *(f"  kept {version}: {why}" for version, why in found["kept"].items()),
        ]
    )
