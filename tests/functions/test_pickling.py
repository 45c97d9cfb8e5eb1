"""Masks, layers that hold them, and sparse matrices survive pickling, into a new process too."""

import io
import pathlib
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jflash
from jflash._selfcheck.reference import reference
from jflash.masks import (
    Blocks,
    Causal,
    FromFunction,
    Neighborhood,
    Prefix,
    Segments,
    Selected,
    Window,
)
from jflash.sparse import BSR
from tests.support.oracle import draw

T = 12
ROW, COLUMN = np.indices((T, T), np.int32)
IDS, ENDS = np.arange(T, dtype=np.int32) // 5, np.array([2, 7, 9], np.int32)
INPUTS = draw(np.float32, T=T, N=1, H=8)


def documents(ids):
    ids = jnp.asarray(ids)
    return FromFunction(lambda b, n, i, j: ids[i] == ids[j])


def id_of(i):
    return jnp.asarray(IDS)[i]


def search(i):
    return jnp.searchsorted(ENDS, i)


def halved(i):
    return lax.while_loop(lambda x: x > 1, lambda x: x // 2, i)


def coin(i, j):
    return jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), i * T + j))


#: Each function of (i, j), and its values.
FUNCTIONS = {
    "arithmetic": (lambda i, j: (i - j) % 3 == 0, (ROW - COLUMN) % 3 == 0),
    "floats": (lambda i, j: jax.nn.relu(i - 2.5) > j, np.maximum(ROW - 2.5, 0) > COLUMN),
    "captured": (lambda i, j: id_of(i) == id_of(j), IDS[ROW] == IDS[COLUMN]),
    "searchsorted": (
        lambda i, j: search(i) == search(j),
        np.searchsorted(ENDS, ROW) == np.searchsorted(ENDS, COLUMN),
    ),
    "captured in a branch": (
        lambda i, j: lax.cond(i > 3, lambda: jax.jit(id_of)(j) > 0, lambda: i > j),
        np.where(ROW > 3, IDS[COLUMN] > 0, ROW > COLUMN),
    ),
    "loops": (
        lambda i, j: lax.fori_loop(0, 3, lambda k, x: x + k, halved(i)) > j,
        np.minimum(ROW, 1) + 3 > COLUMN,
    ),
    "scatter": (
        lambda i, j: jnp.asarray(IDS).at[i].add(2)[j] > 1,
        IDS[COLUMN] + 2 * (ROW == COLUMN) > 1,
    ),
    "reduce": (
        lambda i, j: lax.reduce(jnp.stack([i, j]), 0, lambda x, y: x ^ y, (0,)) < 4,
        ROW ^ COLUMN < 4,
    ),
    "random": (coin, None),
}


def mask_of(name):
    return FromFunction(lambda b, n, i, j: FUNCTIONS[name][0](i, j))


def reloaded(x):
    return pickle.loads(pickle.dumps(x))


def on_all_scores(function):
    return jax.jit(jax.vmap(jax.vmap(function)))(ROW, COLUMN)


def values_of(mask):
    return on_all_scores(lambda i, j: mask.fn(jnp.int32(0), jnp.int32(0), i, j))


def attend(mask):
    return jflash.attention(*INPUTS[:3], mask=mask, implementation="xla")


def attended(seen):
    return reference(*INPUTS[:4], bias=np.where(seen, 0, -np.inf)).out


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name):
    (function, want), mask = FUNCTIONS[name], mask_of(name)
    loaded = reloaded(mask)
    want = on_all_scores(function) if want is None else want
    np.testing.assert_array_equal(values_of(loaded), want)
    assert jax.tree.structure(loaded) == jax.tree.structure(mask)
    assert repr(loaded) == repr(mask)


def test_replaced_and_stacked_arrays_compile_nothing(compiles):
    mask = documents(IDS)
    stacked = reloaded(jax.tree.map(lambda x: jnp.stack([x, x % 2]), mask))
    second = jax.tree.map(lambda x: x[1], stacked)
    attend(mask)
    assert not compiles(lambda: attend(second))
    np.testing.assert_allclose(attend(second), attended(IDS[ROW] % 2 == IDS[COLUMN] % 2), atol=1e-5)


def test_the_trace_is_stored_and_not_the_function():
    reach = 2
    mask = FromFunction(lambda b, n, i, j: abs(i - j) <= reach)
    reach = 5
    np.testing.assert_array_equal(values_of(reloaded(mask)), abs(ROW - COLUMN) <= 2)


def test_a_trace_on_a_mesh():
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))):
        mask = mask_of("searchsorted")
    np.testing.assert_array_equal(values_of(reloaded(mask)), FUNCTIONS["searchsorted"][1])


def test_the_other_masks():
    mask = (Causal() | Prefix(ENDS[:1]) | Window(1, None)) & Segments(IDS, jnp.asarray(IDS))
    mask &= Blocks([[1, 0], [1, 1]], (6, 8)) & (COLUMN != 3)
    (leaves, structure), (want, wanted) = map(jax.tree.flatten, (reloaded(mask), mask))
    assert structure == wanted
    jax.tree.map(np.testing.assert_array_equal, leaves, want)


def test_a_sparse_matrix():
    dense = np.kron(np.tri(2), [[1, 2], [3, 4]]).astype(np.float32)
    np.testing.assert_array_equal(reloaded(BSR.fromdense(dense, 2)).todense(), dense)


def test_what_cannot_be_stored_is_named():
    def asks_python(b, n, i, j):
        return jax.pure_callback(np.greater, jax.ShapeDtypeStruct((), bool), i, j)

    with pytest.raises(pickle.PicklingError, match="asks_python: it uses pure_callback"):
        pickle.dumps(FromFunction(asks_python))


def test_a_trace_by_another_jax(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "__version__", "0.1")
        stored = pickle.dumps(mask_of("loops"))
    np.testing.assert_array_equal(values_of(pickle.loads(stored)), FUNCTIONS["loops"][1])
    with pytest.raises(pickle.UnpicklingError, match=r"traced by JAX 0\.1, .* make its mask anew"):
        pickle.loads(stored.replace(b"unroll", b"former"))


def test_layers_in_a_new_process():
    cloudpickle, nn, nnx = map(pytest.importorskip, ("cloudpickle", "flax.linen", "flax.nnx"))
    names = "captured", "searchsorted", "random"
    mask = mask_of(names[0]) & mask_of(names[1]) | mask_of(names[2]) & Causal()
    seen = FUNCTIONS[names[0]][1] & FUNCTIONS[names[1]][1] | on_all_scores(coin) & (COLUMN <= ROW)
    x, theirs = INPUTS.query[:, :, 0], nn.MultiHeadAttention(1)
    want, parameters = theirs.init_with_output(jax.random.key(0), x, mask=seen)
    in_nnx = jflash.nn.nnx.MultiHeadAttention(1, 8, decode=False, mask=mask, rngs=nnx.Rngs(0))
    nnx.update(in_nnx, parameters["params"])
    in_linen = [
        jflash.nn.linen.MultiHeadAttention(1, mask=mask),
        nn.MultiHeadAttention(1, attention_fn=jflash.nn.linen.attention_fn(mask=mask)),
    ]
    program = """
import pickle, sys, jax, numpy as np
jax.config.update("jax_default_matmul_precision", "highest")
in_linen, in_nnx, parameters, x, want = pickle.load(sys.stdin.buffer)
for got in [in_nnx(x), *(layer.apply(parameters, x) for layer in in_linen)]:
    np.testing.assert_allclose(got, want, atol=1e-5)
"""
    stored = cloudpickle.dumps((in_linen, in_nnx, parameters, x, want))
    root = pathlib.Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", program], input=stored, cwd=root, check=True)


def test_masks_that_a_release_stored_still_open():
    """The file is from commit ad27be9."""
    pytest.importorskip("flax")
    stored = pathlib.Path(__file__).with_name("released_masks.pickle").read_bytes()
    mask, attention_fn = pickle.loads(stored)
    seen = ((COLUMN <= ROW) | (COLUMN < 2)) & (ROW - COLUMN <= 7) & (IDS[ROW] == IDS[COLUMN])
    seen &= (COLUMN // 4 <= ROW // 4) & (COLUMN != ROW - 1)
    got = jflash.attention(*INPUTS[:3], mask=mask)
    want = reference(*INPUTS[:4], mask=lambda *_: seen).out
    np.testing.assert_allclose(got, want, atol=1e-5)
    assert attention_fn == jflash.nn.linen.attention_fn(mask=Window(3, 0), logits_soft_cap=5.0)


def test_pickles_name_only_paths_that_are_kept():
    """Users' files hold these names, so moving one would make those files unreadable."""
    named = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    function = FromFunction(lambda b, n, i, j: jax.jit(id_of)(i) > search(j))
    mask = (Causal() | Prefix(2)) & Window(1, 1) & Segments(IDS) & Blocks([[1]], T) & function
    mask &= ~Selected([[0]], T) & Neighborhood(T, 1)
    matrix = BSR.fromdense(np.eye(4, dtype=np.float32), 2)
    stored = pickle.dumps((mask & (ROW > COLUMN), matrix))
    Recording(io.BytesIO(stored)).load()
    _, (_, (_, trace)) = function.fn.program.__reduce__()
    Recording(io.BytesIO(trace)).load()
    named.add("jflash._functions.pickling._unspecified")  # JAX 0.10 does not put it in this trace.
    assert {x.removeprefix("jflash.") for x in named if x.startswith("jflash.")} == {
        *(f"_masks.base.{x}" for x in ("Booleans", "Complement", "Intersection", "Union")),
        *("_masks.neighborhood.Neighborhood", "_masks.selected.Selected"),
        *(f"_masks.ranges.{x}" for x in ("Causal", "Prefix", "Window")),
        *("_masks.blocks.Blocks", "_masks.function.FromFunction", "_masks.segments.Segments"),
        *(f"_functions.closures.{x}" for x in ("Hoisted", "_unpickled")),
        *(f"_functions.pickling.{x}" for x in ("_equation", "_jaxpr", "_type", "_unspecified")),
        "_static.StaticInt",
        "sparse._bsr.BSR",
    }


def test_functions_that_a_release_stored_still_open():
    """In a process that has not imported jflash."""
    paths = ["_attention.attention", "_varlen.attention_varlen", "_merge.merge", "_explain.explain"]
    paths += ["_ring.ring_attention", "_ring.order.to_zigzag", "_plot.plot"]
    program = f"""
import pickle
for path in {paths}:
    module, name = path.rsplit(".", 1)
    found = pickle.loads(f"cjflash.{{module}}\\n{{name}}\\n.".encode())
    import jflash
    assert found is getattr(jflash.masks if name == "plot" else jflash, name)
"""
    subprocess.run(
        [sys.executable, "-c", program], check=True, cwd=pathlib.Path(jflash.__file__).parents[1]
    )
