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


class Outliving(Override):
    """In `from_pretrained(...).save_pretrained(...)` the model dies before the call.

    So its attributes are held here. That is a cycle, which its death opens: `del model` frees them.
    """

    def __init__(self, owner: Any) -> None:
        attributes, name = vars(owner), self.name
        self.remains: tuple[type, dict[str, Any]] = type(owner), attributes
        self.owner = weakref.ref(owner, lambda _: attributes.pop(name, None))

    def __setstate__(self, state: dict[str, Any]) -> None:
        Outliving.__init__(self, state["owner"])

    def model(self) -> Any:
        """The owner, or a model of what is left of it."""
        if (model := self.owner()) is None:
            cls, attributes = self.remains
            model = object.__new__(cls)
            model.__dict__.update(attributes)
            for override in attributes.values():
                if isinstance(override, Override):
                    override.owner = weakref.ref(model)
        return model
