"""A store's catalog on a real back end, with hooks by which tests make it race or die."""

import asyncio
import hashlib
import threading
import time
from contextlib import suppress
from dataclasses import replace

from adapter_store.catalog import garbage
from adapter_store.catalog.adapters import Catalog, LocalFile, LocalOriginal
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.releases import Releases
from adapter_store.catalog.state import ModelStates
from adapter_store.catalog.transitions import ReleaseOptions
from adapter_store.rpcs.listings import Listings
from adapter_store.validation import Verdict
from loradock.errors import NotFound
from loradock.names import Reference
from loradock.serving.fairness import NO_TENANTS

SCOPE = Scope("tenant", "org/model")
WRITES = ("put_blob", "mark", "swap", "delete", "delete_blob")


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Watched:
    """A real back end that calls `before(method)` and `after(method)` around each call."""

    def __init__(self, backend):
        self.real = backend
        self.before = self.after = lambda method: None

    def __getattr__(self, method):
        def call(*arguments):
            self.before(method)
            result = getattr(self.real, method)(*arguments)
            self.after(method)
            return result

        return call


class Replica(Catalog):
    def __init__(self, backend, folder, max_versions=100, max_tenant_bytes=None):
        super().__init__(Watched(backend), max_versions, max_tenant_bytes)
        self.folder, self.states = folder, ModelStates(self)

    def upload(self, name, content, scope=SCOPE, base_fingerprint="", files=None, **release):
        """The version's number, and whether the name was unchanged. `files` has the original files' contents."""
        verdict = Verdict(digest(content), len(content), "bfloat16", (8,), ("q_proj",), 1, (), (), None, "")
        verdict = replace(verdict, base_fingerprint=base_fingerprint)
        original = files and LocalOriginal("/runs/a", {file: self._spool(data) for file, data in files.items()})
        added = self.add(scope, name, self._spool(content).path, verdict, ReleaseOptions(**release), original)
        return added.found.version.number, added.unchanged

    def _spool(self, content):
        path = self.folder / f"{threading.get_ident()}-{time.monotonic_ns()}"
        path.write_bytes(content)
        return LocalFile(path, len(content), hashlib.sha256(content).hexdigest())

    def original(self, reference):
        """The contents of the version's original files by name, or None if it keeps none."""
        found, _ = self.look_up(SCOPE, Reference.parse(reference), fresh=True)
        original = found.version.original
        return original and {file.name: b"".join(self.read_original(found, file)) for file in original.files}

    def releases(self, name):
        return Releases(self, SCOPE, name)

    def rollback(self, scope, name, number):
        releases = Releases(self, scope, name)
        found = releases.rollback_target(number).found
        releases.roll_back(found.version.number)
        return found

    def content(self, reference, scope=SCOPE):
        with suppress(NotFound):
            return b"".join(self.read_blob(self.resolve(scope, Reference.parse(reference))))

    def remove(self, name):
        self.remove_leftovers(SCOPE, name, self.states.delete(SCOPE, name))

    def changed_since(self, cursor):
        return self.changes.since(SCOPE.model_id, cursor)

    def names(self, scope=SCOPE, size=100):
        names, token, listings = [], "", Listings(self, self.states, NO_TENANTS)
        while True:
            page = asyncio.run(listings.page(scope, size, token, (), include_staged=True))
            names += [adapter.name for adapter in page.adapters]
            if not (token := page.next_page_token):
                listings.close()
                return names

    def gc(self, commit_deadline=0, dry_run=False):
        return garbage.collect(self, [SCOPE], commit_deadline, dry_run)

    def blob_count(self):
        return len(list(self.backend.blobs(SCOPE.blobs)))

    def once(self, when, method, action):
        """Runs `action` before or after the next call of one of the back end's methods."""

        def hook(called):
            if called == method:
                setattr(self.backend, when, lambda method: None)
                action()

        setattr(self.backend, when, hook)


class Killed(BaseException):
    pass


def die():
    raise Killed
