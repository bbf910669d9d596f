"""A version together with the name and the tenant that it belongs to."""

from dataclasses import dataclass

from adapter_store.catalog.layout import Scope
from adapter_store.catalog.manifest import Version


@dataclass(frozen=True)
class Found:
    """A version, and whose it is."""

    scope: Scope
    name: str
    version: Version

    @property
    def blob(self) -> str:
        """The key of its packed file."""
        return self.scope.blob(self.name, self.version.upload_id)

    @property
    def blobs(self) -> list[str]:
        """The keys of its packed file, and then of its original files."""
        return [self.scope.blob(self.name, upload_id) for upload_id in self.version.upload_ids]
