"""Small tokenizers, and chat templates in the shapes that popular models use."""

import functools
import string

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIAL = [
    "<s>",
    "</s>",
    "<|open|>",
    "<|body|>",
    "<|close|>",
    "[INST]",
    "[/INST]",
    "<|user|>",
    "<|assistant|>",
]
MARKERS = ["<think>", "</think>", "<call>"]  # These are added tokens, but not special ones.
KINDS = ["byte_level", "metaspace", "prepend", "unigram"]

PLAIN = (
    "{% for m in messages %}{{ '<|open|>' + m.role + '\\n' + m.content + '<|close|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)

TEMPLATES = {
    # It trims, quotes tool results as JSON, and drops the content beside a tool call.
    "llama3": """{{ bos_token }}{% if tools %}{{ tools | tojson(indent=2) }}{% endif %}
{% for m in messages %}<|open|>{{ m.role }}<|body|>{{ '\\n\\n' }}
{%- if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}
{%- elif m.role == 'tool' %}{{ m.content | tojson }}
{%- else %}{{ m.content | trim }}{% endif %}<|close|>{% endfor %}
{% if add_generation_prompt %}<|open|>assistant<|body|>{{ '\\n\\n' }}{% endif %}""",
    # It ignores unknown roles and content that is not a string, and keeps only the last turn's reasoning.
    "qwen3": """{% for m in messages %}
{% set text = m.content if m.content is string else '' %}
{% if m.role == 'assistant' %}
{% set inline = text.split('</think>')[0].split('<think>')[-1] if '</think>' in text %}
{% set thought = m.reasoning_content or inline %}
<|open|>assistant
{% if loop.last and thought %}<think>{{ thought }}</think>{% endif %}
{{ text.split('</think>')[-1].lstrip('\\n') }}
{%- for call in m.tool_calls or [] %}<call>{{ call.function.name }} {{ call.function.arguments | tojson }}
{%- endfor %}<|close|>
{% elif m.role in ['system', 'user', 'tool'] %}
<|open|>{{ m.role }}
{{ text }}<|close|>
{% endif %}{% endfor %}
{% if add_generation_prompt %}<|open|>assistant
{% endif %}""",
    # It puts the system message into the first turn, renames the assistant, and trims each part.
    "gemma": """{{ bos_token }}{% set system = messages[0].role == 'system' %}
{% for m in messages[system | int:] %}<|open|>{{ 'model' if m.role == 'assistant' else m.role }}
{% if system and loop.first %}{{ messages[0].content + '\\n\\n' }}{% endif %}
{% if m.content is string %}{{ m.content | trim }}
{%- else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}<|close|>
{% endfor %}{% if add_generation_prompt %}<|open|>model
{% endif %}""",
    # It has no generation prompt, puts the system message into the last user turn, and refuses other roles.
    "mistral": """{{ bos_token }}{% set system = messages[0].role == 'system' %}
{% for m in messages[system | int:] %}
{% if m.role == 'user' %}[INST] {% if system and loop.revindex < 3 %}
{{ messages[0].content + '\\n\\n' }}{% endif %}
{{ m.content + '[/INST]' }}
{%- elif m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}
{%- else %}{{ raise_exception('Unknown role ' + m.role) }}{% endif %}{% endfor %}""",
    # It builds special tokens from the role.
    "phi": """{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + '<|close|>' }}{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}""",
}


def _byte_level():
    merges = [("Ġ", "a"), ("Ġ", "<"), ("<", "|"), ("|", ">"), ("Ċ", "Ċ"), ("a", "b")]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return core


def _sentencepiece(kind):
    merges = [("▁", "a"), ("▁", "<"), ("<", "|"), ("|", ">"), ("▁", "▁"), ("a", "<"), (">", "b")]
    words = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁"]
    words += [*string.ascii_letters, *string.digits, *string.punctuation, *map("".join, merges)]
    if kind == "unigram":
        core = Tokenizer(models.Unigram([(word, -1.0) for word in words], 0, byte_fallback=True))
    else:
        core = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, merges, byte_fallback=True))
    if kind == "prepend":
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return core


def new_tokenizer(kind="byte_level", template=PLAIN, special=SPECIAL):
    core = _byte_level() if kind == "byte_level" else _sentencepiece(kind)
    core.add_special_tokens(special)
    core.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    bos = [("<s>", core.token_to_id("<s>"))]
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


@functools.cache
def make_tokenizer(kind="byte_level", template=PLAIN):
    """A tokenizer that tests share, and must not change."""
    return new_tokenizer(kind, template)
