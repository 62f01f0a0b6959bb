"""What a module that generates carries beside its code. docs/format.md specifies each field."""

from dataclasses import dataclass, field

# The entry points. `PREFILL` takes up to `Generation.chunk` tokens, and `DECODE` one.
PREFILL, DECODE, ENCODE, LISTEN = "main", "decode", "encode", "listen"
PLACES, WINDOW_PLACES, SOURCE_PLACES = "places", "window_places", "source_places"
MOST_BATCH = 256
MOST_AUDIO_SECONDS = 4 * 3600


@dataclass(frozen=True)
class Settings:
    """A checkpoint's generation config, under transformers' names."""

    eos_token_id: list[int] = field(default_factory=list)
    stop_strings: list[str] = field(default_factory=list)
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    sequence_bias: list[tuple[list[int], float]] = field(default_factory=list)
    exponential_decay_length_penalty: tuple[int, float] | None = None
    encoder_repetition_penalty: float = 1.0
    encoder_no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: list[list[int]] = field(default_factory=list)
    forced_bos_token_id: int | None = None
    forced_eos_token_id: list[int] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    renormalize_logits: bool = False


@dataclass(frozen=True)
class Speech:
    """The audio settings and special tokens of a model of Whisper's kind."""

    sampling_rate: int
    hop: int  # Samples from one frame to the next.
    frames: int  # In the window that the encoder takes.
    frames_per_timestamp: int
    # The tokens that open a transcript. None stands for the likeliest of `languages`.
    opening: list[int | None]
    languages: list[int]
    no_timestamps: int  # The timestamps are the tokens after it.
    latest_first_timestamp: int | None
    language_codes: dict[str, str] = field(default_factory=dict)  # By English name.


@dataclass(frozen=True)
class Paging:
    """A cache that several texts share. Each call names the row that holds each of its tokens.

    Row 0 of each pool is never a token's. It pads the shorter texts of a step, on the left.
    """

    batch: int  # The most texts in a step.
    window: int | None  # If some layers see only so many tokens.
    source: int | None  # The most tokens that the encoder gives for one text, if there is one.
    needs_equal_lengths: bool = False  # The model takes one position for all texts of a step.

    def rows(self, context: int, chunk: int) -> dict[str, int]:
        """Returns the size of each pool, by the name of the input that indexes it."""
        sizes = {
            PLACES: self.batch * context,
            WINDOW_PLACES: self.window and self.batch * (self.window + 1) + chunk,
            SOURCE_PLACES: self.source and self.batch * self.source,
        }
        return {name: 1 + size for name, size in sizes.items() if size}


@dataclass(frozen=True)
class Generation:
    context: int
    chunk: int
    vocabulary: int
    settings: Settings
    decoder_start: int | None = None  # If the prompt goes to an encoder.
    speech: Speech | None = None
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # That a template may name.
    cleans_spaces: bool = False  # The tokenizer's `clean_up_tokenization_spaces`.
    tool_template: str | None = None  # For a chat with tools, if that has one of its own.
    paging: Paging | None = None

    @property
    def batch(self) -> int:
        return self.paging.batch if self.paging else 1
