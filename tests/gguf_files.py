"""The GGUF fixtures, which llama.cpp wrote, and edited copies of them."""

from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parent / "fixtures" / "gguf"
FILES = {
    "llama": FIXTURES / "llama/llama-bf16.gguf",
    "mistral": FIXTURES / "mistral/mistral-Q4_K_M-00001-of-00002.gguf",
    "qwen2": FIXTURES / "qwen2/qwen2-q8_0.gguf",
    "qwen3": FIXTURES / "qwen3/qwen3-Q4_0.gguf",
}
HARD_TEXTS = [
    "",
    " ",
    "Hello, my name is",
    " Hello  world   and    more" + " " * 37 + "spaces  ",
    "def f(x):\n\tif x:\r\n        return  x\n\n\n    \n\t\t# done\n",
    "3 33 333 3333 33333 3.14159 1,204,000 2024-12-31 ٣٤٥ ½ x²",
    "I'm sure HE'S told you we'll say they'RE 'done', don't",
    "café cafe\u0301 naïve Ångström \u212b ﬁne Straße İstanbul",
    "нещо на български 我想在apple工作1314151天～ こんにちは 한국어 कानून",
    "🚀 😶\u200d🌫️ 🦙🦙 \u00a0\u2003\u200b \x7f\x01 ▁ ▁▁a",
    '------======= ?!?!... ```json {"a": [1]} ``` a/b//c',
    "<|im_start|>user\nHi <|im_end|> <|im_end|>\n<|endoftext|>x<|eot_id|><|begin_of_text|> y<|im_",
    "<s>a</s> b <s> c<unk><0x0A> <tool_call>\n{}</tool_call> [PAD510]",
]


def edited(source: Path, target: Path, metadata=None, tensors=None) -> Path:
    """Writes a copy of a file with some keys and tensors replaced, or removed by None.

    A tensor is an array, or a pair of its bytes and its type.
    """
    from gguf import GGUFReader, GGUFValueType, GGUFWriter

    reader, metadata = GGUFReader(source), dict(metadata or {})
    architecture = metadata.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = GGUFWriter(target, architecture)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in metadata:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, tensor in ({one.name: (one.data, one.tensor_type) for one in reader.tensors} | (tensors or {})).items():
        if tensor is not None:
            data, kind = (tensor, None) if isinstance(tensor, np.ndarray) else tensor
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
