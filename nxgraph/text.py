"""Between prompts and token ids, and from new tokens to text that is safe to show."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nxgraph.errors import Error

_CONTEXT = 8  # tokens; how one is spelt may depend on those before it
_MOST_CHARACTERS_A_TOKEN = 256
_BROKEN = "\ufffd"  # what part of a character decodes as


def split_batch(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a batch."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, list | tuple) and prompts:
        first = prompts[0].tolist() if hasattr(prompts[0], "tolist") else prompts[0]
        if isinstance(first, str | list | tuple):
            return list(prompts), True
    return [prompts], False


def encode(prompt: Any, tokenizer: Any, vocabulary: int, limit: int) -> list[int]:
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(prompt, str | list | tuple):
        raise Error(
            f"a prompt is a string, a list of token ids or a list of chat messages, not {prompt!r:.80}"
        )
    if not prompt:
        raise Error("the prompt is empty")
    is_text = isinstance(prompt, str) or isinstance(prompt[0], Mapping)
    ids = _tokenize(prompt, tokenizer, limit) if is_text else prompt
    if not ids:
        raise Error("the prompt has no tokens")
    if len(ids) > limit:
        raise Error(f"the prompt has {len(ids)} tokens, more than the limit of {limit}")
    for token in ids:
        if not isinstance(token, int | np.integer) or isinstance(token, bool) or not 0 <= token < vocabulary:
            raise Error(f"{token!r:.80} is not a token id: the vocabulary has ids from 0 to {vocabulary - 1}")
    return [int(token) for token in ids]


def require_tokenizer(tokenizer: Any, consequence: str) -> None:
    if tokenizer is None:
        raise Error(f"this model has no tokenizer, so {consequence}")


def _tokenize(prompt: Any, tokenizer: Any, limit: int) -> list[int]:
    require_tokenizer(tokenizer, "prompts must be token ids")
    text = prompt if isinstance(prompt, str) else _templated(prompt, tokenizer)
    if len(text) > limit * _MOST_CHARACTERS_A_TOKEN:
        raise Error(f"the prompt has {len(text)} characters, far more than the limit of {limit} tokens")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"the prompt is not valid text: {error}") from None
    # A template writes its own special tokens, and so may the author of a string.
    has_bos = not isinstance(prompt, str) or bool(
        tokenizer.bos_token and text.startswith(tokenizer.bos_token)
    )
    return list(tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False))


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))


def _templated(messages: Sequence[Any], tokenizer: Any) -> str:
    from jinja2 import TemplateError

    if not all(map(_is_message, messages)):
        raise Error('each chat message is a dict with a "role" and a "content"')
    if not tokenizer.chat_template:
        raise Error("this model has no chat template: pass the prompt as a string")
    lists = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    if not all(isinstance(part, Mapping) and part.get("type") == "text" for parts in lists for part in parts):
        raise Error('nxgraph runs text models: each part of a "content" must have the type "text"')
    try:
        text = str(tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False))
    except (TemplateError, TypeError) as error:
        raise Error(f"the model's chat template refuses these messages: {error}") from None
    if any(parts and str(parts) in text for parts in lists):  # it printed the list, brackets and all
        raise Error('the model\'s chat template takes each "content" as a string, not as a list of parts')
    return text


class Transcript:
    """The text of new tokens as they come. It never releases part of a character or of a stop string."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, list(stops)
        self._context, self._unread = list(prompt[-_CONTEXT:]), list[int]()
        self._held = ""
        self._marks: dict[str, str] = {}  # for the special tokens that stop strings name
        self.stopped = False

    def _decode(self, tokens: Sequence[int], *, specials: bool = False) -> str:
        options = dict(skip_special_tokens=not specials, clean_up_tokenization_spaces=False)
        return str(self._tokenizer.decode(tokens, **options))

    def _in_context(self) -> tuple[list[int], str]:
        """Tokenizers with byte fallback spoil a whole run of bytes if it starts inside a character."""
        for start in range(min(4, len(self._context))):
            if not (text := self._decode(self._context[start:] + self._unread)).startswith(_BROKEN):
                return self._context[start:], text
        return self._context, self._decode(self._context + self._unread)

    def _read(self, *, final: bool) -> str:
        context, after = self._in_context()
        if after.endswith(_BROKEN) and not final:
            return ""
        before, unread, self._unread = self._decode(context), self._unread, []
        if after.startswith(before):
            self._context = unread if after != before else context
            return after[len(before) :]
        self._context = context + unread
        if before.endswith(_BROKEN):  # the prompt ends inside a character, which has at most four bytes
            before = max((self._decode(context[:n]).rstrip(_BROKEN) for n in (None, -1, -2, -3)), key=len)
        return after[len(before) :] if after.startswith(before) else self._decode(unread)

    def _mark(self, tokens: Sequence[int]) -> str:
        """Special tokens leave no text. One in a stop string is matched as a surrogate, which no text has."""
        spelling = self._decode(tokens, specials=True)
        named = [stop for stop in self._stops if spelling and spelling in stop]
        if named and spelling not in self._marks and not self._decode(tokens):
            self._marks[spelling] = chr(0xD800 + len(self._marks))
            self._stops += [stop.replace(spelling, self._marks[spelling]) for stop in named]
        return self._marks.get(spelling, "")

    def feed(self, tokens: Sequence[int], *, final: bool = False) -> str:
        """The text that these tokens release, however grouped. With `final`, nothing is held back."""
        if self._tokenizer is None or self.stopped:
            return ""
        if len(tokens) > 1 and (self._stops or _BROKEN in self._decode(tokens)):
            return "".join(self.feed([token]) for token in tokens) + self.feed([], final=final)
        self._unread = [*self._unread, *tokens]
        text = self._held + (self._read(final=final) or (self._mark(tokens) if self._stops else ""))
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, safe = True, min(found)
        else:
            longest = 0 if final else max(map(len, self._stops), default=0)
            starts = range(max(0, len(text) - longest), len(text))
            safe = next((at for at in starts if any(s.startswith(text[at:]) for s in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe].translate(dict.fromkeys(map(ord, self._marks.values())))
