"""MiniLM-L6 in ONNX Runtime and in OpenVINO, in this process, answering a choice as Gavel does."""

import os
from collections.abc import Callable
from typing import Any

# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402
import openvino  # noqa: E402
from huggingface_hub import hf_hub_download  # noqa: E402
from tokenizers import Tokenizer  # noqa: E402

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FILES = {"full": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
THREADS = len(os.sched_getaffinity(0))
# Any scale takes the same time.
LOGIT_SCALE = 17

Forward = Callable[[dict[str, Any]], Any]


class Peer:
    def __init__(self, forward: Forward, options: list[str]) -> None:
        self.forward = forward
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(256)
        self.options = self.vectors([option.replace("_", " ") for option in options])

    def vectors(self, texts: list[str]) -> Any:
        # For one text, the library's threads take longer to wake than the work takes.
        encodings = (
            self.tokenizer.encode_batch(texts) if len(texts) > 1 else [self.tokenizer.encode(texts[0])]
        )
        ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        states = self.forward(
            {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        )
        sums = (mask[:, None, :].astype(np.float32) @ states)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def choose(self, texts: list[str]) -> list[int]:
        weights = np.exp(LOGIT_SCALE * (self.vectors(texts) @ self.options.T))
        return (weights / weights.sum(axis=1, keepdims=True)).argmax(axis=1).tolist()


def onnx_runtime(precision: str) -> Forward:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    path = hf_hub_download(REPOSITORY, FILES[precision])
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def open_vino(precision: str) -> Forward:
    # By itself it would compute in bf16 where it can, and take one thread for each physical core.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": THREADS,
        "ENABLE_HYPER_THREADING": True,
    }
    model = openvino.Core().compile_model(hf_hub_download(REPOSITORY, FILES[precision]), "CPU", settings)
    request = model.create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


ENGINES = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
