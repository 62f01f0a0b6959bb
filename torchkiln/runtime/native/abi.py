"""A library's binary interface: its tensors and its symbols."""

import re
import struct
import unicodedata
from dataclasses import dataclass
from pathlib import PurePath

from torchkiln.common.files import PathLike
from torchkiln.common.signature import distinct_names
from torchkiln.runtime.format.metadata import Metadata

MOST_RANK = 16
TENSOR = struct.Struct(f"=Qii{MOST_RANK}q")  # Its data, its dtype, its rank and its shape.
# Programs are compiled with these numbers, so they never change. Zero is no dtype.
DTYPE_CODES = {
    name: code
    for code, name in enumerate(
        ("f32", "f16", "bf16", "f64", "i64", "i32", "i16", "i8", "u64", "u32", "u16", "u8", "bool"),
        start=1,
    )
}

_SUFFIX = re.compile(r"\.so(\.\d+)*$", re.IGNORECASE)
# The keywords of C and C++, and names that their standard headers or ours would clash with.
_RESERVED = re.compile(
    r"align(as|of)|and(_eq)?|asm|auto|bit(and|or)|bool|break|case|catch|char|class|compl|concept"
    r"|const(eval|expr|init)?|continue|co_(await|return|yield)|decltype|default|delete|do|double"
    r"|else|enum|explicit|export|extern|false|float|for|friend|goto|if|inline|int|long|mutable"
    r"|namespace|new|noexcept|not(_eq)?|nullptr|operator|x?or(_eq)?|private|protected|public"
    r"|register|requires|restrict|return|short|(un)?signed|sizeof|static(_assert)?|struct|switch"
    r"|template|this|thread_local|throw|true|try|type(def|id|name|of)|union|using|virtual|void"
    r"|volatile|while|\w+_(cast|t)|main|std|linux|unix|NULL|sem|shm|mq|iconv|kiln_tensor|KILN_\w+"
    r"|abs|clock|div|exit|exp|free|index|log|pow|rand|random|read|remove|select|signal|time|write"
)


def is_library_path(path: PathLike) -> bool:
    return bool(_SUFFIX.search(PurePath(path).name))


def stem_of(path: PathLike) -> str:
    return _SUFFIX.sub("", PurePath(path).name)


def _identifier(text: str) -> str:
    """Drops accents, and spells other letters by their numbers, so that names stay distinct."""
    letters = (x for x in unicodedata.normalize("NFD", text) if not unicodedata.combining(x))
    spelled = "".join(f"u{ord(x):x}" if x.isalnum() and not x.isascii() else x for x in letters)
    return re.sub(r"[^A-Za-z0-9]+", "_", spelled).strip("_")


def prefix_for(path: PathLike) -> str:
    name = _identifier(stem_of(path)) or "model"
    return f"model_{name}" if name[0].isdigit() or _RESERVED.fullmatch(name) else name


@dataclass(frozen=True)
class Names:
    """The symbols of one library."""

    prefix: str
    open: str
    close: str
    reset: str
    entries: list[str]

    def for_python(self, function: str) -> str:
        """Names a function that is not in the header. No other name has two underscores."""
        return f"{self.prefix}__{function}"


def names_of(metadata: Metadata) -> Names:
    assert metadata.library
    words = [
        "open",
        "close",
        "reset",
        *(_identifier(x.name) or "entry" for x in metadata.entry_points),
    ]
    open, close, reset, *entries = (f"{metadata.library}_{word}" for word in distinct_names(words))
    return Names(metadata.library, open, close, reset, entries)
