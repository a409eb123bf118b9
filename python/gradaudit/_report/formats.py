"""The forms in which a report is shown. A new kind of file joins `_RENDERERS`."""

from collections.abc import Callable
from pathlib import Path

from gradaudit._errors import ConfigError
from gradaudit._report import html, junit
from gradaudit._report.content import Content

_RENDERERS: dict[str, Callable[[Content, Path], str]] = {
    ".html": lambda content, _: html.render(content),
    ".json": lambda content, _: content.json,
    ".txt": lambda content, _: content.text,
    ".xml": junit.render,
}


def renderer_for(path: Path) -> Callable[[Content, Path], str]:
    if path.suffix.lower() not in _RENDERERS:
        raise ConfigError(f"{path}: a report's name must end in one of {', '.join(_RENDERERS)}")
    if path.is_dir():
        raise ConfigError(f"{path}: this is a folder, so no report can be written there")
    return _RENDERERS[path.suffix.lower()]
