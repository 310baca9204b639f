"""From a folder or a name on the Hugging Face Hub to local files of one revision."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from linfuse._files.reading import changed_while_read, refuse_lfs_pointer

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class HubOptions:
    """As in `from_pretrained`. A local folder heeds only `subfolder`."""

    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    subfolder: str | None = None
    local_files_only: bool = False


DEFAULT_HUB = HubOptions()


class Snapshot:
    """Finds files by name in a folder, or in one commit of a repository on the Hub.

    The commit is the one that serves the first of `configs` that exists. If the Hub doesn't answer
    that request, the cache is all there is, and nothing more is asked. If it does, a later request
    that fails is an error. FileNotFoundError means that something is absent, and OSError that the
    Hub would not say.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        *configs: str,
        options: HubOptions = DEFAULT_HUB,
    ) -> None:
        self.name = os.path.expanduser(name_or_folder)
        self.folder = Path(self.name)
        self.found: list[Path] = []
        self._options = options
        self._cache = None if options.cache_dir is None else Path(options.cache_dir).expanduser()
        self._subfolder = PurePosixPath(options.subfolder or "")
        self._versions: dict[Path, _Version | None] = {}
        self._hub_failure: Exception | None = None
        self._on_hub = not self.folder.is_dir()
        if self._subfolder.is_absolute() or ".." in self._subfolder.parts:
            raise ValueError(f"subfolder is {options.subfolder!r}, expected a path inside it")
        if self._on_hub:
            self.folder = self._fetch_first(configs).parents[len(self._subfolder.parts)]
        self._commit = self.folder.name
        self.folder /= self._subfolder
        if not self.folder.is_dir():
            raise FileNotFoundError(f"it has no subfolder {options.subfolder!r}")

    def find(self, file: str) -> Path | None:
        path = self.folder / file
        if self._is_online and not path.is_file() and not self._is_known_absent(file):
            self._download(file, self._commit, file)
        self._versions.setdefault(path, _version(path))
        if not path.is_file():
            return None
        refuse_lfs_pointer(path)
        self.found.append(path)
        return path

    def list_names(self, patterns: Sequence[str]) -> list[str]:
        """Of the files that match one of these, in which * stands for any text."""
        if not self._is_online:
            paths = (path for pattern in patterns for path in self.folder.glob(pattern))
            return sorted({str(path.relative_to(self.folder)) for path in paths})
        try:
            listed = hub.list_repo_files(
                self.name, revision=self._commit, token=self._options.token
            )
        except Exception as failure:
            raise self._not_fetched("the list of its files", failure) from failure
        inside = (p for p in map(PurePosixPath, listed) if p.is_relative_to(self._subfolder))
        names = (str(path.relative_to(self._subfolder)) for path in inside)
        return sorted(name for name in names if any(fnmatchcase(name, p) for p in patterns))

    def find_all(self, patterns: Sequence[str]) -> list[Path]:
        return [path for name in self.list_names(patterns) if (path := self.find(name))]

    def require(self, *files: str) -> Path:
        """The first of these that exists."""
        for file in files:
            if path := self.find(file):
                return path
        self.check_surely_absent(*files)
        raise FileNotFoundError(f"it has no {' or '.join(files)}")

    def check_surely_absent(self, *files: str) -> None:
        """Raises if one of these, which were not found, may be on a Hub that gave no answer."""
        for file in files:
            if self._hub_failure and not self._is_known_absent(file):
                raise self._not_fetched(f"{file} is not cached, and", self._hub_failure)

    def check_unchanged(self) -> None:
        """Call it once the files are read or open: they were then all there at one moment."""
        for path in self._changed():
            raise changed_while_read(path)

    def check_one_version(self) -> None:
        """Call it after reading files that were kept open, and may have been replaced since.

        A writer that was midway when they were opened leaves files that are newer than those it
        went on to replace, or adds some that were absent.
        """
        changed = self._changed()
        kept = [v.written for path, v in self._versions.items() if v and path not in changed]
        for path in changed:
            old = self._versions[path]
            if kept and (old is None or max(kept) > old.written):
                raise changed_while_read(path)

    def _changed(self) -> list[Path]:
        if self._on_hub:
            return []  # A commit's files never change.
        return [path for path, version in self._versions.items() if _version(path) != version]

    @property
    def _is_online(self) -> bool:
        return self._on_hub and self._hub_failure is None

    def _fetch_first(self, configs: Sequence[str]) -> Path:
        if self.folder.exists():
            raise FileNotFoundError(f"it is a file, expected the folder that holds {configs[0]}")
        if not _HUB_NAME.fullmatch(self.name):
            raise FileNotFoundError("the folder does not exist")
        options = self._options
        for file in configs:
            # A download would not tell that it fell back on the cache, and for each file that is
            # not there it would retry for half a minute.
            try:
                if options.local_files_only:
                    raise ConnectionError("local_files_only is set")
                url = hub.hf_hub_url(
                    self.name, self._in_repository(file), revision=options.revision
                )
                hub.get_hf_file_metadata(url, token=options.token)
            except Exception as failure:  # the HTTP client's errors have no common base
                if isinstance(failure, RemoteEntryNotFoundError):
                    continue
                for each in configs:
                    if isinstance(cached := self._look_in_cache(each, options.revision), str):
                        self._hub_failure = failure
                        return Path(cached)
                if options.local_files_only:
                    subject = f"the folder does not exist, {file} is not cached, and"
                    raise self._not_fetched(subject, failure) from None
            subject = f"the folder does not exist, and {file}"
            if path := self._download(file, options.revision, subject):
                return path
        raise FileNotFoundError(
            "the folder does not exist, and on the Hugging Face Hub it has no "
            f"{self._in_repository(configs[0])}"
        )

    def _download(self, file: str, revision: str | None, subject: str) -> Path | None:
        try:
            path = hub.hf_hub_download(
                self.name,
                self._in_repository(file),
                revision=revision,
                cache_dir=self._cache,
                token=self._options.token,
            )
        except Exception as failure:
            if _says_absent(failure):
                return None
            raise self._not_fetched(subject, failure) from failure
        return Path(path)

    def _in_repository(self, file: str) -> str:
        return str(self._subfolder / file)

    def _look_in_cache(self, file: str, revision: str | None) -> object:
        name = self._in_repository(file)
        return hub.try_to_load_from_cache(self.name, name, self._cache, revision)

    def _is_known_absent(self, file: str) -> bool:
        return self._look_in_cache(file, self._commit) is hub._CACHED_NO_EXIST

    def _not_fetched(self, subject: str, failure: Exception) -> OSError:
        reason = " ".join(str(_answer(failure)).split())[:400]
        message = f"{subject} could not be fetched from the Hugging Face Hub: {reason}"
        is_gated = isinstance(failure, GatedRepoError)
        is_unknown = isinstance(failure, RepositoryNotFoundError | HFValidationError)
        if (is_unknown and not is_gated) or hub.is_offline_mode() or self._options.local_files_only:
            return FileNotFoundError(message)
        return OSError(f"{self.name}: {message}")


def _answer(failure: Exception) -> BaseException:
    """A download wraps most of the Hub's answers in an error about the cache."""
    return (failure.__cause__ or failure) if isinstance(failure, FileNotFoundError) else failure


def _says_absent(failure: Exception) -> bool:
    """A mirror's 404 lacks the header by which the Hub says what it didn't find."""
    answer = _answer(failure)
    is_bare_404 = type(answer) is HfHubHTTPError and answer.response.status_code == 404
    return is_bare_404 or isinstance(answer, RemoteEntryNotFoundError)


class _Version(NamedTuple):
    inode: int
    size: int
    written: int
    touched: int


def _version(path: Path) -> _Version | None:
    if not path.is_file():
        return None
    status = path.stat()
    return _Version(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
