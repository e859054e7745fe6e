"""A chat model with random weights, small enough to answer thousands of requests in minutes."""

import shutil
from pathlib import Path

import tokenizers
import transformers

from benchmarks import random_models
from benchmarks.common import ROOT

VOCAB_SIZE = 512
TEXT = (ROOT / "benchmarks" / "prompts" / "questions.txt").read_text()
_LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
EOS = 0


def write(folder: Path) -> Path:
    """Half of its tokens are single bytes, so its answers often split a character."""
    shutil.copytree(random_models.checkpoint("serving", _LLAMA), folder, dirs_exist_ok=True)
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<|im_end|>", "<|im_start|>"]
    trained.train_from_iterator(
        [TEXT], VOCAB_SIZE, min_frequency=1, show_progress=False, special_tokens=special
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(trained.to_str()),
        eos_token=special[EOS],
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=EOS).save_pretrained(folder)
    return folder
