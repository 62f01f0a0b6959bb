"""Small random checkpoints, laid out as the published ones are."""

import string

import tokenizers
import torch
import transformers

TEMPLATE = (
    "{{ mood }}{% for x in tools or [] %}[{{ x.function.name }}]{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
_TOKENS = {"vocab_size": 259, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 700,
    "initializer_range": 0.2,  # With smaller weights, greedy text would repeat one token.
}
_GROUPED = _DECODER | {"num_key_value_heads": 2, "head_dim": 16}
_BOTH = {"d_model": 64, "init_std": 0.2, "decoder_start_token_id": 1} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 96))
}
SETTINGS = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "qwen3": _GROUPED,
    "gemma": _GROUPED,
    "phi3": _GROUPED | {"sliding_window": 8},
    "gemma2": _GROUPED | {"sliding_window": 8},
    "gemma3_text": _GROUPED | {"sliding_window": 8},
    "phi": _GROUPED,
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "gpt_oss": _GROUPED | {"num_local_experts": 6, "sliding_window": 8},
    "gpt2": _DECODER,
    "gptj": _DECODER | {"rotary_dim": 8},
    "gpt_neox": _DECODER,
    "opt": _DECODER | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "bloom": _DECODER,
    "falcon": _DECODER,
    "mamba": _DECODER,
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_heads": 4, "decoder_start_token_id": 0}
    | {"num_layers": 2, "num_decoder_layers": 2},
    "bart": _BOTH,
    "marian": _BOTH,
}


def small_model(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **_TOKENS | SETTINGS[kind] | changes)
    head = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()


def byte_tokenizer():
    bytes = tokenizers.pre_tokenizers.ByteLevel
    words = ["<pad>", "<s>", "</s>", *sorted(bytes.alphabet())]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(words)}, []))
    made.pre_tokenizer, made.decoder = (
        bytes(add_prefix_space=False),
        tokenizers.decoders.ByteLevel(),
    )
    special = dict(zip(("pad_token", "bos_token", "eos_token"), words))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, chat_template=TEMPLATE, **special
    )


def greedy(model, prompt, count, **settings):
    """transformers' new tokens."""
    ids = torch.tensor([prompt])
    (tokens,) = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, **settings
    ).tolist()
    return tokens[1 if model.config.is_encoder_decoder else len(prompt) :]


def small_encoder(folder, head="Model", **changes):
    """Saves a BERT, with a cased tokenizer that knows each letter."""
    letters = list(string.ascii_letters + ".:")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(
        vocabulary, do_lower_case=False, model_max_length=64
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(words), "num_hidden_layers": 1, "max_position_embeddings": 64}
    torch.manual_seed(0)
    config = transformers.BertConfig(**sizes, initializer_range=0.3, **changes)
    getattr(transformers, f"Bert{head}")(config).save_pretrained(folder)
    return f"hf:{folder}"


def small_whisper(**changes):
    parts = (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    sizes = {f"{x}_{y}": n for x in ("encoder", "decoder") for y, n in parts}
    tokens = {"decoder_start_token_id": 51, **{f"{x}_token_id": 50 for x in ("bos", "eos", "pad")}}
    config = transformers.WhisperConfig(
        vocab_size=1557, d_model=32, init_std=0.3, begin_suppress_tokens=None, **sizes, **tokens
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(**tokens, **changes)
    return model
