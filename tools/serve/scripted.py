"""A tiny checkpoint that gives fixed answers, one turn after another, through the real engine.

Its layers add nothing, so each token follows from the last one alone. Every stretch of an answer's text is
a token of its own that no merge reaches. Where a marker has several successors the earliest is likeliest,
and a repetition penalty passes over those that the conversation already holds. So the model goes on to its
next answer only if the last one comes back to it, in the tokens that it wrote.
"""

import json
import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from harness import synthesise

SHAPES: dict[str, dict[str, object]] = {
    "glm5": {"num_hidden_layers": 1, "indexer_types": ["full"], "index_n_heads": 1},
    "deepseek_v4": {"num_hidden_layers": 2, "compress_ratios": [0, 128], "num_attention_heads": 2},
}
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_LEVEL = {b: b for b in VISIBLE} | {b: 256 + i for i, b in enumerate(sorted({*range(256)} - {*VISIBLE}))}


def call(fixture: str, name: str, key: str, value: str) -> str:
    """A call with one string argument, as the family writes it."""
    if fixture == "glm5":
        return f"<tool_call>{name}<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>"
    tag = "\uff5cDSML\uff5c"
    argument = f'<{tag}parameter name="{key}" string="true">{value}</{tag}parameter>'
    return (
        f'\n\n<{tag}tool_calls>\n<{tag}invoke name="{name}">\n{argument}\n</{tag}invoke>\n</{tag}tool_calls>'
    )


def new_tokens(text: str, vocab: dict[str, int]) -> list[int]:
    """Adds `text` to the vocabulary in pieces that are not yet in it."""
    rest, ids = text.encode().decode("latin-1").translate(BYTE_LEVEL), []
    while rest:
        sizes = [n for n in range(4, len(rest) - 1) if rest[n:] not in vocab] + [len(rest)]
        size = next(n for n in sizes if rest[:n] not in vocab)
        ids.append(vocab.setdefault(rest[:size], len(vocab)))
        rest = rest[size:]
    return ids


def write_vocabulary(model: Path, answers: list[str], stop: int) -> dict[int, list[int]]:
    """Returns each token's successors, the earliest first."""
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    markers = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocab = {text: i for text, i in tokenizer["model"]["vocab"].items() if i < 256}
    successors: dict[int, list[int]] = {}
    for answer in answers:
        ids = [markers["<think>"]]
        for piece in re.split("(" + "|".join(map(re.escape, markers)) + ")", answer):
            ids += [markers[piece]] if piece in markers else new_tokens(piece, vocab)
        for before, after in pairwise([*ids, stop]):
            earlier = successors.setdefault(before, [])
            assert all(i == after or i not in markers.values() for i in earlier), "put text after the marker"
            if after not in earlier:
                earlier.append(after)
    vocab |= {f"unused{i}": i for i in range(len(vocab), min(markers.values()))}
    tokenizer["model"] |= {"vocab": vocab, "merges": []}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    return successors


def write_weights(shard: Path, successors: dict[int, list[int]]) -> None:
    data = bytearray(shard.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    for name, tensor in json.loads(data[8:start]).items():
        is_embedding, is_head = "embed" in name, name.endswith("head.weight")
        if not (is_embedding or is_head or name.endswith("norm.weight")):
            continue
        values = np.zeros(tensor["shape"], np.float32)
        if is_embedding:
            values[:, -1] = 1  # any other token, which has no successor
            for column, token in enumerate(successors):
                values[token] = np.arange(values.shape[1]) == column
        elif is_head:
            for column, following in enumerate(successors.values()):
                values[following, column] = 96 - 2 * np.arange(len(following))
        elif "layers." not in name:
            values[:] = 1
        words = values if tensor["dtype"] == "F32" else (values.view(np.uint32) >> 16).astype(np.uint16)
        begin, end = tensor["data_offsets"]
        data[start + begin : start + end] = words.tobytes()
    shard.write_bytes(data)


def scripted(fixture: str, folder: Path, *answers: str) -> Path:
    """Each answer is what the model writes after a prompt that ends with <think>."""
    model = synthesise(fixture, folder, max_position_embeddings=1 << 18, **SHAPES[fixture])
    settings = json.loads((model / "generation_config.json").read_text())
    (model / "generation_config.json").write_text(json.dumps(settings | {"repetition_penalty": 2}))
    successors = write_vocabulary(model, list(answers), int(np.ravel(settings["eos_token_id"])[0]))
    for shard in model.glob("*.safetensors"):
        write_weights(shard, successors)
    return model
