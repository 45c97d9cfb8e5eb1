"""A tiny Llama's folder, its logits in float64 NumPy, and a driver for the example's server."""

import collections
import json

import numpy as np

SPECIAL = ["<unk>", "<s>", "</s>", "<end>", "system", "user", "assistant"]
WORDS = [*SPECIAL, *(f"w{i}" for i in range(len(SPECIAL), 32))]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.content == "w31" %}{{ raise_exception("not that word") }}{% endif %}
    {{ message.role }} {{ message.content }} {{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant{% endif %}"""
#: Of its four frequencies, one is kept, one is blended and two are scaled.
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 40,
}
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "max_position_embeddings": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 0.01,
    "rope_theta": 100.0,
    "rope_scaling": LLAMA_3_ROPE,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}


def random_weights():
    """Large ones, so that every position and every key matters to the logits."""
    import ml_dtypes

    layer = {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    layer |= {"self_attn.q_proj": (32, 16), "self_attn.o_proj": (16, 32)}
    layer |= {"self_attn.k_proj": (16, 16), "self_attn.v_proj": (16, 16)}
    layer |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)}
    shapes = {f"model.layers.{i}.{name}": x for i in range(2) for name, x in layer.items()}
    shapes |= {"model.embed_tokens": (32, 16), "lm_head": (32, 16), "model.norm": (16,)}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.normal(len(shape) == 1, 0.4, shape).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }


def write_folder(folder):
    """In Hugging Face's format, with two shards, and a tokenizer that was saved set to truncate."""
    from safetensors.numpy import save_file

    weights = random_weights()
    shards = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: x for name, x in weights.items() if shards[name] == shard}, folder / shard)
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    texts = [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]
    files = {
        "model.safetensors.index.json": {"weight_map": shards},
        "config.json": CONFIG,
        "generation_config.json": {"eos_token_id": [0, 3]},
        "tokenizer_config.json": {
            "bos_token": {"content": "<s>"},
            "eos_token": "</s>",
            "chat_template": TEMPLATE,
        },
        "tokenizer.json": {
            "version": "1.0",
            "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [start, texts[0]],
                "pair": [start, *texts],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
            },
            "model": {
                "type": "WordLevel",
                "vocab": {word: index for index, word in enumerate(WORDS)},
                "unk_token": WORDS[0],
            },
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _frequency(pair):
    plain, rope = CONFIG["rope_theta"] ** (-2 * pair / CONFIG["head_dim"]), LLAMA_3_ROPE
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    if turns > high:
        return plain
    if turns < low:
        return plain / rope["factor"]
    return (plain * (turns - low) + plain / rope["factor"] * (high - turns)) / (high - low)


def reference_logits(tokens, head="lm_head"):
    """[tokens, vocabulary], of the model in `write_folder`."""
    weights = {name: np.float64(x) for name, x in random_weights().items()}
    T = len(tokens)
    turn = np.exp(1j * np.outer(range(T), [_frequency(pair) for pair in range(4)]))[:, None]

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        square = np.mean(x**2, -1, keepdims=True) + CONFIG["rms_norm_eps"]
        return x / np.sqrt(square) * weights[f"{name}.weight"]

    x = weights["model.embed_tokens.weight"][list(tokens)]
    for at in ("model.layers.0", "model.layers.1"):
        normed = norm(f"{at}.input_layernorm", x)
        q, k, v = (linear(f"{at}.self_attn.{n}_proj", normed).reshape(T, -1, 8) for n in "qkv")
        q, k = ((y[..., :4] + 1j * y[..., 4:]) * turn for y in (q, k))
        scores = np.einsum("tnh,snh->nts", q, k.conj().repeat(2, 1)).real / np.sqrt(8)
        chances = np.exp(scores) * np.tri(T)
        mixed = np.einsum("nts,snh->tnh", chances / chances.sum(-1, keepdims=True), v.repeat(2, 1))
        x = x + linear(f"{at}.self_attn.o_proj", mixed.reshape(T, -1))
        normed = norm(f"{at}.post_attention_layernorm", x)
        gate, up = (linear(f"{at}.mlp.{n}_proj", normed) for n in ("gate", "up"))
        x = x + linear(f"{at}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return linear(head, norm("model.norm", x))


def run(server, arrivals, cancellations=None):
    """For each request, the logits [answer, vocabulary] from which its tokens were drawn.

    `arrivals` are (step, prompt, max_tokens). `cancellations` maps a step to a request's number.
    """
    requests, logits, step = [], collections.defaultdict(list), 0
    while server.is_busy or len(requests) < len(arrivals):
        requests += [server.submit(*request) for when, *request in arrivals if when == step]
        if step in (cancellations or {}):
            server.cancel(requests[cancellations[step]])
        writers, rows = server.step()
        for row, request in writers.items():
            logits[request].append(np.asarray(rows)[row])
        assert not server.cache.refused.any()
        step += 1
        assert step < 1000
    return {request: np.array(logits[request]) for request in requests}


def of_the_answer(request, logits):
    """The rows of a full pass over the request's tokens that predict its answer."""
    return logits[request.prompt_length - 1 : -1]
