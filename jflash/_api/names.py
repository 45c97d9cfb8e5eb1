"""Tells a user who gave an unknown keyword what jflash calls it, and where the meaning differs."""

import difflib
import functools
import inspect
import itertools
import re
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

#: The keywords of flash-attn, torch, FlexAttention, xFormers, tokamax, Flax, Keras and Pallas.
_ADVICE_BY_NAMES = {
    "q": "Use query",
    "k": "Use key",
    "v": "Use value",
    "causal use_causal_mask": (
        "Use is_causal. On batch rows it aligns the mask at the top left, so for flash-attn's "
        "bottom right add query_offset=S - T. Packed sequences are aligned there already"
    ),
    "window_size window": (
        "Use local_window_size=(left, right). A side without a limit is None, not -1"
    ),
    "window_size_left window_size_right window_left": (
        "Use local_window_size=(left, right), with None, not -1, for a side without a limit"
    ),
    "sliding_window sliding_window_size sliding_window_length": (
        "Use local_window_size=(left, right), whose sides do not count the query's own key: a "
        "causal window of W tokens is (W - 1, 0)"
    ),
    "attn_mask attention_mask": (
        "Use mask for booleans, where True shows a key, and bias for floats that are added. They "
        "broadcast to [..., N, T, S], so a padding mask [B, S] needs [:, None, None]"
    ),
    "key_padding_mask": (
        "Use mask=~key_padding_mask[:, None, None], as True shows a key here, or give "
        "key_value_seq_lengths"
    ),
    "attn_bias attention_bias": "Use bias for an array, and mask for one of jflash.masks",
    "ab": "Use bias, which is added after the scale and not before it",
    "mask_mod": "Use mask=jflash.masks.FromFunction(mask_mod)",
    "block_mask": (
        "Use mask=jflash.masks.FromFunction(mask_mod) for a function, or "
        "mask=jflash.masks.Blocks(layout, size) for a layout"
    ),
    "softmax_scale logits_scale scaling": "Use scale",
    "sm_scale": "Use scale. Its default is H ** -0.5, where Pallas has 1",
    "softcap soft_cap attn_logits_soft_cap": "Use logits_soft_cap. No cap is None, not 0",
    "dropout dropout_p p": "Use dropout_rate. It needs dropout_key=jax.random.key(...)",
    "dropout_rng dropout_seed seed rng": "Use dropout_key, a key from jax.random.key",
    "broadcast_dropout": "Only the Flax layers of jflash.nn, and their attention_fn, take that",
    "deterministic": (
        "For flash-attn's gradients that are the same in each run, use reproducible. For Flax's "
        "switch, give dropout_rate=0"
    ),
    "learnable_sink s_aux sink": "Use sinks",
    "return_lse return_softmax_lse": "Use return_residual. Its lse is [..., T, N], not [..., N, T]",
    "return_residuals save_residuals return_aux": (
        "Use return_residual, which adds one array to the result: lse, as [..., T, N]"
    ),
    "return_attn_probs need_weights return_attention_scores output_attentions sow_weights": (
        "jflash.weights computes the weights, and return_residual gives lse"
    ),
    "seqused_q q_seqlen q_seq_lengths": "Use query_seq_lengths",
    "seqused_k kv_seqlen kv_seq_lengths kv_lens": "Use key_value_seq_lengths",
    "cache_seqlens": (
        "Use key_value_seq_lengths, which counts the new tokens too, and query_offset for the "
        "position of the first query. jflash.KVCache also writes the cache"
    ),
    "cu_seqlens cu_seqlens_q cu_seqlens_k cu_seqlens_kv": (
        "jflash.attention_varlen takes packed sequences, by cu_seqlens_q and cu_seqlens_k"
    ),
    "max_seqlen_q max_seqlen_k max_seqlen": "Leave it out: no bound on the lengths is needed",
    "block_table block_tables page_table page_indices": "jflash.paged_attention takes a page_table",
    "q_segment_ids kv_segment_ids": "Use segment_ids=(those of the queries, those of the keys)",
    "q_indices k_indices q_offset": "Use query_offset, the position of query 0 among the keys",
    "k_descale k_scale": "Use key_scale",
    "v_descale v_scale": "Use value_scale",
    "enable_gqa": "Leave it out: keys and values may always have fewer heads than the queries",
    "q_sharding k_sharding": "Leave it out: jflash follows the shardings of its arrays",
    "force_fp32_for_softmax logits_dtype": "Leave it out: logits and softmax are in float32",
    "backend flash_attention backward_pass_impl": (
        "Leave it out for the fastest kernels, or name a back end as implementation"
    ),
    "block_sizes block_q block_k num_warps num_stages num_splits pack_gqa kernel_options": (
        "Leave it out: jflash chooses its tiles, and jflash.explain reports them"
    ),
}
_ADVICE = {name: advice for names, advice in _ADVICE_BY_NAMES.items() for name in names.split()}
#: The arguments that a piece of advice tells a user to give.
_RECOMMENDED = re.compile(r"(?<=[Uu]se )\w+|\w+(?==)")
NO_NAMES: Mapping[str, str] = types.MappingProxyType({})


def advice(name: str, known: Collection[str], renamed: Mapping[str, str] = NO_NAMES) -> str:
    """Sentences after a space, or "", for a keyword that is none of the `known`.

    `renamed` has a framework's words for the options that its layer takes under another name.
    """
    if name in renamed:
        return f" Use {renamed[name]}."
    if name in _ADVICE:
        return _as_far_as_it_holds(_ADVICE[name], known, renamed)
    nearest = difflib.get_close_matches(name, [*known, *_ADVICE], 1, cutoff=0.75)
    if not nearest:
        return ""
    if nearest[0] in known:
        return f" Did you mean {renamed.get(nearest[0], nearest[0])}?"
    # It may be one of jflash's own options, which this function does not take.
    return "" if name in _ADVICE[nearest[0]] else advice(nearest[0], known, renamed)


def _as_far_as_it_holds(text: str, known: Collection[str], renamed: Mapping[str, str]) -> str:
    """The sentences before the first that recommends an argument which would be refused too."""
    sentences = itertools.takewhile(
        lambda sentence: all(x in known or x in renamed for x in _RECOMMENDED.findall(sentence)),
        text.split(". "),
    )
    text = "".join(f" {sentence}." for sentence in sentences)
    return _RECOMMENDED.sub(lambda found: renamed.get(found[0], found[0]), text)


def suggesting(function: Function, also: Iterable[str] = ()) -> Function:
    """Adds `advice` to Python's error for an unknown keyword. `also` has those of its `**`."""
    known = [*inspect.signature(function).parameters, *also]

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except TypeError as error:
            found = re.match(r".*\(\) got an unexpected keyword argument '(\w+)'", str(error))
            if found and found[1] in keywords and found[1] not in known:
                error.args = (f"{found[0]}.{advice(found[1], known)}",)
            raise

    return cast(Function, call)
