"""What is particular to a GPU call: streams, graphs, synchronisation, devices, kinds of array."""

import concurrent.futures
import itertools
import sys

import numpy as np
import pytest
from cases import Case, build
from tester import assert_same_bits, named_gradients, put, run, run_on

import fused_lstm as fl
from fused_lstm import _arrays, _native

INDEXED = Case(batch=4, layers=2, vocabulary=9, lengths=True, slots=True, out=True)
BAD = [
    ("lengths", -1, ValueError, "lengths must be between 0 and the . steps, got -1 in row 2"),
    ("lengths", 99, ValueError, "got 99 in row 2"),
    ("slots", -5, IndexError, "slots must not be negative, got -5"),
    ("slots", 7, IndexError, "state's 7 rows, got 7"),
    ("slots", 1, ValueError, "slots must be distinct, got 1 twice"),
    ("ids", 2**31 - 1, IndexError, "got 2147483647 at step 0 of sequence 2"),
    ("ids", -1, IndexError, "table's 9 rows, got -1"),
]


def indexed_call(case, name=None, value=None):
    """With `value` for row 2 of the indices `name`."""
    call = build(case)
    call.options.update(slots=np.array([4, 1, 0, 6]), lengths=np.full(4, case.steps))
    call.x.ids[...] = np.arange(4)
    if name:
        (call.x.ids[0] if name == "ids" else call.options[name])[2] = value
    return call


@pytest.mark.parametrize(("name", "value", "error", "message"), BAD)
def test_bad_indices_are_refused_before_anything_is_written(gpu, name, value, error, message):
    call, before = put(gpu, INDEXED, indexed_call(INDEXED, name, value))
    with pytest.raises(error, match=message):
        run(fl, call)
    assert np.isnan(gpu.get(call.options["out"])).all()
    np.testing.assert_array_equal(gpu.get(call.state.c), before.state.c)


@pytest.mark.parametrize(("name", "value"), [bad[:2] for bad in BAD])
def test_unchecked_a_bad_row_turns_to_nan_and_spares_the_others(tier, name, value):
    case = INDEXED.but(steps=tier.steps[0])
    clean = run_on(tier, case, True, indexed_call(case))
    with fl.unchecked_indices():
        spoilt = run_on(tier, case, True, indexed_call(case, name, value))
    bad = [1, 2] if (name, value) == ("slots", 1) else [2]
    assert np.isnan(spoilt["y"][:, bad]).all()
    assert np.isnan(spoilt["grads.state.c"][:, bad]).all()
    np.testing.assert_array_equal(*(np.delete(r["y"], bad, 1) for r in (spoilt, clean)))
    np.testing.assert_array_equal(*(r["state.c"][:, 2:] for r in (spoilt, clean)))


def test_unchecked_a_bad_id_embeds_as_nan_and_has_no_gradient(gpu):
    ids, table = gpu.put(np.array([[1, 5, -1]])), gpu.put(np.ones((5, 8), np.float32))
    with fl.unchecked_indices():
        x, backward = fl.embedding_dropout_vjp(ids, table, 0.0, batch_first=True)
    np.testing.assert_array_equal(gpu.get(x)[0, :, 0], [1, np.nan, np.nan])
    np.testing.assert_array_equal(gpu.get(backward(x).rows), [1])


def test_a_replayed_graph_carries_the_state_and_draws_fresh_masks(tier):
    case = Case(steps=tier.steps[0], layers=2, vocabulary=9, lengths=True, seed=3)
    call = build(case)
    call.options["lengths"][...] = case.steps
    call.x.ids[...] = np.arange(2)
    seed = tier.put(np.array([0]))

    def trainer():
        tokens, weights, state, options, upstream = put(tier, case, call)[0]
        tokens = tokens._replace(p=0.3, seed=seed)
        options["dropout"] = fl.Dropout(0.3, 0.3, 0.3, 0.3, seed)

        def step():
            y, backward = fl.fused_lstm_vjp(tokens, weights, state, **options)
            grads = backward(*upstream)
            grads.x.add_to(tokens.table, -0.1)
            return [y, *state, tokens.table, *grads.weights.arrays()]

        return step

    trainer()()  # The trials, and the start of cuBLAS.
    eager, captured = trainer(), trainer()
    results, replay = tier.capture(captured)
    for value in (1, 2, 3):
        seed[...] = value
        expected = eager()
        replay()
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(tier.get(actual), tier.get(wanted))


def test_calls_from_many_threads_on_their_own_streams_agree(gpu):
    case = Case(steps=4, batch=3, layers=2, lengths=True)
    expected = run_on(gpu, case, backward=True)

    def work(_):
        with gpu.xp.cuda.Stream(non_blocking=True):
            return run(fl, put(gpu, case)[0], gpu.get, backward=True)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for actual in pool.map(work, range(8)):
            assert_same_bits(actual, expected)


def test_the_masks_are_the_cpus(gpu):
    rng = np.random.default_rng(0)
    ids, table = rng.integers(0, 99, (50, 7)), rng.standard_normal((99, 12), np.float32)
    for scope in ("sequence", "batch", "token"):
        options = {"batch_first": False, "seed": 5, "scope": scope}
        x = fl.embedding_dropout(gpu.put(ids), gpu.put(table), 0.3, **options)
        np.testing.assert_array_equal(gpu.get(x), fl.embedding_dropout(ids, table, 0.3, **options))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_move_to_the_gpu_and_back(gpu, dtype, tmp_path):
    weights = fl.Weights.random(3, 4, dtype=dtype, seed=0)
    moved = weights.to("cuda")
    state = moved.zero_state(2)
    assert (moved.device, moved.dtype, moved.pack().device) == ("cuda:0", dtype, "cuda:0")
    y = fl.fused_lstm(gpu.put(np.ones((2, 2, 3)), dtype), moved.pack(), state, lengths=[2, 1])
    assert all(isinstance(array, gpu.xp.ndarray) for array in (y, *state.copy()))
    np.testing.assert_array_equal(gpu.get(state.h)[0], gpu.get(y)[[1, 0], [0, 1]])
    moved.save(tmp_path / "weights")
    for back in (moved.to("cpu"), fl.Weights.load(tmp_path / "weights")):
        assert_same_bits(back.state_dict(), weights.state_dict())


def test_nothing_moves_between_devices_silently(gpu):
    x, weights = np.ones((1, 1, 3), np.float32), fl.Weights.random(3, 4)
    on_gpu = weights.to("cuda")
    for arguments, options, message in [
        ((gpu.put(x), weights), {}, "x must be on cpu like weights, got cuda:0"),
        ((x, on_gpu), {}, "x must be on cuda:0 like weights, got cpu"),
        ((gpu.put(x), weights.pack()), {}, "packed on the CPU"),
        ((gpu.put(x), on_gpu, weights.zero_state(1)), {}, "state.h must be on cuda:0"),
        ((gpu.put(x), on_gpu), {"lengths": np.ones(1, int)}, "lengths must be on cuda:0"),
    ]:
        with pytest.raises(ValueError, match=message):
            fl.fused_lstm(*arguments, **options)
    with pytest.raises(TypeError, match="packed weights are for inference"):
        fl.fused_lstm_vjp(gpu.put(x), on_gpu.pack())
    with pytest.raises(ValueError, match="int8 is for the CPU"):
        on_gpu.pack("int8")


class Foreign:
    """A CUDA array of a library that this package has never heard of."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(array):
        return Foreign(array)


def test_other_cuda_arrays_go_in_through_dlpack_and_the_same_kind_comes_out(gpu):
    case = Case(vocabulary=9, lengths=True, mask=True, static=2)
    call = build(case).map(
        lambda a, _: Foreign(gpu.put(a, "float32" if a.dtype == float else None))
    )
    actual = run(fl, call, lambda array: gpu.get(array.array), backward=True)
    assert_same_bits(actual, run_on(gpu, case, backward=True))


@pytest.mark.parametrize(
    ("case", "waits"),
    [(Case(mask=True, reset=True, recurrent=0.5), 0), (INDEXED, 1), (Case(lengths=True), 1)],
)
def test_only_indices_cost_a_synchronisation(emulated, case, waits):
    run_on(emulated, case, backward=True)
    x, weights, state, options, upstream = put(emulated, case)[0]

    def count():
        with emulated.emulator.counting() as counts:
            grads = fl.fused_lstm_vjp(x, weights, state, **options)[1](*upstream)
        assert named_gradients(grads)
        return counts.waits

    assert count() == waits
    with fl.unchecked_indices():
        assert count() == 0


def test_a_call_on_another_librarys_arrays_finishes_before_it_returns(emulated):
    x, weights, *_ = put(emulated, Case())[0]
    fl.fused_lstm(x, weights)
    with emulated.emulator.counting() as counts:
        fl.fused_lstm(Foreign(x), weights)
    assert counts.waits == 1


@pytest.mark.parametrize(
    "options", [{}, {"reset": True, "slots": True, "vocabulary": 5, "projection": 3}]
)
def test_a_single_step_is_one_launch_per_layer(emulated, options):
    call = put(emulated, Case(steps=1, layers=3, bidirectional=True, **options))[0]
    run(fl, call, emulated.get)
    with emulated.emulator.counting() as counts, fl.unchecked_indices():
        run(fl, call, emulated.get)
    assert (counts.kernels, counts.library_calls) == (3, 0)


def test_the_launches_of_a_sequence_do_not_grow_with_its_length(emulated):
    def launches(steps):
        with emulated.emulator.counting() as counts:
            run_on(emulated, Case(steps=steps, bidirectional=True), backward=True)
        return counts.kernels, counts.library_calls

    launches(3)
    assert launches(3) == launches(12) == (5, 8)


def test_work_goes_on_the_current_stream_and_exporters_are_told_so(emulated):
    x, weights, *_ = put(emulated, Case())[0]
    fl.fused_lstm(x, weights)
    assert x.ordered_on == 1
    with emulated.xp.cuda.Stream() as stream, emulated.emulator.counting() as counts:
        fl.fused_lstm(x, weights)
    assert counts.stream == x.ordered_on == stream.ptr


def test_a_call_runs_on_its_arrays_device_and_restores_the_current_one(emulated):
    with emulated.on(emulated.emulator.Card(processors=3)) as ordinal:
        x, weights, *_ = put(emulated, Case())[0]
    assert fl.fused_lstm(x, weights).device.id == ordinal
    assert emulated.emulator.library().emulator_current_device() == 0
    with pytest.raises(ValueError, match=f"x must be on cuda:0 like weights, got cuda:{ordinal}"):
        fl.fused_lstm(x, weights.to("cuda:0"))


def test_a_first_call_during_capture_says_to_warm_up(emulated):
    with emulated.on(emulated.emulator.Card(processors=2)):
        x, weights, *_ = put(emulated, Case())[0]
        with pytest.raises(RuntimeError, match="make the call once before"):
            emulated.capture(lambda: fl.fused_lstm(x, weights))


@pytest.mark.parametrize("name", ["steps", "block"])
def test_running_out_of_memory_at_any_point_leaves_the_state_whole(emulated, monkeypatch, name):
    """Only the upper layer has its input staged, and column-major weights are copied."""
    emulated.native.force_tier(name)
    x, weights, state, options, _ = put(emulated, Case(layers=2, between_layers=0.5))[0]
    weights = weights.map(lambda array: emulated.put(emulated.get(array).T).swapaxes(0, -1))
    fl.fused_lstm(x, weights)  # The trial.
    before, empty = emulated.get(state.c), emulated.xp.empty

    def scarce(*arguments):
        if next(granted, None) is None:
            raise MemoryError
        return empty(*arguments)

    monkeypatch.setattr(emulated.xp, "empty", scarce)
    for allocations in itertools.count():
        granted = iter(range(allocations))
        try:
            fl.fused_lstm(x, weights, state, **options)
            break
        except MemoryError:
            np.testing.assert_array_equal(emulated.get(state.c), before, f"after {allocations}")
    assert allocations > 0


def test_a_variable_forces_a_tier(emulated, monkeypatch):
    for name in ("grid", "steps"):
        monkeypatch.setenv("FUSED_LSTM_CUDA_TIER", name)
        _native._ready_cuda.cache_clear()
        assert emulated.plan(5, 1, 8, 8)["tier"] == name
    with monkeypatch.context() as patch:
        patch.setenv("FUSED_LSTM_CUDA_TIER", "warp")
        _native._ready_cuda.cache_clear()
        with pytest.raises(ValueError, match=r"FUSED_LSTM_CUDA_TIER.* grid, got 'warp'"):
            emulated.plan(5, 1, 8, 8)


@pytest.mark.parametrize(
    ("absent", "error", "advice"),
    [
        ("fused_lstm._cuda", RuntimeError, "no CUDA back end.*FUSED_LSTM_CUDA=ON"),
        ("cuda.pathfinder", RuntimeError, "cuBLAS: install .* cuda extra"),
        ("cupy", ImportError, "need CuPy: install .* cuda extra"),
    ],
)
def test_what_is_missing_is_named_with_its_remedy(emulated, absent, error, advice):
    x, weights, *_ = put(emulated, Case())[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, absent, None)
        _native._ready_cuda.cache_clear()
        with pytest.raises(error, match=advice):
            fl.fused_lstm(x, weights) if absent != "cupy" else _arrays.runtime_on("cuda")
