"""Tiny vision checkpoints that can read images, pictures for them, and what transformers with PEFT makes of both."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer

from testkit.models import Reference, make_model

FAMILIES = ("idefics3", "smolvlm", "qwen3_vl", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified")
FIRST_IMAGE_TOKEN = 258
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:\n{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
_VIT = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "patch_size": 2}
_VIT |= {"initializer_range": 0.2}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 16, "initializer_range": 0.2}
_GEMMA4_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA4_TOKENS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_GEMMA4_TEXT = {"use_bidirectional_attention": "vision", "pad_token_id": 3}
_GEMMA4_PIXELS = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}


def _idefics3():
    return {
        "tokens": {"image_token": "<image>", "fake_token": "<fake_token_around_image>", "end": "<end_of_utterance>"},
        "written": "<image>",
        "outer": {"image_token_id": FIRST_IMAGE_TOKEN, "vision_config": _VIT | {"image_size": 12}},
        "pixels": {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 12}},
        "processor": {"image_seq_len": 9},
        "classes": ("Idefics3Processor", "Idefics3ImageProcessorPil"),
    }


def _qwen(deepstack):
    tokens = {"image_token": "<|image_pad|>", "start": "<|vision_start|>", "end": "<|vision_end|>"}
    return {
        "tokens": tokens,
        "written": "<|vision_start|><|image_pad|><|vision_end|>",
        "outer": {
            "image_token_id": FIRST_IMAGE_TOKEN,
            "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": deepstack},
        },
        "pixels": {"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 800}},
        "classes": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
    }


def _gemma3():
    tower = _VIT | {"image_size": 24, "vision_use_head": False}
    ids = {"image_token_index": FIRST_IMAGE_TOKEN, "boi_token_index": 259, "eoi_token_index": 260}
    return {
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "written": "<start_of_image>",
        "outer": ids | {"vision_config": tower, "mm_tokens_per_image": 36},
        "pixels": {"size": {"height": 24, "width": 24}},
        "processor": {"image_seq_length": 36},
        "classes": ("Gemma3Processor", "Gemma3ImageProcessorPil"),
    }


def _gemma4(tower):
    return {
        "tokens": _GEMMA4_TOKENS,
        "written": "<|image|>",
        "outer": {"image_token_id": FIRST_IMAGE_TOKEN, "vision_config": tower | {"pooling_kernel_size": 2}},
        "text": _GEMMA4_TEXT,
        "pixels": _GEMMA4_PIXELS,
        "classes": ("Gemma4Processor", "Gemma4ImageProcessorPil"),
    }


_FAMILIES = {
    "idefics3": _idefics3(),
    "smolvlm": _idefics3(),
    "qwen3_vl": _qwen([0, 1]) | {"text": {"num_hidden_layers": 3}},
    "qwen3_5": _qwen([]),
    "qwen3_5_moe": _qwen([]),
    "gemma3": _gemma3(),
    "gemma4": _gemma4(_VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 200}),
    "gemma4_unified": _gemma4({"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 100, "output_proj_dims": 16}),
}


def make_vision_model(folder, model_type, template=None, **config):
    """Saves a random model with its tower, a tokenizer that has its image tokens, and its processor's settings."""
    family = _FAMILIES[model_type]
    make_model(folder, model_type, outer=family["outer"], **family.get("text", {}) | config)
    if model_type == "gemma3":  # its connector starts as zeros
        model = Reference(folder).model
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.3)
        model.save_pretrained(folder)
    plain = Tokenizer.from_file(str(folder / "tokenizer.json"))
    plain.add_special_tokens([*family["tokens"].values()])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain,
        chat_template=template or _TEMPLATE.replace("IMAGE", family["written"]),
        extra_special_tokens={name: text for name, text in family["tokens"].items() if name.endswith("_token")},
        eos_token="</s>",
        bos_token="<s>",
        pad_token="</s>",
    ).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(family["pixels"]))
    (folder / "processor_config.json").write_text(json.dumps(family.get("processor", {})))
    return folder


def picture(seed=0, size=(40, 28), format="PNG", mode="RGB", **options):
    """A file of smooth random colours."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 4), np.uint8)
    image = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
    file = io.BytesIO()
    (image if "A" in mode else image.convert("RGB")).convert(mode).save(file, format, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def ask(*parts, role="user"):
    """A message of texts and of images' bytes, as transformers and our client both take it."""
    typed = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "url": data_url(part)}
        for part in parts
    ]
    return {"role": role, "content": typed}


def load_processor(base, folder=None):
    """transformers' processor on Pillow, with the settings in `folder`. Those for video need torchvision."""
    model_type = AutoConfig.from_pretrained(base).model_type
    folder = Path(folder if folder and [*Path(folder).glob("*processor_config.json")] else base)
    whole, pixels = (getattr(transformers, name) for name in _FAMILIES[model_type]["classes"])
    image_processor = pixels.from_pretrained(folder)
    if model_type == "gemma4_unified":  # its own class needs torchvision too
        image_processor.patch_size *= image_processor.pooling_kernel_size
        image_processor.pooling_kernel_size = 1
    outer = folder / "processor_config.json"
    settings = json.loads(outer.read_text()) if outer.exists() else {}
    options = {key: value for key, value in settings.items() if key.startswith("image_seq_len")}
    options |= {name: None for name in ("video_processor", "feature_extractor") if name in whole.get_attributes()}
    lenient = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *arguments: None})
    tokenizer = AutoTokenizer.from_pretrained(base)
    processor = lenient(
        image_processor=image_processor, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **options
    )
    lenient.get_attributes = classmethod(lambda cls: ["image_processor", "tokenizer"])  # so that it can be saved
    return processor


class VisionReference(Reference):
    def __init__(self, base, adapter=None):
        super().__init__(base, adapter)
        self.processor = load_processor(base, adapter)
        self._inputs = {}

    def inputs(self, messages, add_generation_prompt=True):
        messages = [
            ask(one["content"], role=one["role"]) if isinstance(one["content"], str) else one for one in messages
        ]
        return self.processor.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, tokenize=True, return_dict=True, return_tensors="pt"
        )

    def assert_answers(self, messages, token_ids, logprobs=None, tolerance=1e-3):
        """As `assert_greedy`, for a chat with images. Returns its prompt."""
        self._inputs = self.inputs(messages)
        prompt = self._inputs["input_ids"][0].tolist()
        image_token = self.model.config.image_token_id  # if the answer has one, transformers would look for its image
        end = [*token_ids, image_token].index(image_token) + 1
        self.assert_greedy(prompt, token_ids[:end], logprobs and logprobs[:end], tolerance)
        return prompt

    @torch.no_grad()
    def logprobs(self, ids):
        """Of the last chat's prompt and what follows it."""
        inputs = {name: value for name, value in self._inputs.items() if name != "attention_mask"}
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(ids) - inputs[name].shape[1]))
        inputs["input_ids"] = torch.tensor([list(ids)])
        return self.model(**inputs, use_cache=False).logits[0].log_softmax(-1)
