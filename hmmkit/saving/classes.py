"""Which of the user's classes a name in a file stands for."""

from collections.abc import Iterable

from .. import registry
from ..quoting import quote

# Only what the user registered. If classes in use counted, a file would open or not according to
# what had run before.
_registered: dict[str, type] = {}


def origin_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def register(cls: registry.Class) -> registry.Class:
    """Let `hk.load` rebuild instances of `cls`, and `jax.jit` and the like take them as arguments.

    It can be used as a decorator. A class that is defined again replaces its earlier self.
    """
    _registered[origin_of(cls)] = registry.register(cls)
    return cls


class UserClasses:
    """Matches by name, so that a class may move. Its origin tells two of one name apart."""

    def __init__(self, given: Iterable[type]) -> None:
        self.given = [given] if isinstance(given, type) else list(given)
        self.origins: dict[type, str] = {}
        for cls in self.given:
            if not isinstance(cls, type):
                raise TypeError(f"classes must hold classes, not {quote(cls)}.")

    def find(self, name: str, origin: str) -> type:
        given, registered = (
            {cls for cls in classes if cls.__name__ == name}
            for classes in (self.given, _registered.values())
        )
        if not given and not registered:
            raise ValueError(
                f"the class {name} (from {origin}) is not known. Pass it as "
                f"hk.load(path, classes=[{name}]), or call hk.register({name})."
            )
        named = given or registered
        cls, *others = [cls for cls in named if origin_of(cls) == origin] or named
        if others or self.origins.setdefault(cls, origin) != origin:
            raise ValueError(
                f"more than one class is named {name}, and none is clearly {origin}. Pass "
                "`classes` with one class for each that the file holds."
            )
        return cls
