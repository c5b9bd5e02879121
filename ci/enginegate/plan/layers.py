"""What a model's layers are made of, and so how many weights it has, from its config alone.

The count leaves out norms and biases. Where the checkpoint's tensors can be seen, they are counted instead.
"""

import math
import re

from enginegate.errors import InputError
from enginegate.plan.model_config import TextConfig

_PATTERN_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
"""The letters of Nemotron-H's `hybrid_override_pattern`."""
_MOST_LAYERS = 10_000
_RECURRENT = ("linear_attention", "mamba", "recurrent")
_GATED_ACTIVATION = re.compile(r"silu|swish|glu")
_GATED_FAMILY = re.compile(r"gemma|bitnet|zamba|modernbert")
"""Their MLPs have a gate, although their activation is not one of the usual ones for that."""


def _indices(layers: int) -> range:
    if layers > _MOST_LAYERS:
        raise InputError(f"config.json gives {layers} layers, and enginegate takes at most {_MOST_LAYERS}.")
    return range(layers)


class Layers:
    """The dimensions of a text model's layers."""

    def __init__(self, config: TextConfig) -> None:
        self._config = config
        self.hidden = config.required("hidden_size", "n_embd", "n_embed", "d_model")
        self.vocab = config.required("vocab_size", "padded_vocab_size")
        self.heads = config.number("decoder_attention_heads", "num_attention_heads", "n_head", "n_heads")
        self.kinds = self._kinds()
        """How each layer mixes tokens, in transformers' words."""
        self.recurrent = any(kind in (*_RECURRENT, "conv") or kind.startswith("hybrid") for kind in self.kinds)
        self._one_block = config.model_type == "nemotron_h" or not {"mlp", "moe"}.isdisjoint(self.kinds)
        """Whether each layer either mixes tokens or is an MLP, where most do both."""
        self.kv_heads = self._kv_heads()
        self.intermediate = self._intermediate()
        self._experts = self._declared_experts()
        self.experts = self._experts if any(map(self._is_sparse, range(len(self.kinds)))) else 0
        """The routed experts of one layer."""

    def weights(self) -> int:
        """The number of weights of the text model."""
        config = self._config
        if config.model_type.startswith("zamba"):  # every layer is Mamba's, and a few also use one shared block
            in_layers = len(self.kinds) * self._mamba() + 2 * self._attention() + self._mlp(0)
        else:
            in_layers = sum(self._mixer(kind) + self._mlp(index) for index, kind in enumerate(self.kinds))
        embeddings = self.vocab * self.hidden * (1 if config.get("tie_word_embeddings") else 2)
        if not config.get("rotary_dim"):  # GPT-2 and its kin learn a vector for each position
            embeddings += config.number("n_positions") * self.hidden
        per_layer_width = config.number("hidden_size_per_layer_input") * len(self.kinds)
        return in_layers + embeddings + config.number("vocab_size_per_layer_input") * per_layer_width

    def _kinds(self) -> list[str]:
        config = self._config
        pattern = config.get("hybrid_override_pattern")
        listed = config.get("layer_types", "layers_block_type", "block_types")
        if isinstance(pattern, str) and pattern and not listed:
            return [_PATTERN_KINDS.get(letter, "mlp") for letter in pattern]
        names = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        if own := config.number("decoder_layers", "num_decoder_layers"):  # in BART, the common name is the encoder's
            return ["cross_attention" for _ in _indices(own)]
        if not isinstance(listed, list) or not listed:
            return [self._implied_kind(index) for index in _indices(config.required(*names))]
        count = config.number(*names, default=len(listed))
        return [str(listed[index % len(listed)]) for index in _indices(count)]

    def _implied_kind(self, index: int) -> str:
        """The kind of a layer, in a config that has a rule for it and no list."""
        config = self._config
        if period := config.number("attn_layer_period"):
            attends = index % period == config.number("attn_layer_offset")
        elif config.number("linear_num_value_heads", "linear_num_heads"):
            attends = (index + 1) % config.number("full_attention_interval", default=4) == 0
        elif isinstance(indices := config.get("attn_layer_indices", "full_attn_idxs"), list):
            attends = index in indices
        elif config.number("mamba_d_ssm"):  # Falcon-H1 has both in every layer
            return "hybrid"
        else:
            attends = self.heads > 0 and not config.number("mamba_d_state")
        return "full_attention" if attends else "linear_attention"

    def _kv_heads(self) -> int:
        config = self._config
        if not self.heads:
            return 0
        if config.get("multi_query") and not config.get("new_decoder_architecture"):
            return 1
        names = ("num_key_value_heads", "num_kv_heads", "kv_n_heads", "multi_query_group_num")
        return config.number(*names, default=self.heads)

    def _intermediate(self) -> int:
        names = ("intermediate_size", "n_inner", "ffn_hidden_size", "decoder_ffn_dim", "ffn_dim", "d_inner", "dff")
        width = self._config.number("block_ff_dim", *names, "dim_ff", "moe_intermediate_size", default=4 * self.hidden)
        if self._config.get("block_auto_adjust_ff_dim"):  # LFM2 states the width that an MLP with no gate would have
            multiple = self._config.number("block_multiple_of", default=1)
            return multiple * math.ceil(2 * width // 3 / multiple)
        return width

    def _declared_experts(self) -> int:
        config = self._config
        if config.get("enable_moe_block", "is_moe") is False:
            return 0
        count = config.number("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
        return count if count > 1 else 0

    def _is_sparse(self, index: int) -> bool:
        """Whether a layer has experts."""
        config = self._config
        if not self._experts:
            return False
        if self._one_block:
            return self.kinds[index] == "moe"
        if isinstance(listed := config.get("mlp_layer_types"), list) and index < len(listed):
            return bool(listed[index] != "dense")
        if isinstance(listed := config.get("moe_layers"), list):
            return index in listed
        if period := config.number("expert_layer_period"):
            return index % period == config.number("expert_layer_offset")
        if isinstance(listed := config.get("mlp_only_layers"), list) and index in listed:
            return False
        first = config.number("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
        step = config.number("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", default=1)
        return index >= first and (index + 1) % step == 0

    def _mixer(self, kind: str) -> int:
        if kind in ("mlp", "moe"):
            return 0
        if kind == "cross_attention":  # it attends to an encoder too
            return 2 * self._attention()
        if kind == "conv":
            return 4 * self.hidden**2
        if kind in _RECURRENT:
            return self._linear_attention() or self._mamba() or self._attention()
        return self._attention() + (self._mamba() if kind == "hybrid" else 0)

    def _attention(self) -> int:
        config = self._config
        if not self.heads:
            return 4 * self.hidden**2
        if config.number("kv_lora_rank"):
            return self._latent_attention()
        head = config.number("head_dim", "attention_head_dim", "kv_channels", default=self.hidden // self.heads)
        value_head = config.number("v_head_dim", default=head)
        gate = self.heads * head if config.get("linear_num_value_heads") else 0  # as in Qwen3-Next and its successors
        return self.hidden * ((head + value_head) * (self.heads + self.kv_heads) + gate)

    def _latent_attention(self) -> int:
        number = self._config.number
        plain = number("qk_nope_head_dim")
        rotary = number("qk_rope_head_dim")
        value = number("v_head_dim")
        query_width = self.heads * (plain + rotary)
        query_rank = number("q_lora_rank")
        queries = query_rank * (self.hidden + query_width) if query_rank else self.hidden * query_width
        rank = number("kv_lora_rank")
        keys_and_values = self.hidden * (rank + rotary) + rank * self.heads * (plain + value)
        index_width = number("index_n_heads") * number("index_head_dim")  # sparse attention's, to choose its tokens
        return queries + query_rank * index_width + keys_and_values + self.heads * value * self.hidden

    def _linear_attention(self) -> int:
        """Queries and keys, then values, a gate and the output. 0 in a model that has no such layer."""
        number = self._config.number
        keys = number("linear_num_key_heads", "linear_num_heads") * number("linear_key_head_dim", "linear_head_dim")
        heads = number("linear_num_value_heads", "linear_num_heads")
        values = heads * number("linear_value_head_dim", "linear_head_dim")
        return self.hidden * (2 * keys + 3 * values)

    def _mamba(self) -> int:
        """0 in a model that has no such layer."""
        number = self._config.number
        state = number("ssm_state_size", "mamba_d_state", "state_size")
        if not state:
            return 0
        expanded = number("mamba_expand", "expand", default=2) * self.hidden
        inner = number("mamba_d_ssm") or number("mamba_num_heads") * number("mamba_head_dim") or expanded
        if groups := number("n_groups", "mamba_n_groups", "mamba_ngroups"):  # only Mamba-2 has them
            return self.hidden * (3 * inner + 2 * groups * state)
        step_rank = math.ceil(self.hidden / 16)
        return inner * (3 * self.hidden + 2 * step_rank + 3 * state)

    def _mlp(self, index: int) -> int:
        config = self._config
        if self._is_sparse(index):
            beside = config.get("enable_moe_block")  # Gemma 4 keeps the dense MLP beside its experts
            return self._mixture() + (self._matrices() * self.hidden * self.intermediate if beside else 0)
        is_pure_mamba = not self.heads and self._mamba() > 0
        if is_pure_mamba or (self._one_block and self.kinds[index] != "mlp"):
            return 0
        width = config.number("intermediate_size_mlp", "dense_intermediate_size", default=self.intermediate)
        return self._matrices() * self.hidden * width

    def _mixture(self) -> int:
        number = self._config.number
        width = number("moe_intermediate_size", default=self.intermediate)
        routed = self._experts * width * number("moe_latent_size", default=self.hidden)
        shared_width = number(
            "shared_expert_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "shared_intermediate_size",
            "shared_experts_intermediate_size",
            default=width * number("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
        )
        if self._config.model_type == "llama4_text":  # its one shared expert is in no config
            shared_width = width
        return self._matrices() * (routed + shared_width * self.hidden) + self._experts * self.hidden

    def _matrices(self) -> int:
        """How many an MLP has: three with a gate, and two without."""
        config = self._config
        activation = config.get(
            "mlp_hidden_act", "hidden_act", "hidden_activation", "activation_function", "activation"
        )
        if _GATED_FAMILY.search(config.model_type):
            return 3
        if activation is None:  # gates came into use before grouped keys did
            return 3 if config.get("num_key_value_heads", "multi_query_group_num", "kv_n_heads") else 2
        return 3 if _GATED_ACTIVATION.search(str(activation)) else 2
