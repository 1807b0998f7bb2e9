"""A file, a folder or a glob as all of its files, or an error.

Each folder is listed once, and those of one depth side by side. A folder that cannot be listed is
never taken for an empty one.
"""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from ray_bpe.errors import ConfigError, InputError, MissingFileError
from ray_bpe.storage.drivers.base import Info
from ray_bpe.storage.location import Location
from ray_bpe.storage.requests import side_by_side

T = TypeVar("T")


class _Found(NamedTuple):
    """Files and folders by their paths. In an object store, one path can be both."""

    files: dict[str, Info]
    folders: dict[str, bool]  # whether the folder is a symbolic link

    def add(self, path: str, info: Info) -> None:
        if info["type"] == "directory":
            self.folders[path.rstrip("/")] = bool(info.get("islink"))
        elif not path.endswith("/"):  # an object that marks a folder
            self.files[path] = info

    def take(self, other: "_Found", is_wanted: Callable[[str], object]) -> None:
        """Add the entries of `other` whose names are wanted."""
        self.files.update(item for item in other.files.items() if is_wanted(_name(item[0])))
        self.folders.update(item for item in other.folders.items() if is_wanted(_name(item[0])))


def expand(root: Location, passed_over: re.Pattern[str]) -> tuple[dict[str, Info], Iterator[str]]:
    """Return what the store says of each file, by path, and every path that was met on the way.

    A path that exists means itself, even if it looks like a glob. A folder means all that is below
    it. Neither folders nor wildcards take in a name that `passed_over` matches.
    """
    lister, info = _Lister(root, passed_over), root.info()
    folder = _Found({}, {root.path.rstrip("/"): False})
    if info is None:
        files = lister.files_of(lister.match())
    elif info["type"] == "directory":
        files = lister.files_of(folder)
    elif root.driver.is_flat and not info["size"]:  # an empty object may mark a folder
        files = lister.files_of(folder) or {root.path: info}
    else:
        files = {root.path: info}
    return files, lister.seen()


class _Lister:
    def __init__(self, root: Location, passed_over: re.Pattern[str]) -> None:
        self._root, self._passed_over = root, passed_over
        self._listed: dict[str, _Found] = {}

    def seen(self) -> Iterator[str]:
        return (path for found in self._listed.values() for paths in found for path in paths)

    def match(self) -> _Found:
        """Follow the glob one name at a time, from the folder before its first wildcard."""
        names = self._root.path.rstrip("/").split("/")
        first = next((i for i, name in enumerate(names) if self._has_wildcard(name)), None)
        if first is None:
            return _Found({}, {})
        base = "/".join(names[:first])
        try:
            if self._root.driver.is_rationed and first < len(names) - 1:
                self._list_trees([base])
            return self._follow(_Found({}, {base: False}), names[first:])
        except MissingFileError as error:
            if error.location.path != base:
                raise
            return _Found({}, {})

    def files_of(self, found: _Found) -> dict[str, Info]:
        """Return the files that were found, and those below the folders."""
        files: dict[str, Info] = {}
        while found.files or found.folders:
            files |= found.files | self._below(found.folders).files
            # A web server's index gives no sizes, and may show a folder as a file.
            vague = [path for path, info in files.items() if info.get("size") is None]
            found = _Found({}, {})
            for path, info in zip(vague, self._each(Location.info, vague), strict=True):
                if info is None:
                    raise InputError(f"{self._at(path)} is listed but absent: check the folder")
                del files[path]
                found.add(path, info)
            files |= found.files
            found = _Found({}, found.folders)
        return {path: info for path, info in files.items() if not self._is_marker(path, info)}

    def _follow(self, found: _Found, names: list[str]) -> _Found:
        for name in names:
            if name == "**":
                found = self._below(found.folders)
            elif "**" in name:
                raise ConfigError(f"{self._root} has '**' within a name: write it as in **/*.txt")
            elif self._has_wildcard(name):
                found = self._children(found.folders, re.compile(fnmatch.translate(name)).match)
            else:
                found = self._named(found.folders, name)
        return found

    def _below(self, folders: dict[str, bool]) -> _Found:
        """Return the folders themselves, and all that they hold at any depth."""
        found, level = _Found({}, dict(folders)), list(folders)
        if self._root.driver.is_flat:
            self._list_trees(level)
        while level:
            children = self._children(level, lambda _: True)
            level = [path for path in children.folders if path not in found.folders]
            self._refuse_circles(path for path in level if children.folders[path])
            found.files.update(children.files)
            found.folders.update(dict.fromkeys(level, False))
        return found

    def _children(self, folders: Iterable[str], matches: Callable[[str], object]) -> _Found:
        new = [folder for folder in folders if folder not in self._listed]
        self._listed.update(zip(new, self._each(_list, new), strict=True))
        found = _Found({}, {})
        for folder in folders:
            found.take(
                self._listed[folder],
                lambda name: matches(name) and not self._passed_over.fullmatch(name),
            )
        return found

    def _named(self, folders: Iterable[str], name: str) -> _Found:
        """Return the child of that name in each folder that has one, with no new listing."""
        found, unknown = _Found({}, {}), []
        for folder in folders:
            if folder in self._listed:
                found.take(self._listed[folder], name.__eq__)
            else:
                unknown.append(f"{folder}/{name}")
        for path, info in zip(unknown, self._each(Location.info, unknown), strict=True):
            if info is not None:
                found.add(path, info)
        return found

    def _list_trees(self, folders: Iterable[str]) -> None:
        """List everything below the folders at once, and infer the folders within from paths."""
        new = [folder for folder in folders if folder not in self._listed]
        for top, tree in zip(new, self._each(Location.tree, new), strict=True):
            self._listed[top] = _Found({}, {})
            for info in tree:
                if info["type"] != "directory" and info["name"].startswith(f"{top}/"):
                    self._folder_of(info["name"]).add(info["name"], info)

    def _folder_of(self, path: str) -> _Found:
        folder = path.rpartition("/")[0]
        if folder not in self._listed:
            self._listed[folder] = _Found({}, {})
            self._folder_of(folder).folders[folder] = False
        return self._listed[folder]

    def _is_marker(self, path: str, info: Info) -> bool:
        """Say whether a file is an empty object that stands for a folder."""
        return info["size"] == 0 and any(self._listed.get(path, ()))

    def _refuse_circles(self, links: Iterable[str]) -> None:
        for link in links if self._root.is_local else ():
            target, holder = map(os.path.realpath, (link, link.rpartition("/")[0]))
            if f"{holder}/".startswith(f"{target}/"):
                raise InputError(f"{link} is a link to a folder that holds it: remove the link")

    def _each(self, request: Callable[[Location], T], paths: Iterable[str]) -> list[T]:
        locations = map(self._at, paths)
        if self._root.driver.is_concurrent and not self._root.is_local:
            return list(side_by_side(request, locations))
        return list(map(request, locations))

    def _at(self, path: str) -> Location:
        return self._root.at(path or self._root.fs.root_marker)

    def _has_wildcard(self, name: str) -> bool:
        return any(wildcard in name for wildcard in self._root.driver.wildcards)


def _list(folder: Location) -> _Found:
    found = _Found({}, {})
    for info in folder.listing():
        path = info["name"]
        if info.get("islink"):
            info = {**(folder.at(path).info() or info), "islink": True}
        found.add(path, info)
    return found


def _name(path: str) -> str:
    return path.rpartition("/")[2]
