"""Tiny MTP heads in the published layouts, made of transformers' own layers and wired as vLLM wires them."""

import copy
import dataclasses
import json
import re
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from engine.config import SpeculativeConfig
from engine.drafting.planning import plan_draft
from engine.drafting.proposers.mtp.loader import MtpLoader
from engine.ranks.rank import Rank
from test_support.engine import Rig
from test_support.families import HYBRIDS, write_family


def load_target(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def randomized(module, seed=7):
    """Fresh norms are neutral, and a test would pass without them."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("token_ordering"):
            tensor.copy_(noise.argsort())
        else:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else tensor + 0.2 * noise)
    return module.eval()


class QwenHead(nn.Module):
    """For Qwen3-Next and Qwen3.5. `body` is the family's model with one layer of full attention, and its final norm."""

    def __init__(self, target):
        super().__init__()
        config = copy.deepcopy(target.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.body = type(target.model)(config)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (copy.deepcopy(self.body.norm) for _ in range(2))

    def forward(self, target, following, states):
        """Row p joins the state of position p with the token at p + 1."""
        embedded = self.pre_fc_norm_embedding(target.model.embed_tokens(following))
        joined = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], -1))
        return self.body(inputs_embeds=joined, use_cache=False).last_hidden_state

    @torch.no_grad()
    def logits(self, target, tokens, path=()):
        """[vocab], for the token after `path`, with everything computed anew."""
        states = target.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        following = torch.tensor([[*tokens[1:], *path]])
        while (length := states.shape[1]) <= following.shape[1]:
            states = torch.cat([states, self(target, following[:, :length], states)[:, -1:]], 1)
        return target.lm_head(states[0, -1])

    def save(self, folder, stacked=False):
        """Add it to the checkpoint in `folder`. Unless `stacked`, each expert has a module of its own."""
        tensors = {f"mtp.{name.removeprefix('body.')}": each for name, each in self.state_dict().items()}
        del tensors["mtp.embed_tokens.weight"]
        for name in [] if stacked else [name for name in tensors if re.search(r"experts\.(gate_up|down)_proj$", name)]:
            module, _, kinds = name.removesuffix("_proj").rpartition(".")
            for number, expert in enumerate(tensors.pop(name)):
                for kind, part in zip(kinds.split("_"), expert.chunk(kinds.count("_") + 1), strict=True):
                    tensors[f"{module}.{number}.{kind}_proj.weight"] = part
        dtype = getattr(torch, json.loads((Path(folder) / "config.json").read_text())["dtype"])
        rewrite(folder, lambda stored: stored | {name: each.to(dtype) for name, each in tensors.items()})


class GemmaHead(nn.Module):
    """Gemma 4's assistant."""

    def __init__(self, target, **keys):
        super().__init__()
        own, full = target.config, target.config.per_layer_config[-1]
        text = {
            "model_type": own.model_type,
            "vocab_size": own.vocab_size,
            "hidden_size": 32,
            "intermediate_size": 96,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "num_kv_shared_layers": 3,
            "num_attention_heads": 4,
            "num_key_value_heads": own.per_layer_config[0].num_key_value_heads,
            "num_global_key_value_heads": full.num_key_value_heads,
            "attention_k_eq_v": own.attention_k_eq_v,
            "head_dim": own.per_layer_config[0].head_dim,
            "global_head_dim": full.head_dim,
            "sliding_window": own.sliding_window,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        }
        kind = own.model_type.replace("_text", "_assistant")
        config = transformers.AutoConfig.for_model(kind, text_config=text, backbone_hidden_size=own.hidden_size, **keys)
        self.assistant = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    def first_outputs(self, target, tokens):
        """For training. [batch, length - 1, width]: row p is for the token at p + 2, from the target's KV up to p."""
        read = target.model(tokens[:, :-1], use_cache=False, return_shared_kv_states=True)
        positions = torch.arange(tokens.shape[1] - 1)
        back = (positions[:, None] - positions)[None, None]
        windows = {"full_attention": len(positions), "sliding_attention": target.config.sliding_window}
        joined = torch.cat([target.model.embed_tokens(tokens[:, 1:]), read.last_hidden_state], -1)
        return self.assistant.model(
            inputs_embeds=self.assistant.pre_projection(joined),
            attention_mask={kind: -1e9 * ((back < 0) | (back >= window)) for kind, window in windows.items()},
            position_ids=positions[None],
            shared_kv_states=read.shared_kv_states,
            use_cache=False,
        ).last_hidden_state

    def logits(self, target, tokens, path=()):
        """[vocab], for the token after `path`."""
        return self.batch_logits(target, torch.tensor([tokens]), torch.tensor(path)[:, None])[0]

    @torch.no_grad()
    def batch_logits(self, target, tokens, path=()):
        """As in vLLM, every row stands at the target's last position. transformers' `generate` takes the next one."""
        read = target.model(tokens[:, :-1], use_cache=False, return_shared_kv_states=True)
        seen, state = dict(read.shared_kv_states), read.last_hidden_state[:, -1:]
        seen["sliding_attention"] = [each[:, :, -target.config.sliding_window :] for each in seen["sliding_attention"]]
        position = torch.tensor([[tokens.shape[1] - 2]])
        for token in tokens[:, -1], *path:
            joined = torch.cat([target.model.embed_tokens(token[:, None]), state], -1)
            output = self.assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=seen)
            state = output.last_hidden_state
        return output.logits[:, 0]

    def save(self, folder):
        self.assistant.save_pretrained(folder)


def write_with_head(folder, name="qwen3.5-moe", stacked=False, **keys):
    """A tiny Qwen with a random head, as `Rig` takes it. `qwen_head` makes the same head again."""
    folder = write_family(folder, name, **({} if name == "qwen3-next" else {"mtp_num_hidden_layers": 1}) | keys)
    qwen_head(load_target(folder)).save(folder, stacked)
    return folder


def qwen_head(target):
    return randomized(QwenHead(target))


def rewrite(folder, change):
    """Replace a checkpoint's tensors with what `change` makes of them."""
    path = Path(folder) / "model.safetensors"
    tensors = change({name: each.clone() for name, each in load_file(path).items()})
    path.unlink()  # a model that is loaded may still map it
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, path, {"format": "pt"})


class HeadRig(Rig):
    """An MTP head drafts in every engine that has a ceiling: the target's own, or with Gemma 4 an assistant."""

    def __init__(self, folder, name, **options):
        write = write_with_head if name in HYBRIDS else write_family
        super().__init__(folder, write=partial(write, name=name), **options)
        assistant = None if name in HYBRIDS else str(folder / "assistant")
        if assistant:
            randomized(GemmaHead(load_target(self.folder))).save(assistant)
        config = dataclasses.replace(self.plan.config, speculative_config=SpeculativeConfig("mtp", assistant))
        plan = dataclasses.replace(self.plan, config=config)
        self._mtp = MtpLoader().load(plan, plan_draft(plan), Rank(self.kernels), self.weights, None)

    def worker(self, proposers=(), model=None, **settings):
        if "ceiling" not in settings:
            return super().worker(proposers, **settings)
        return super().worker(proposers, "mtp", **settings | {"ceiling": min(settings["ceiling"], 5)})  # a pass a level

    def _draft(self, model, plan):
        return self._mtp if model else super()._draft(None, plan)
