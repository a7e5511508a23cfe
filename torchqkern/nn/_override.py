"""Gives one model a method of its own, and leaves its class alone."""

import inspect
import weakref
from typing import Any, ClassVar


class Override:
    """Kept in the model under `name`. A bound method there would be a cycle, past `del model`."""

    name: ClassVar[str]

    def __init__(self, owner: Any) -> None:
        self.owner: Any = weakref.ref(owner)

    @classmethod
    def install(cls, owner: Any) -> bool:
        """Tells whether the owner has it now. Another library's override stays."""
        return isinstance(vars(owner).setdefault(cls.name, cls(owner)), cls)

    def __getstate__(self) -> dict[str, Any]:
        return {"owner": self.owner()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.owner = weakref.ref(state["owner"])

    @property
    def __signature__(self) -> inspect.Signature:
        """transformers reads from signatures which arguments a model takes."""
        owner = self.owner()
        return inspect.signature(getattr(type(owner), self.name).__get__(owner))

    def original(self, *args: Any, **options: Any) -> Any:
        owner = self.owner()
        return getattr(type(owner), self.name)(owner, *args, **options)
