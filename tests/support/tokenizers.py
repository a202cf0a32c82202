"""Small tokenizers trained on the spot, whose tokens merge across every joint of a prompt."""

import json
from functools import cache

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% if tools %}{{ tools[0].function.description }}{% endif %}"
    "{% if documents %}{{ documents[0].text }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NO_SYSTEM_ROLE = (
    "<s>{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}{{ m.content }}</s>"
    "{% endif %}{% endfor %}"
)
CONTROLS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]

_CORPUS = [
    'Text: "My card was charged twice."\n\nWhich allowed values match this text best?',
    'The text:\n"sample"\n\nThe answer:\n{\n"time": "timer", "stars": 10, "urgent": true}\n\n',
    '{"category": "billing", "urgent": false, "stars": 1, "kind": "time"} [/INST] {"a": -0.5}',
    'The best match for kind is "timer". The stars is 10. The urgent is true. system user\n',
    "Field: allowed values, a number from 1 to 100 in steps of 5.  Привет 你好 low medium high",
] * 4
# Qwen's and Llama 3's rule: punctuation keeps the newlines after it, and may lead a word.
_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@cache
def byte_level(template=CHATML):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    _train(tokenizer, 400, CONTROLS, initial_alphabet=alphabet)
    return _wrap(tokenizer, template)


@cache
def sentencepiece(template=NO_SYSTEM_ROLE, *, legacy=False):
    """As Llama 2's: no splitting into words, a space marker in front, and byte fallback.

    A legacy tokenizer puts the marker after every control token too.
    """
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    _train(trained, 500, CONTROLS + [f"<0x{byte:02X}>" for byte in range(256)], max_token_length=6)
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]

    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, byte_fallback=True))
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(CONTROLS)
    return _wrap(tokenizer, template)


def _train(tokenizer, size, controls, **options):
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=controls, show_progress=False, **options
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)


def _wrap(tokenizer, template):
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=template,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
    )
