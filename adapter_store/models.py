"""Finds the base model, and so the catalog's scope, that a request means by its `model_id`."""

from adapter_store.catalog.layout import Scope
from adapter_store.reading.base_model import BaseModel
from adapter_store.settings import StoreSettings
from loradock.errors import FailedPrecondition, InvalidArgument, NotFound
from loradock.names import quote


class BaseModels:
    """Holds the base models that the store was started with. The constructor reads their configs, so it blocks."""

    def __init__(self, settings: StoreSettings) -> None:
        if not settings.model or len(settings.model_id) not in (0, len(settings.model)):
            raise FailedPrecondition("Give at least one --model, and either no --model-id or one for each.")
        self._by_id: dict[str, BaseModel] = {}
        for source, model_id in zip(settings.model, settings.model_id or [""] * len(settings.model), strict=True):
            base = BaseModel.open(source, model_id)
            if not base.id or not base.id.isprintable() or base.id in self._by_id:
                raise FailedPrecondition(
                    f"The model id {quote(base.id)} is not printable, or not unique. Give each --model a --model-id."
                )
            self._by_id[base.id] = base

    @property
    def ids(self) -> list[str]:
        return list(self._by_id)

    def get(self, model_id: str) -> BaseModel:
        """Returns the model with this id. The id may be empty if there is only one."""
        if not model_id and len(self._by_id) == 1:
            return next(iter(self._by_id.values()))
        if model_id in self._by_id:
            return self._by_id[model_id]
        for base in self._by_id.values():
            if base.files.hub_id and "@" in model_id and model_id == base.source:  # the ID@REVISION that it pins
                return base
        known = ", ".join(map(quote, self._by_id))
        if not model_id:
            raise InvalidArgument(f"The store has several base models: {known}. Name one with --model.", "NO_MODEL")
        raise NotFound(f"The store has no base model {quote(model_id)}. It has {known}.", "NO_SUCH_MODEL")

    def scope(self, tenant: str, model_id: str) -> Scope:
        return Scope(tenant, self.get(model_id).id)
