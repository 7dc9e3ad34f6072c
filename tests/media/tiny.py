"""Tiny random checkpoints that see, and what transformers makes of a prompt with pictures.

The reference's pixels come from its Pillow processors. Those for video and for Gemma 4 12B need
torchvision, so Gemma 4's Pillow processor stands in for them, with their sizes.
"""

import copy
from types import SimpleNamespace

import tokenizers
import torch
import transformers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.video_utils import VideoMetadata, default_sample_indices_fn

from tests.support.checkpoints import GEMMA3, GEMMA4, GEMMA4_EDGE, SIZES, _randomise, save

BEGIN, END, IMAGE, VIDEO = "<boi>", "<eoi>", "<image>", "<|video|>"
NAMES = [BEGIN, END, IMAGE, VIDEO, "<fake_token_around_image>", "<end_of_utterance>"]
IDS = dict(zip(["boi", "eoi", "image", "video"], range(266, 270), strict=True))
NUM_FRAMES = 3  # what the video processor takes

TOWER = {"hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 2}
SIGLIP = TOWER | {"num_attention_heads": 2, "patch_size": 3}
GEMMA4_TOWER = TOWER | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24}
GEMMA4_TOWER |= {"patch_size": 2, "position_embedding_size": 256}
BLOCKS = {"use_bidirectional_attention": "vision"}

# Each has its model type, and the settings of its decoder, its tower and the whole.
VARIANTS = {
    "gemma3": ("gemma3", GEMMA3, SIGLIP | {"image_size": 36}, {"mm_tokens_per_image": 36}),
    "gemma4": ("gemma4", GEMMA4 | BLOCKS, GEMMA4_TOWER | {"standardize": True}, {}),
    "gemma4-edge": (
        "gemma4",
        GEMMA4 | GEMMA4_EDGE,
        GEMMA4_TOWER | {"use_clipped_linears": True},
        {},
    ),
    "gemma4-unified": (
        "gemma4_unified",
        {key: value for key, value in GEMMA4.items() if "per_layer" not in key} | BLOCKS,
        {"patch_size": 2, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 80},
        {},
    ),
    # As in SmolVLM-Instruct, the patches leave a margin.
    "idefics3": ("idefics3", {"model_type": "llama"}, SIGLIP | {"image_size": 26}, {}),
}
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else MARKS[part.type] }}"
    "{% endfor %}{% endif %}{% endfor %}[assistant]"
)


class Tiny:
    def __init__(self, variant, folder):
        self.family, text, tower, whole = copy.deepcopy(VARIANTS[variant])
        self.mark = BEGIN if self.family == "gemma3" else IMAGE
        suffix = "token_index" if self.family == "gemma3" else "token_id"
        ids = {f"{name}_{suffix}": token for name, token in IDS.items()}
        config = transformers.AutoConfig.for_model(
            self.family, text_config=SIZES | text, vision_config=tower, **whole | ids
        )
        self.model = _random(self.family, config)
        self.folder = save(self.model, folder)
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.no_truncation()
        backend.no_padding()
        backend.add_special_tokens(NAMES)
        assert backend.token_to_id(BEGIN) == IDS["boi"]
        backend.save(str(folder / "tokenizer.json"))
        marks = repr({"image": self.mark, "video": VIDEO})
        (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARKS", marks))
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            extra_special_tokens={"boi_token": BEGIN, "eoi_token": END, "image_token": IMAGE},
        )
        self._processor().save_pretrained(folder)
        (folder / "video_preprocessor_config.json").write_text(f'{{"num_frames": {NUM_FRAMES}}}')

    @torch.no_grad()
    def logprobs(self, inputs, more=()):
        """Row `i` is the distribution after token `i` of the prompt and then `more`."""
        torch.set_num_threads(1)
        ids = torch.tensor([[*inputs["input_ids"][0], *more]])
        kinds = (ids == IDS["image"]) + 2 * (ids == IDS["video"])
        key = {"gemma3": "token_type_ids", "gemma4": "mm_token_type_ids"}.get(self.family[:6])
        of_text = ("input_ids", "attention_mask", "token_type_ids")
        pixels = {name: value for name, value in inputs.items() if name not in of_text}
        if "unified" in self.family:  # its `forward` lacks the mask that its `generate` makes
            rows = torch.empty(*ids.shape, 1)
            pixels["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, rows, None, None, None, kinds
            )
        logits = self.model(ids, **pixels, **({key: kinds} if key else {})).logits
        return logits[0].log_softmax(-1)

    def inputs(self, text, images=(), video=None, fps=None, **options):
        if self.family == "gemma3":
            processor = transformers.Gemma3Processor(self._processor(), self.tokenizer, None, 36)
        elif self.family == "idefics3":
            processor = transformers.Idefics3Processor(self._processor(), self.tokenizer, 16)
        else:
            return self._gemma4_inputs(text, images, video, fps)
        return processor(images=[list(images)], text=[text], return_tensors="pt", **options)

    def _processor(self):
        if self.family == "gemma3":
            sizes = {"size": {"width": 36, "height": 36}}
            return Gemma3ImageProcessorPil(**sizes, image_mean=[0.4, 0.5, 0.6])
        if self.family == "idefics3":
            sizes = {"size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 26}}
            return Idefics3ImageProcessorPil(**sizes)
        patch, cell = (6, 1) if "unified" in self.family else (2, 3)
        return Gemma4ImageProcessorPil(
            patch_size=patch, pooling_kernel_size=cell, max_soft_tokens=70
        )

    def _gemma4_inputs(self, text, images, video, fps):
        spell, inputs = transformers.Gemma4Processor, {}
        names = SimpleNamespace(boi_token=BEGIN, eoi_token=END, image_token=IMAGE)
        if images:
            inputs |= self._processor()(list(images), return_tensors="pt")
            first, *rest = text.split(IMAGE)
            spelled = (spell.replace_image_token(names, inputs, n) for n in range(len(rest)))
            text = first + "".join(a + b for a, b in zip(spelled, rest, strict=True))
            del inputs["num_soft_tokens_per_image"]
        if video:
            metadata = VideoMetadata(len(video), fps)
            metadata.frames_indices = default_sample_indices_fn(metadata, NUM_FRAMES)
            chosen = [video[index] for index in metadata.frames_indices]
            frames = self._processor()(chosen, return_tensors="pt")
            counts = frames["num_soft_tokens_per_image"]
            facts = {"num_soft_tokens_per_video": counts, "video_metadata": [metadata]}
            names.video_token = VIDEO
            text = text.replace(VIDEO, spell.replace_video_token(names, facts, 0))
            inputs["pixel_values_videos"] = frames["pixel_values"]
            inputs["video_position_ids"] = frames["image_position_ids"]
            inputs["num_frames_per_video"] = torch.tensor([NUM_FRAMES])
        return inputs | self.tokenizer([text], return_tensors="pt")


def _random(family, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if name.endswith(("_min", "_max")):  # close enough to clip some values
                weight.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
            else:
                _randomise(family, name.replace("patch_ln", "norm"), weight)
    return model.eval()
