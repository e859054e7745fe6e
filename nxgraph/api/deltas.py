"""Gathers a stream's pieces into deltas, on the reader's thread."""

from nxgraph.api.completion import Delta
from nxgraph.api.output import Output
from nxgraph.api.text.detokenizer import TokenTexts


class DeltaReader:
    def __init__(self, output: Output) -> None:
        self._output, self._request = output, output.request
        self._is_scored = self._request.params.logprobs is not None
        tokenizer = output.tokenizer if self._is_scored else None
        self._texts = TokenTexts(tokenizer, self._request.known_prompt) if tokenizer else None
        self._pieces: list[str] = []
        self._num_pieces = self._num_sent = self._content_length = self._reasoning_length = 0

    def take(self, piece: str | None, has_more: bool) -> Delta | None:
        """Take a token's text, or None at the end. A reader that has fallen behind gets one larger delta."""
        if piece is not None:
            self._pieces.append(piece)
            self._num_pieces += 1
            if has_more:
                return None
        request, start = self._request, self._num_sent
        tokens = request.tokens[request.prompt_length + start : request.prompt_length + self._num_pieces]
        text, self._pieces = "".join(self._pieces), []
        texts = top_texts = None
        if self._texts:
            texts = self._texts.read(tokens, final=piece is None)
            tokens = tokens[: len(texts)]
        end = self._num_sent = start + len(tokens)
        logprobs, top = request.logprobs[start:end], request.top_logprobs[start:end]
        if self._texts:
            top_texts = self._texts.alternatives(top)
        content, reasoning = self._parsed(text)
        if not (text or content or reasoning or tokens):
            return None
        if not self._is_scored:
            return Delta(text, content, reasoning, tokens)
        return Delta(text, content, reasoning, tokens, logprobs, top, texts, top_texts)

    def _parsed(self, text: str) -> tuple[str, str]:
        """The content and the reasoning that are new."""
        if (message := self._output.message()) is None:
            return text, ""
        content, reasoning = message["content"], message.get("reasoning_content", "")
        new = content[self._content_length :], reasoning[self._reasoning_length :]
        self._content_length, self._reasoning_length = len(content), len(reasoning)
        return new
