"""The CPU levels that a module holds code for, and the choice among them."""

import dataclasses
import functools

import numpy as np

from torchkiln.common.cpus import host_architecture, host_features
from torchkiln.runtime.format.archive import Archive
from torchkiln.runtime.format.metadata import Level, Metadata
from torchkiln.runtime.memory.caching_allocator import as_compiled


@dataclasses.dataclass
class LevelCode:
    """One level of a module. A module for a GPU has one too."""

    archive: Archive
    number: int

    @property
    def description(self) -> Level | Metadata:
        return self.archive.metadata.levels[self.number]

    @property
    def hardware(self) -> dict:
        return self.description.hardware

    @property
    def image(self) -> np.ndarray:
        return self._own_image if self.number else self.archive.image

    @functools.cached_property
    def _own_image(self) -> np.ndarray:
        stored = self.archive.metadata.higher_levels[self.number - 1].image
        return self.archive.fetch(stored) if stored else self.archive.image

    @property
    def embedded_weights(self) -> dict[str, np.ndarray]:
        places = self.description.weight_places.items()
        return {name: self.image[start : start + size] for name, (start, size) in places}

    @property
    def missing_features(self) -> list[str]:
        return [x for x in self.hardware.get("features", ()) if x not in host_features()]

    @property
    def runs_here(self) -> bool:
        is_native = self.hardware.get("architecture") == host_architecture()
        return is_native and not self.missing_features


def levels_of(archive: Archive) -> list[LevelCode]:
    """Lists them from the least capable."""
    return [LevelCode(archive, x) for x in range(len(archive.metadata.levels))]


def best_level(archive: Archive) -> LevelCode:
    """Returns the most capable level that runs here, or else the first."""
    levels = levels_of(archive)
    return next((x for x in reversed(levels) if x.runs_here), levels[0])


def add_level(archive: Archive, other: Archive) -> None:
    """Adds the code of a module that takes this one's weights as its parameters."""
    own = other.metadata
    host_program = own.host_program and archive.store("host", other.fetch(own.host_program))
    image = archive.store("image", np.frombuffer(b"".join(as_compiled(other.image)), np.uint8))
    facts = own.hardware, own.verification, own.kernels, own.prepared, own.weight_places
    archive.metadata.higher_levels.append(Level(*facts, host_program, image))
