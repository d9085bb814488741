"""Times a hybrid's passes, on dummy weights of Qwen3.5-2B's shape, against streaming its weights and its state."""

from functools import partial
from statistics import median

from benchmarks import machine
from benchmarks.steps import BLOCK_SIZE, CONTEXT, ROWS, TURNS, seconds
from engine.checkpoint.config_json import join_settings, model_spec
from engine.checkpoint.files import ModelFiles
from engine.config import Config
from engine.model.cache import KVCache, Slots, slot_bytes
from engine.model.decoder import Decoder
from engine.model.inputs import Replay, Span, StateUse
from engine.model.weights import load_weights, megabytes
from forerun_kernels.cpu import CpuKernels

QWEN_2B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}


def main() -> None:
    kernels, files = CpuKernels(), ModelFiles("Qwen3.5-2B's shape", None, None)
    spec = model_spec(files, join_settings(files.source, QWEN_2B, {}), "bfloat16")
    weights = load_weights(spec, Config(files.source, load_format="dummy"), kernels)
    cache = KVCache(spec, kernels, 2 * CONTEXT // BLOCK_SIZE, BLOCK_SIZE, slots=Slots())
    decoder, blocks = Decoder(spec, weights, cache, kernels, 2 * CONTEXT), range(cache.blocks)
    reading = partial(decoder.forward, [Span(range(CONTEXT), 0, blocks, 1, StateUse(saves=((CONTEXT, 0),)))])
    prompt = seconds(reading, 3)

    def step(rows: int) -> None:
        """Every row of the draft is accepted."""
        decoder.forward([Span(range(rows), CONTEXT, blocks, rows, StateUse(0, ((CONTEXT + 1, 0),), 0))])
        if rows > 1:
            decoder.replay([Replay(range(rows - 1), 0)])

    one, size = partial(step, 1), weights.nbytes + slot_bytes(spec)
    turns = [(seconds(one), machine.read_bandwidth()) for _ in range(TURNS)]
    time, bandwidth = map(median, zip(*turns, strict=True))
    ratio = median(time * bandwidth / size for time, bandwidth in turns)
    print(f"{machine.describe()}; {kernels.description}\n\n| what | measured |\n| --- | --- |")
    streaming = f"the time to stream its {megabytes(size)} at {bandwidth / 1e9:.0f} GB/s"
    print(f"| a pass of 1 row | {time * 1e3:.1f} ms, {ratio:.2f}× {streaming} |")
    for rows in ROWS[1:]:
        ratio = median(seconds(partial(step, rows)) / seconds(one) for _ in range(TURNS))
        print(f"| a pass of {rows} rows, and their replay | {ratio:.2f}× one row |")
    print(f"| a prompt of {CONTEXT} tokens | {CONTEXT / prompt:.0f} tokens/s |")


if __name__ == "__main__":
    main()
