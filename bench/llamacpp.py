"""llama.cpp as a peer, for evaluation and decoding on models of Llama's family:

    pip install llama-cpp-python gguf safetensors
    guardbit bench --model M --work decode --precision fp16 w8a8 w4a8 --peer bench/llamacpp.py

The rest of its settings are its own defaults, among them a cache in fp16.
"""

import ctypes
import importlib.metadata
import json
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np
from peer import Job, Loaded, serve
from safetensors.numpy import load_file

TYPES = {"fp32": "F32", "fp16-mixed": "F16", "bf16-mixed": "BF16"}
TYPES |= {"int8": "Q8_0", "w8a8": "Q8_0", "nf4": "Q4_0", "w4a8": "Q4_0"}


def write_model(folder: Path, kind: str, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    file = gguf.GGUFWriter(path, "llama")
    file.add_block_count(config["num_hidden_layers"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(heads)
    file.add_head_count_kv(kv_heads)
    file.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    file.add_rope_freq_base(float(config.get("rope_theta", 1e4)))
    file.add_vocab_size(config["vocab_size"])
    file.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, x in load_file(folder / "model.safetensors").items():
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # Its RoPE pairs neighbours, where transformers pairs a head's two halves.
            x = x.reshape(count, 2, -1, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        # The head stays in 8 bits, as llama-quantize leaves it where K-quants do not fit its width.
        own = (
            "F32" if x.ndim == 1 else "Q8_0" if kind == "Q4_0" and ".layers." not in name else kind
        )
        stored = gguf.GGMLQuantizationType[own]
        known = names.get_name(name, try_suffixes=(".weight",))
        file.add_tensor(known, gguf.quants.quantize(x, stored), raw_dtype=stored)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


class Model:
    def __init__(self, job: Job, kind: str) -> None:
        rows, length, _ = job["sizes"]
        llama.llama_backend_init()
        with tempfile.TemporaryDirectory(dir=job["values"]) as scratch:
            write_model(Path(job["values"]), kind, path := Path(scratch, "model.gguf"))
            loading = llama.llama_model_default_params()
            loading.use_mmap = False
            model = llama.llama_model_load_from_file(bytes(path), loading)
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = rows * length
        settings.n_seq_max = rows
        settings.n_threads = settings.n_threads_batch = job["threads"]
        self.context = llama.llama_init_from_model(model, settings)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def forget_from(self, position: int) -> None:
        llama.llama_memory_seq_rm(llama.llama_get_memory(self.context), -1, position, -1)

    def run(self, batch: Any) -> Any:
        """The logits of those tokens that ask for them."""
        if llama.llama_decode(self.context, batch) != 0:
            raise RuntimeError("llama_decode failed")
        logits = ctypes.cast(llama.llama_get_logits(self.context), ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(logits, (batch.n_tokens, self.vocabulary))


def batch_of(ids: Any, first: int, wants_logits: bool = True) -> Any:
    batch = llama.llama_batch_init(ids.size, 0, 1)
    batch.n_tokens = ids.size
    for i, (row, place) in enumerate(np.ndindex(ids.shape)):
        batch.token[i], batch.pos[i] = int(ids[row, place]), first + place
        batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
        batch.logits[i] = wants_logits or i + 1 == ids.size
    return batch


def load(job: Job) -> Loaded:
    kind = TYPES.get(job["preset"])
    if job["work"] not in ("eval", "decode") or job["device"] != "cpu" or not kind:
        return "only evaluation and decoding on the CPU, under " + ", ".join(TYPES)
    job["note"] = kind
    model, past = Model(job, kind), job["sizes"][2]
    values = load_file(Path(job["values"], "values.safetensors"))
    ids, targets = values["inputs"], values["targets"].astype(int).ravel()
    if past:
        model.run(batch_of(ids[:, :past], 0, wants_logits=False))
    singles = [batch_of(ids[:, i : i + 1], i) for i in range(past, ids.shape[1])]
    batches = singles if job["work"] == "decode" else [batch_of(ids, 0)]

    # It ends at the logits: turning them into losses is no part of its time.
    def step(kept: list[Any] | None = None) -> None:
        model.forget_from(past)
        for batch in batches:
            logits = model.run(batch)
            if kept is not None:
                kept.append(logits.copy())

    def result() -> dict[str, Any]:
        kept: list[Any] = []
        step(kept)
        logits = np.concatenate(kept)
        if job["work"] == "decode":
            return {"logits": logits}
        shifted = (logits - logits.max(1, keepdims=True)).astype(np.float64)
        return {"losses": np.log(np.exp(shifted).sum(1)) - shifted[np.arange(ids.size), targets]}

    return step, result


if __name__ == "__main__":
    serve({"llama-cpp-python": importlib.metadata.version("llama-cpp-python")}, load)
