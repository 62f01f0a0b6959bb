"""Reading an audio file."""

import itertools

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.common.files import PathLike
from torchkiln.runtime.generation.extra import library
from torchkiln.runtime.generation.prompts import check_duration


def read_audio(path: PathLike, rate: int) -> np.ndarray:
    """The mean of its channels, at `rate` samples a second."""
    av = library("av", "reading audio")
    resampler, pieces, count = av.AudioResampler("fltp", rate=rate), [], 0
    try:
        # Given a name, FFmpeg would take it for a URL. Nor may a playlist send it elsewhere.
        with open(path, "rb") as file, av.open(file, options={"protocol_whitelist": ""}) as media:
            frames = media.decode(audio=0) if media.streams.audio else ()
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
