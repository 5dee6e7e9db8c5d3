import json

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors

from deepinfer_core.text import Tokenizer


def save(folder, backend, **config):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def byte_folder(tmp_path_factory):
    """Byte-level BPE with a few merges, and the tags that reasoning models have."""
    merges = [("g", "o"), ("Ġ", "E"), ("ĠE", "N"), ("a", "b"), ("ab", "a"), ("b", "ç")]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    backend = tokenizers.Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<|User|>"])
    return save(tmp_path_factory.mktemp("byte"), backend, eos_token="<|end|>")


@pytest.fixture(scope="session")
def piece_folder(tmp_path_factory):
    """SentencePiece as Llama 2 has it: a space before the first word, and bytes as a fallback."""
    merges = [("▁", "a"), ("▁a", "b")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["▁", "a", "b", "▁a", "▁ab"]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    backend.add_special_tokens(["<unk>", "<s>", AddedToken("</s>", rstrip=True, special=True)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    folder = tmp_path_factory.mktemp("piece")
    return save(folder, backend, bos_token="<s>", eos_token={"content": "</s>"})


@pytest.fixture(scope="session")
def byte_tokenizer(byte_folder):
    return Tokenizer.load(byte_folder)


@pytest.fixture(scope="session")
def piece_tokenizer(piece_folder):
    return Tokenizer.load(piece_folder)
