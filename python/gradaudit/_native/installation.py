"""Where this gradaudit was installed from."""

import json
import shlex
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse


def rebuild_command() -> str:
    """Without --no-cache-dir, pip would reuse the wheel that does not fit."""
    options = "--force-reinstall --no-deps --no-cache-dir"
    return f"{shlex.quote(sys.executable)} -m pip install {options} {shlex.quote(_source())}"


def _source() -> str:
    origin = {}
    with suppress(metadata.PackageNotFoundError, ValueError):
        origin = json.loads(metadata.distribution("gradaudit").read_text("direct_url.json") or "")
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    folder = unquote(urlparse(origin.get("url", "")).path)
    return folder if "dir_info" in origin and Path(folder).is_dir() else "/path/to/gradaudit"
