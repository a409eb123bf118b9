"""Imports a loop that a config names."""

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from gradaudit._errors import ConfigError
from gradaudit._native import core
from gradaudit._runners.scripts.script import Script

_put_away: dict[Path, dict[str, ModuleType]] = {}


def load_loop(
    target: core.LoopTarget, folder: Path, stack: ExitStack
) -> Callable[[Any], object] | Script:
    """`target` is FILE.py:FUNCTION, MODULE:FUNCTION or a script, relative to `folder`."""
    if target.is_script and target.text == "-m":
        module, *arguments = target.arguments or [""]
        return Script(_find_main(module, target, folder), tuple(arguments), folder, module)
    if target.is_script:
        return Script(_find_file(target.text, target, folder), tuple(target.arguments), folder)
    place, _, function = target.text.rpartition(":")
    if not place or not function:
        raise ConfigError(
            f"{target.where}: expected FILE.py:FUNCTION or MODULE:FUNCTION; got {target.text!r}"
        )
    if place.endswith(".py"):
        found: Any = _import_file(_find_file(place, target, folder), target, stack)
    else:
        found = _import_module(place, folder, target, stack)
    for name in function.split("."):
        if not hasattr(found, name):
            hint = _hint(name, dir(found))
            raise ConfigError(f"{target.where}: {place} has no function {function!r}{hint}")
        found = getattr(found, name)
    if not callable(found):
        raise ConfigError(f"{target.where}: {function!r} in {place} is not a function")
    loop: Callable[[Any], object] = found
    return loop


def _hint(word: str, words: list[str]) -> str:
    near = difflib.get_close_matches(word, words, n=1)
    return f"; did you mean {near[0]!r}?" if near else ""


def _search_first(folder: Path, stack: ExitStack) -> None:
    """Modules found only through `folder` are put away after the audit, or another folder's
    `import model` would get this one's. They come back for this folder's next audit, since not all
    code can be imported twice."""
    is_new = folder.resolve() not in (Path(entry).resolve() for entry in sys.path)
    before = set(sys.modules)

    def forget() -> None:
        if is_new:
            added = set(sys.modules) - before
            ours = {name for name in added if _lies_in(sys.modules[name], folder)}
            names = [name for name in added if name.partition(".")[0] in ours]
            _put_away[folder] = {name: sys.modules.pop(name) for name in names}
        with suppress(ValueError):
            sys.path.remove(str(folder))

    sys.path.insert(0, str(folder))
    stack.callback(forget)
    importlib.invalidate_caches()
    for name, module in _put_away.pop(folder, {}).items():
        sys.modules.setdefault(name, module)


def _lies_in(module: ModuleType, folder: Path) -> bool:
    """Whether it is a file or a package right in the folder."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    if spec is None or spec.name == "gradaudit":
        return False
    places = spec.submodule_search_locations or [spec.origin]
    return any(place and Path(place).parent == folder for place in places)


def _find_file(name: str, target: core.Located, folder: Path) -> Path:
    path = (folder / Path(name).expanduser()).resolve()
    if not path.is_file():
        hint = _hint(path.name, [file.name for file in path.parent.glob("*.py")])
        raise ConfigError(f"{target.where}: there is no file {path}{hint}")
    return path


def _find_main(module: str, target: core.Located, folder: Path) -> Path:
    """The file that `python -m` would run. Its packages are not imported: they may write files."""
    places: list[str] | None = [str(folder), *sys.path]
    top = module.partition(".")[0]
    for word in [*module.split("."), "__main__"]:
        spec = PathFinder.find_spec(word, places or []) if word.isidentifier() else None
        if spec is None and word == top and word.isidentifier():
            spec = importlib.util.find_spec(word)  # An editable install has a finder of its own.
        if spec is None:
            break
        places = spec.submodule_search_locations and list(spec.submodule_search_locations)
        if spec.origin and places is None and (word == "__main__" or module.endswith(word)):
            return Path(spec.origin)
    raise ConfigError(f"{target.where}: there is no module {module!r} that python -m could run")


def _import_file(path: Path, target: core.Located, stack: ExitStack) -> ModuleType:
    _search_first(path.parent, stack)
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ConfigError(f"{target.where}: Python cannot import {path}")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # Dataclasses and pickle look it up.
    stack.callback(sys.modules.pop, name, None)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str, folder: Path, target: core.Located, stack: ExitStack) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"{target.where}: {name!r} is neither a .py file nor a module's name")
    _search_first(folder.resolve(), stack)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # One that the user's module imports.
        hint = _hint(name, [file.stem for file in folder.glob("*.py")])
        raise ConfigError(f"{target.where}: there is no module {name!r}{hint}") from None
