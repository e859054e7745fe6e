"""From prompts and the keywords of `generate` to generations that are ready to start."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nxgraph.api.constraints.matching import Constraints
from nxgraph.api.generation import Generation
from nxgraph.api.output import Output
from nxgraph.api.requests import RequestMaker
from nxgraph.api.settings import Settings, for_prompts, per_prompt, stop_strings
from nxgraph.api.text import chat_template, tools
from nxgraph.api.text.frozen_tokenizer import require_tokenizer
from nxgraph.api.text.message_parser import MessageParser
from nxgraph.api.text.prompts import is_chat, to_python
from nxgraph.api.text.response_templates import response_template
from nxgraph.engine.request import Request
from nxgraph.errors import Error


class Preparer:
    def __init__(self, requests: RequestMaker) -> None:
        self._requests, self._engine, self._tokenizer = requests, requests.engine, requests.encoder.tokenizer
        self._constraints = Constraints(self._tokenizer, self._engine.programs.model.vocab_size)

    def prepare(
        self,
        batch: Sequence[Any],
        settings: Mapping[str, Any],
        defaults: Mapping[str, Any],
        *,
        streaming: bool,
        return_errors: bool = False,
    ) -> list[Generation | Error]:
        """A generation for each prompt, not yet submitted. `defaults` is the generation config."""
        each, limit = per_prompt(Settings, settings, len(batch)), self._engine.max_length
        requests = self._requests.each(batch, each, continue_final_message=True, return_errors=return_errors)
        rooms = [0 if isinstance(request, Error) else limit - len(request.tokens) for request in requests]
        known = [0 if isinstance(request, Error) else len(request.known_prompt) for request in requests]
        vocab_size = self._engine.programs.model.vocab_size
        all_params = for_prompts(each, defaults, rooms, limit, vocab_size=vocab_size, known_lengths=known)
        prepared: list[Generation | Error] = []
        for prompt, request, given, params in zip(batch, requests, each, all_params, strict=True):
            if isinstance(request, Error):
                prepared.append(request)
            else:
                request.params = params
                prepared.append(self._generation(prompt, request, given, defaults, streaming=streaming))
        return prepared

    def _generation(
        self,
        prompt: Any,
        request: Request,
        given: Mapping[str, Any],
        defaults: Mapping[str, Any],
        *,
        streaming: bool,
    ) -> Generation:
        request.constraint = self._constraints.of(request, given)
        # The checkpoint's stop strings could cut a constrained text short.
        stops = () if request.constraint else stop_strings(given.get("stop"), defaults, self._tokenizer)
        if stops:
            require_tokenizer(self._tokenizer, "it cannot stop at a string")
        output = Output(
            self._engine,
            request,
            self._tokenizer,
            stops,
            streaming=streaming,
            # A constraint does not count the text of an EOS either, if that is an ordinary token.
            stop_tokens=set(
                request.params.eos if request.constraint else to_python(given.get("stop_token_ids", ()))
            ),
            make_parser=self._parser_for(prompt, request, given),
        )
        return Generation(self._engine, output)

    def _parser_for(
        self, prompt: Any, request: Request, given: Mapping[str, Any]
    ) -> Callable[[], MessageParser] | None:
        """Only a chat's answer is parsed. A constrained one is all content, even after an open `<think>`."""
        if request.constraint or not self._tokenizer or not is_chat(prompt):
            return None
        schemas = tools.schemas(given.get("tools"))
        if not (template := response_template(self._tokenizer, has_tools=bool(schemas))):
            return None
        return functools.partial(
            MessageParser,
            self._tokenizer,
            template,
            request.known_prompt,
            schemas,
            eos=request.params.eos,
            is_continued=chat_template.is_answered(prompt),
        )
