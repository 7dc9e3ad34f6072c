"""Tiny random Qwens that see, and what transformers makes of their prompts.

Its video processors need torchvision. So frames are chosen, sized and spelled by their functions,
and then go through the Pillow processor of pictures.
"""

import copy
import json
from types import SimpleNamespace

import tokenizers
import torch
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_vl.video_processing_qwen3_vl import (
    Qwen3VLVideoProcessor,
    smart_resize,
)
from transformers.video_utils import VideoMetadata

from tests.support.checkpoints import FAMILY_SETTINGS, SIZES, _randomise, save
from tests.support.gguf_files import with_distinct_values

BEGIN, END, IMAGE, VIDEO = NAMES = [
    f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")
]
IDS = dict(zip(["vision_start", "vision_end", "image", "video"], range(266, 270), strict=True))
PICTURE, FILM = BEGIN + IMAGE + END, BEGIN + VIDEO + END
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    f"{{% elif part.type == 'image' %}}{PICTURE}{{% else %}}{FILM}{{% endif %}}"
    "{% endfor %}{% endif %}{% endfor %}[assistant]"
)

PATCH, UNIT = 3, 6  # a cell is two patches across
IMAGE_SIZE = {"shortest_edge": 6 * UNIT**2, "longest_edge": 90 * UNIT**2}
VIDEO_SIZE = {"shortest_edge": 4 * UNIT**2, "longest_edge": 130 * UNIT**2}
TOWER = {"hidden_size": 40, "intermediate_size": 52, "depth": 3, "num_heads": 2}
TOWER |= {"patch_size": PATCH, "out_hidden_size": SIZES["hidden_size"]}
QWEN3 = TOWER | {"num_position_embeddings": 49}
STACKED = QWEN3 | {"deepstack_visual_indexes": [0, 2]}
# Of the six pairs that turn, the last is left over for time.
PARTLY = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
PARTLY = {"rope_parameters": PARTLY | {"mrope_section": [3, 2, 1]}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
YARN = {"rope_parameters": YARN | {"rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
# The settings of each one's decoder and tower. The MoE adds to its very last layer.
QWENS = {
    "qwen3_vl": ({}, STACKED),
    "qwen3_vl_moe": (YARN | {"num_hidden_layers": 2}, STACKED),
    "qwen3_5": (PARTLY, QWEN3),
    "qwen3_5_moe": (PARTLY, QWEN3),
    "qwen4": (PARTLY, QWEN3),
    "qwen4_moe": (PARTLY, QWEN3),
    "qwen2_5_vl": ({}, TOWER | {"window_size": 3 * UNIT, "fullatt_block_indexes": [1]}),
}


class TinyQwen:
    mark = PICTURE

    def __init__(self, family, folder, **changes):
        self.family, (text, tower) = family, copy.deepcopy(QWENS[family])
        config = transformers.AutoConfig.for_model(
            family,
            text_config=copy.deepcopy(SIZES | FAMILY_SETTINGS[family]) | text,
            vision_config=tower | changes,
            **{f"{name}_token_id": token for name, token in IDS.items()},
        )
        torch.manual_seed(0)
        self.model = transformers.AutoModelForImageTextToText.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        ).eval()
        for name, weight in self.model.state_dict().items():
            weight = weight.flatten(1) if "patch_embed.proj.weight" in name else weight
            _randomise("" if "visual" in name else family, name, weight)
        self.folder = save(with_distinct_values(self.model), folder)

        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.no_truncation()
        backend.no_padding()
        backend.add_special_tokens(NAMES)
        backend.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
        self.pixels = Qwen2VLImageProcessorPil(size=dict(IMAGE_SIZE), patch_size=PATCH)
        self.pixels.save_pretrained(folder)
        colours = {"image_mean": self.pixels.image_mean, "image_std": self.pixels.image_std}
        settings = json.dumps({"size": VIDEO_SIZE, **colours})
        (folder / "video_preprocessor_config.json").write_text(settings)

    @torch.no_grad()
    def logprobs(self, inputs, more=()):
        """Row `i` is the distribution after token `i` of the prompt and then `more`."""
        torch.set_num_threads(1)
        ids = torch.tensor([[*inputs["input_ids"][0], *more]])
        kinds = (ids == IDS["image"]) + 2 * (ids == IDS["video"])
        pixels = {name: x for name, x in inputs.items() if "pixel" in name or "grid" in name}
        return self.model(ids, mm_token_type_ids=kinds, **pixels).logits[0].log_softmax(-1)

    def inputs(self, text, images=(), video=None, fps=None, **options):
        """`video` has all the frames of a file."""
        processor, inputs, pictures, films = self._speller(), {}, [], []
        if images:
            inputs |= self.pixels(list(images), return_tensors="pt", **options)
            pictures = [processor.replace_image_token(inputs, n) for n in range(len(images))]
        if video:
            inputs |= self._video_inputs(video, fps)
            films = [processor.replace_video_token(inputs, 0)]
        texts, _ = processor.get_text_with_replacements([text], pictures, films)
        return inputs | self.tokenizer(texts, return_tensors="pt")

    def _speller(self):
        """The model's processor, with no parts."""
        is_older = self.family == "qwen2_5_vl"
        kind = transformers.Qwen2_5_VLProcessor if is_older else transformers.Qwen3VLProcessor
        processor, sizes = (
            object.__new__(kind),
            SimpleNamespace(merge_size=2, temporal_patch_size=2),
        )
        names = "vision_start_token", "vision_end_token", "image_token", "video_token"
        vars(processor).update(zip(names, NAMES, strict=True))
        processor.image_processor = processor.video_processor = sizes
        return processor

    def _video_inputs(self, video, fps):
        metadata, (width, height) = VideoMetadata(len(video), fps), video[0].size
        if self.family == "qwen2_5_vl":  # two frames a second, in pairs
            count = int(len(video) / fps) * 2
            metadata.frames_indices = torch.arange(0, len(video), len(video) / count).int().tolist()
            frames = self.pixels([video[n] for n in metadata.frames_indices], size=VIDEO_SIZE)
        else:
            kind = Qwen3VLVideoProcessor
            metadata.frames_indices = numbers = kind.sample_frames(kind, metadata).tolist()
            sizes = len(numbers), height, width, 2, UNIT, *VIDEO_SIZE.values()
            size = smart_resize(*sizes)[::-1]
            chosen = [*numbers, *numbers[-1:] * (len(numbers) % 2)]
            frames = self.pixels([video[n].resize(size) for n in chosen], do_resize=False)
        _, down, across = torch.as_tensor(frames["image_grid_thw"])[0].tolist()
        # Each frame has come back doubled, as [colour, frame, pixels].
        values = torch.as_tensor(frames["pixel_values"]).view(-1, 2, down * across, 3, 2, PATCH**2)
        inputs = {
            "pixel_values_videos": values[..., 0, :]
            .permute(0, 2, 3, 1, 4)
            .flatten(2)
            .flatten(0, 1),
            "video_grid_thw": torch.tensor([[len(values), down, across]]),
            "video_metadata": [metadata],
        }
        if self.family == "qwen2_5_vl":
            inputs["second_per_grid_ts"] = torch.tensor([2 / metadata.sampled_fps])
        return inputs
