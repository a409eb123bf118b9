"""Does random things to the files of a folder, and prints what comes of each: FOLDER SEED"""

import errno
import os
import random
import shutil
import stat
import sys
from pathlib import Path

NAMES = "abc"


def fill(folder, depth=2):
    folder.mkdir()
    (folder / "a").write_text(f"at depth {depth}")
    if depth:
        fill(folder / "b", depth - 1)
        (folder / "c").symlink_to("b" if depth == 2 else "a")


def describe(path):
    status = path.lstat()
    if path.is_symlink():
        return "link", str(path.readlink())
    if path.is_dir():
        kinds = {
            e.name: (e.is_symlink(), e.is_dir(follow_symlinks=False)) for e in os.scandir(path)
        }
        return {name: (kinds[name], describe(path / name)) for name in sorted(kinds)}
    return path.read_text(), stat.S_IMODE(status.st_mode)


def write(path, mode):
    with path.open(mode) as file:
        file.write("new")


def remove_through_folder(path, _):
    folder = os.open(path.parent, os.O_RDONLY)
    os.unlink(path.name, dir_fd=folder)


def look_from_inside(path, _):
    home = Path.cwd()
    os.chdir(path)
    try:
        return str(Path.cwd().relative_to(home)), Path("a").exists(), Path("../a").exists()
    finally:
        os.chdir(home)


ACTIONS = {
    "overwrite": lambda path, _: write(path, "w"),
    "append": lambda path, _: write(path, "a"),
    "patch": lambda path, _: write(path, "r+"),
    "create": lambda path, _: write(path, "x"),
    "truncate": lambda path, _: os.truncate(path, 2),
    "chmod": lambda path, _: path.chmod(0o750),
    "mkdir": lambda path, _: path.mkdir(),
    "makedirs": lambda path, _: path.mkdir(parents=True, exist_ok=True),
    "rmdir": lambda path, _: path.rmdir(),
    "unlink": lambda path, _: path.unlink(),
    "unlinkat": remove_through_folder,
    "rmtree": lambda path, _: shutil.rmtree(path),
    "rename": lambda path, other: str(path.rename(other)),
    "symlink": lambda path, other: path.symlink_to(other),
    "link": lambda path, other: os.link(path, other),
    "read": lambda path, _: path.read_text(),
    "exists": lambda path, other: (path.exists(), (path / ".." / other).exists()),
    "describe": lambda path, _: describe(path),
    "chdir": look_from_inside,
}

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    dice = random.Random(int(sys.argv[2]))
    for _ in range(60):
        action = dice.choice(list(ACTIONS))
        paths = [Path(*dice.choices(NAMES, k=dice.choice([1, 1, 2, 2, 3]))) for _ in range(2)]
        try:
            outcome = ACTIONS[action](*paths)
        except OSError as error:
            outcome = errno.errorcode.get(error.errno)
        print(action, *paths, outcome)
    print(describe(Path()))
