"""What a module that generates carries beside its code. docs/format.md specifies each field."""

from dataclasses import dataclass, field

# The entry points. `PREFILL` takes up to `Generation.chunk` tokens, and `DECODE` one.
PREFILL, DECODE, ENCODE, LISTEN = "main", "decode", "encode", "listen"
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
