"""A model on the Hugging Face Hub, seen through the hub's cache folder.

stoker reads that folder, and only `huggingface_hub` writes it. A file is known when the cache
has it or records that the commit does not. Only the other files, and a branch or tag that the user
names, cost a start a network call, or even the slow import of `huggingface_hub`.
"""

from __future__ import annotations

import json
import logging
import os
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from stoker.checkpoint import hub_client
from stoker.checkpoint.hub_client import COMMIT, Answer, Token
from stoker.errors import StartError
from stoker.machine import describe_bytes

log = logging.getLogger("stoker")

UPDATE_CHECK_SECONDS = 2  # after a start, so that its first requests have the GIL to themselves
LISTING_VERSION = 1  # of the client's record of a commit's files
# A start fetches one of the first three in any case, unless its model is a GGUF file.
FIRST_FILES = ("config.json", "adapter_config.json", "tokenizer.json", ".gitattributes")

_checked: set[Path] = set()  # the snapshots for which this process has looked for an update


class UnavailableError(StartError):
    """The hub did not answer, refused, or may not be asked. The cache may still suffice."""

    def __init__(self, problem: str, reason: str = "") -> None:
        super().__init__(problem)
        self.reason = reason


def default_cache() -> Path:
    """The hub's cache folder, by the variables that `huggingface_hub` reads."""
    env = os.environ.get
    home = env("HF_HOME") or f"{env('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expanduser(os.path.expandvars(cache)))  # noqa: PTH111 (Path needs a home)


class HubCache:
    """A read-only view of what the hub's cache folder holds of one model."""

    def __init__(self, model: str, folder: Path) -> None:
        self.folder = folder
        self._root = folder / f"models--{model.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        with suppress(OSError, ValueError):
            revision = (self._root / "refs" / revision).read_text().strip()
        return revision if COMMIT.fullmatch(revision) else None

    def is_marked_absent(self, commit: str, name: str) -> bool:
        """Whether the hub's client has asked for this file in vain."""
        return (self._root / ".no_exist" / commit / name).is_file()

    def listing(self, commit: str) -> frozenset[str] | None:
        """The names of all of a commit's files, if the client has recorded them."""
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            record = json.loads((self._root / "trees" / f"{commit}.json").read_bytes())
            if record["format_version"] == LISTING_VERSION:
                return frozenset(map(str, record["files"]))
        return None


class HubRepository:
    """One commit of a model on the hub, whose files are downloaded as they are asked for.

    With no `revision`, it is the commit of `main` that the cache has, if it has one.
    """

    def __init__(self, name: str, revision: str | None, cache: str | None, token: Token) -> None:
        self.name, self._token = name, token
        self._revision = revision or "main"
        self._cache = HubCache(name, Path(cache) if cache else default_cache())
        self.commit = self._cache.commit_of(self._revision)
        self._listing = self._cache.listing(self.commit) if self.commit else None
        self.may_be_stale = self.commit not in (None, self._revision)
        self._failure: Exception | None = None
        if revision and self.may_be_stale:
            self._follow_branch()

    @property
    def path(self) -> Path:
        return self._cache.snapshot(self.commit or "")

    def fetch(self, names: Sequence[str], required: Sequence[str] = ()) -> None:
        """Make `path` hold those of `names` that the model has.

        With no hub to ask, a start goes on if the cache has all that is `required`, and says so.
        """
        try:
            if wanted := self._unknown(names):
                self._download(wanted)
        except UnavailableError as error:
            wanted = self._unknown(names)
            known = (name in required or (self.path / name).is_symlink() for name in wanted)
            if not required or any(known):  # a link without its blob shows that there is a file
                raise
            self._go_without(wanted, error)

    def has(self, name: str) -> bool:
        """Whether the model has this file, without fetching it."""
        return (self.path / name).is_file() if self.is_known(name) else name in self._list(name)

    def files(self, suffices: Callable[[Collection[str]], bool]) -> Collection[str]:
        """The names of its files.

        With no listing, only the cached ones if they suffice or if the hub cannot be asked.
        """
        if self._listing is not None:
            return self._listing
        found = self.path.rglob("*") if self.commit else ()
        cached = {str(path.relative_to(self.path)) for path in found if not path.is_dir()}
        try:
            return cached if suffices(cached) else self._list("the files")
        except UnavailableError:
            if cached:
                return cached
            raise

    def matching(self, pattern: str) -> list[str]:
        """The files that fit a shell pattern. Cached ones spare a question to the hub."""
        if self._listing is None and (found := sorted(self.path.glob(pattern))):
            return [str(path.relative_to(self.path)) for path in found]
        names = (name for name in self._list(pattern) if name.count("/") == pattern.count("/"))
        return sorted(name for name in names if PurePosixPath(name).match(pattern))

    def fetch_matching(self, pattern: str, *, may_ask: bool) -> None:
        """Fetches optional files by pattern. With no listing, only `may_ask` lets it ask."""
        try:
            if may_ask or self._listing is not None:
                self.fetch(self.matching(pattern))
        except UnavailableError as error:
            self._go_without([pattern], error)

    def is_known(self, name: str) -> bool:
        """Whether the cache has this file, or records that the commit has none."""
        if self.commit is None:
            return False
        if (self.path / name).is_file():
            return True
        if self._listing is not None:
            return name not in self._listing
        return self._cache.is_marked_absent(self.commit, name)

    def needs_asking(self, name: str) -> bool:
        """Whether only the hub can tell if there is such a file."""
        return self._listing is None and not self.is_known(name)

    def read(self, name: str, start: int, end: int) -> tuple[bytes, int]:
        """A range of a file on the hub, and the file's length. Safe on any thread."""
        return self._ask(
            name, partial(hub_client.read_range, self.name, self.commit, name, start, end)
        )

    def lack_of_space(self, download_bytes: int) -> list[str]:
        """The problem, if the cache's disk cannot take so much."""
        if not download_bytes:
            return []
        folder = next(filter(os.path.exists, (self.path, *self.path.absolute().parents)))
        disk = os.statvfs(folder)
        if download_bytes <= (free := disk.f_bavail * disk.f_frsize) or not disk.f_blocks:
            return []
        return [
            f"The weights need {describe_bytes(download_bytes)} of disk in {folder}, and "
            f"{describe_bytes(free)} is free: make room, or set --download-dir or HF_HOME."
        ]

    def pin(self, fix: str, *, is_whole: bool) -> None:
        """See `Checkpoint.pin_commit`."""
        if is_whole:
            self._adopt()
        self.check_for_update(fix)

    def _adopt(self) -> None:
        """Points the cached branch at this commit, which has started well.

        Until then, later starts keep the commit that did. The client records whichever commit the
        branch has by now, so it is not called if that is yet another.
        """
        if self.may_be_stale or self._cache.commit_of(self._revision) == self.commit:
            return
        with suppress(StartError):
            newest, listing = self._ask(
                "the commit", partial(hub_client.look_up, self.name, self._revision)
            )
            if newest == self.commit:
                self._record(self._revision, listing)
        if self._cache.commit_of(self._revision) != self.commit:
            log.warning(
                f"The cache could not record {self.commit} as {self._revision!r} of {self.name}: "
                f"give --revision {self._revision} at the next start too."
            )

    def check_for_update(self, fix: str) -> None:
        """Starts a thread that warns, a little later, if the branch has a newer commit."""
        if not self.may_be_stale or self._failure or self.path in _checked:
            return
        _checked.add(self.path)
        if not (hub_client.is_set("STOKER_NO_UPDATE_CHECK") or hub_client.offline_variable()):
            timer = threading.Timer(UPDATE_CHECK_SECONDS, self._report_update, [fix])
            timer.name, timer.daemon = "stoker-update-check", True
            timer.start()

    def _report_update(self, fix: str) -> None:
        with suppress(Exception):  # nobody has asked, so a hub that is out of reach is no news
            newest, _ = hub_client.look_up(self.name, self._revision, self._token)
            if newest != self.commit:
                log.warning(
                    f"{self.name} has a newer commit on the hub, {newest}, than the cached "
                    f"{self.commit}, which is being served: to get it, {fix}."
                )

    def _follow_branch(self) -> None:
        try:
            self._resolve(self._revision, "the commit")
        except UnavailableError as error:
            log.warning(
                f"The hub cannot be asked which commit {self._revision!r} of {self.name} is "
                f"({error.reason}): serving the cached {self.commit}."
            )

    def _unknown(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not self.is_known(name)]

    def _go_without(self, names: Sequence[str], error: UnavailableError) -> None:
        wish = "be asked whether {} has {}" if self._listing is None else "give {}'s {}"
        log.warning(
            f"The hub cannot {wish.format(self.name, ', '.join(names))}, which the cache lacks "
            f"({error.reason}): starting without."
        )

    def _list(self, wanted: str) -> frozenset[str]:
        if self._listing is not None:
            return self._listing
        # A commit that is partly cached is completed, even if its branch has moved on.
        return self._resolve(self.commit or self._revision, wanted)

    def _resolve(self, revision: str, wanted: str) -> frozenset[str]:
        commit, listing = self._ask(wanted, partial(hub_client.look_up, self.name, revision))
        self.commit, self._listing = commit, listing
        self.may_be_stale &= revision != self._revision
        if self._cache.commit_of(self._revision) is None:
            self._record(self._revision, listing)
        elif self._cache.listing(commit) is None:
            self._record(commit, listing)
        return listing

    def _record(self, revision: str, listing: frozenset[str]) -> None:
        """Has the client note a revision's commit and files, as it does with any snapshot."""
        first = [name for name in FIRST_FILES if name in listing][:1]
        with suppress(Exception):  # a read-only cache only means asking again next time
            hub_client.with_retries(
                partial(
                    hub_client.snapshot, self.name, revision, first, self._cache.folder, self._token
                )
            )

    def _download(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self._list(name):
                self._ask(
                    name,
                    partial(hub_client.download, self.name, self.commit, name, self._cache.folder),
                )

    def _ask(self, wanted: str, call: Callable[[Token], Answer]) -> Answer:
        """Calls the hub, with errors as sentences. After a failure it is not asked again."""
        if variable := hub_client.offline_variable():
            raise self._out_of_reach(wanted, f"{variable} is set")
        if self._failure is not None:
            raise self._explain(self._failure, wanted)
        try:
            return hub_client.with_retries(partial(call, self._token))
        except Exception as error:  # the client's errors share no base class
            explained = self._explain(error, wanted)
            if isinstance(explained, UnavailableError):
                self._failure = error
            raise explained from error

    def _explain(self, error: Exception, wanted: str) -> StartError:
        from huggingface_hub import errors

        cause = hub_client.cause_of(error)
        if isinstance(cause, errors.GatedRepoError):
            return UnavailableError(
                f"{self.name} is gated: ask for access at https://huggingface.co/{self.name}, "
                "then set HF_TOKEN or --hf-token, or run `hf auth login`.",
                "it is gated, and HF_TOKEN or --hf-token gives no access",
            )
        if isinstance(cause, errors.RevisionNotFoundError):
            problem = f"{self.name} has no revision {self._revision!r}."
            return UnavailableError(problem, "it has no such revision")
        if hub_client.status_of(cause) in (401, 403, 404) or isinstance(
            cause, errors.HFValidationError
        ):
            return UnavailableError(
                f"{self.name} is neither a folder nor a model that the hub will give you: "
                "check the name, and set HF_TOKEN or --hf-token if it is private.",
                "it is gone, or private and HF_TOKEN or --hf-token gives no access",
            )
        if (fault := hub_client.disk_fault(error)) is not None:
            return StartError(
                f"Cannot store {self.name} in {self._cache.folder} ({fault}): "
                "choose another folder with --download-dir or HF_HOME."
            )
        return self._out_of_reach(wanted, (str(cause) or repr(cause)).splitlines()[0].rstrip("."))

    def _out_of_reach(self, wanted: str, reason: str) -> UnavailableError:
        return UnavailableError(
            f"The cache lacks {wanted} of {self.name}, and it cannot be downloaded ({reason}): "
            "let this machine reach the hub, or give a folder instead.",
            reason,
        )


class Versioned:
    """What a `Checkpoint` of any layout knows of commits. One on disk has none."""

    _hub: HubRepository | None

    @property
    def commit(self) -> str | None:
        return self._hub.commit if self._hub else None

    def pin_commit(self, fix: str, *, is_whole: bool) -> None:
        if self._hub is not None:
            self._hub.pin(fix, is_whole=is_whole)


class RemoteFile:
    """A file on the hub, of which only a few bytes are read."""

    fix = "tell its owner, and try another --revision"

    def __init__(self, repository: HubRepository, name: str) -> None:
        self._repository, self._name = repository, name
        self.name = f"{name} of {repository.name} on the hub"
        self.size = 0  # known after a peek
        self._start = b""

    def peek(self, count: int) -> tuple[bytes, int]:
        more, self.size = self._repository.read(self._name, len(self._start), count)
        self._start += more
        return self._start, self.size

    def read(self, offset: int, count: int) -> bytes:
        content, _ = self._repository.read(self._name, offset, offset + count)
        if len(content) < count:
            raise StartError(f"{self.name} was sent only in part: try again.")
        return content
