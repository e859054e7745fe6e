"""An image, audio or video in a chat is refused, and never dropped."""

import json

import harness
import numpy as np
import pytest
import tiny
import torch
from chats import make_tokenizer

import nxgraph as nx
from nxgraph import cli
from nxgraph.api.text.prompts import PromptEncoder

# It prints whatever it is given, so no message is refused merely for being lost.
PRINTS_ALL = "{% for m in messages %}{{ m }}{% endfor %}"
TEXT = {"type": "text", "text": "a"}
TYPES = [
    "image",
    "image_url",
    "input_image",
    "Image",
    "audio",
    "audio_url",
    "input_audio",
    "video",
    "video_url",
]
KEYS = ["image", "image_url", "audio", "input_audio", "video", "inline_data", "fileData"]


class Picture:
    """Like a PIL image."""

    __array_interface__ = np.zeros((2, 2)).__array_interface__


def encode(message):
    tokenizer = make_tokenizer(template=PRINTS_ALL)
    return PromptEncoder(tokenizer, len(tokenizer), 10_000).encode(
        [{"role": "user", "content": "a"}, message]
    )


def messages():
    for role in ("system", "user", "assistant", "tool"):
        yield from ({"role": role, "content": [TEXT, {"type": kind, "url": "a"}]} for kind in TYPES)
        yield {"role": role, "content": {"type": "image", "url": "a"}}
        yield {"role": role, "content": [TEXT, Picture()]}
        yield {"role": role, "content": "a", "images": ["a"]}
    for key in KEYS:
        yield {"role": "user", "content": [{key: "a"}]}
        yield {"role": "user", "content": [TEXT | {key: Picture()}]}
    yield {"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}
    yield {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "image"}]}]}
    yield {"role": "assistant", "content": "a", "audio": {"id": "a"}}


def test_every_spelling_of_a_part_that_is_not_text_is_refused():
    for message in messages():
        with pytest.raises(nx.Error, match="runs text models, and message 1 "):
            encode(message)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": "an image", "images": [], "audio": None},
        {"role": "user", "content": [TEXT | {"image": None}]},
        {"role": "tool", "content": [{"image": "nginx:latest"}]},
    ],
)
def test_empty_fields_and_a_tools_data_are_not_media(message):
    assert len(encode(message)) > 10


@pytest.mark.parametrize("option", ["--messages", "--prompts"])
def test_the_command_line_refuses_it(tmp_path, capfd, option):
    harness.save(tmp_path, "llama")
    make_tokenizer(template=PRINTS_ALL).save_pretrained(tmp_path)
    chat = [{"role": "user", "content": [TEXT, {"image": "a.png"}]}]
    (tmp_path / "in.json").write_text(json.dumps(chat if option == "--messages" else {"messages": chat}))
    assert cli.run(["generate", str(tmp_path), option, str(tmp_path / "in.json")]) != 0
    assert "runs text models" in "".join(capfd.readouterr())


def test_the_adapter_refuses_pixels_and_the_token_that_stands_for_them(saved):
    folder, reference = saved("mistral3")
    with harness.load(folder) as model:
        lm, ids = model.as_transformers(), torch.tensor([[1, 2, 3]])
        assert lm.generate(ids, max_new_tokens=3)[0, 3:].tolist() == tiny.greedy(reference, [1, 2, 3], 3)
        for call in (lm, lm.generate):
            with pytest.raises(nx.Error, match="pixel_values"):
                call(ids, pixel_values=torch.zeros(1, 3, 4, 4))
        with pytest.raises(nx.Error, match="placeholder of an image"):
            lm.generate(torch.tensor([[1, reference.config.image_token_id]]), max_new_tokens=3)
