"""Reading an audio file."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.common.files import PathLike
from torchkiln.runtime.extra import library
from torchkiln.runtime.generation.prompts import check_duration


def _frames_of(av: Any, media: Any) -> Iterator[Any]:
    """Yields the decoded frames.

    As a player does, it passes over what is not audio, such as a tag.
    """
    for packet in media.demux(audio=0) if media.streams.audio else ():
        with contextlib.suppress(av.InvalidDataError):
            yield from packet.decode()


def _format_of(frame: Any) -> tuple[object, ...]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def read_audio(path: PathLike, rate: int, opened: BinaryIO | None = None) -> np.ndarray:
    """Returns the mean of its channels, at `rate` samples a second.

    If the file is already `opened`, the path only names it in errors.
    """
    av = library("av", "reading audio")
    pieces, count = [], 0
    try:
        # Given a name, FFmpeg would take it for a URL. Nor may a playlist send it elsewhere.
        options = {"options": {"protocol_whitelist": ""}, "metadata_errors": "replace"}
        with opened or open(path, "rb") as file, av.open(file, "r", **options) as media:
            # Files that were joined may change their rate or their channels on the way.
            for _, frames in itertools.groupby(_frames_of(av, media), _format_of):
                resampler = av.AudioResampler("fltp", rate=rate)
                for frame in itertools.chain(frames, [None]):
                    for resampled in resampler.resample(frame):
                        pieces.append(resampled.to_ndarray().mean(0))
                        check_duration(count := count + resampled.samples, rate)
    except (OSError, ValueError, av.FFmpegError) as error:
        reason = getattr(error, "strerror", None) or error
        raise KilnError(f"cannot read {path} as audio: {reason}.") from None
    if not count:
        raise KilnError(f"{path} holds no audio.")
    return np.concatenate(pieces)
