"""The compiled suite's counter, on programs that are small enough to count by hand."""

import importlib.util

import jax
import pytest

from engine import PatchjetError, recipes
from engine.benchmark import counts, processes
from engine.benchmark.programs import Programs
from engine.training import devices

HELPERS = """HloModule small, entry_computation_layout={(f32[100,10]{1,0})->f32[]}

%add (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %sum = f32[] add(%a, %b), metadata={op_name="jit(f)/add(x)"}
}

%take (p: f32[100,10], i: s32[2]) -> bf16[2,10] {
  %p = f32[100,10]{1,0} parameter(0)
  %flat = f32[100,1,10]{2,1,0} bitcast(%p)
  %i = s32[2]{0} parameter(1)
  %taken = f32[2,10]{1,0} gather(%flat, %i), offset_dims={1}, slice_sizes={1,1,10}
  ROOT %half = bf16[2,10]{1,0} convert(%taken)
}

%take_and_sum (p: f32[100,10]) -> (f32[1,10], f32[]) {
  %p = f32[100,10]{1,0} parameter(0)
  %row = f32[1,10]{1,0} slice(%p), slice={[0:1], [0:10]}
  %zero = f32[] constant(0)
  %all = f32[] reduce(%p, %zero), dimensions={0,1}, to_apply=%add
  ROOT %both = (f32[1,10]{1,0}, f32[]) tuple(%row, %all)
}

%put (p: f32[100,10], i: s32[]) -> f32[100,10] {
  %p = f32[100,10]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %row = f32[1,10]{1,0} iota(), iota_dimension=1
  ROOT %new = f32[100,10]{1,0} dynamic-update-slice(%p, %row, %i, %i)
}

%body (p: f32[100,10]) -> f32[100,10] {
  %p = f32[100,10]{1,0} parameter(0)
  %begun = f32[100,10]{1,0} all-reduce-start(%p), replica_groups={{0,1}}, to_apply=%add
  %done = f32[100,10]{1,0} all-reduce-done(%begun)
  ROOT %twice = f32[100,10]{1,0} add(%done, %done)
}

%outer (p: f32[100,10]) -> f32[100,10] {
  %p = f32[100,10]{1,0} parameter(0)
  ROOT %w = f32[100,10]{1,0} while(%p), condition=%add, body=%body, TRIPS
}

ENTRY %main (x: f32[100,10], rows: s32[2], at: s32[]) -> f32[] {
  %x = f32[100,10]{1,0} parameter(0)
  %rows = s32[2]{0} parameter(1)
  %at = s32[] parameter(2)
"""
TRIPS = 'backend_config={"known_trip_count":{"n":"3"}}'


def counted(line):
    return counts.count(f"{HELPERS}  ROOT %y = {line}\n}}\n".replace("TRIPS", TRIPS))


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("f32[1000]{0} bitcast(%x)", (0, 0, 0, 0)),
        ("f32[100,10]{0,1} copy(%x)", (1, 8000, 0, 0)),
        ("pred[100,10]{1,0} compare(%x, %x), direction=EQ", (1, 5000, 0, 0)),
        ("s4[100,10]{1,0:E(4)} convert(%x)", (1, 4500, 0, 0)),
        ("f8e4m3fn[100,10]{1,0} convert(%x)", (1, 5000, 0, 0)),
        ("bf16[2,10]{1,0} fusion(%x, %rows), kind=kLoop, calls=%take", (1, 80 + 8 + 40, 0, 0)),
        ("(f32[1,10]{1,0}, f32[]) fusion(%x), calls=%take_and_sum", (1, 4044, 0, 0)),
        ("f32[100,10]{1,0} fusion(%x, %at), kind=kLoop, calls=%put", (1, 4 + 40, 0, 0)),
        ("(f32[10,10]{1,0}, /*index=1*/s8[4096]{0}) custom-call(%x, %x)", (1, 4400, 0, 0)),
        ("f32[100,10]{1,0} call(%x), to_apply=%body", (2, 16000, 1, 4000)),
        ("f32[100,10]{1,0} while(%x), condition=%add, body=%outer, TRIPS", (18, 144000, 9, 36000)),
        ("f32[] conditional(%at, %x, %x), branch_computations={%add, %body}", (2, 16000, 1, 4000)),
    ],
)
def test_counts_are_those_made_by_hand(line, wanted):
    assert counted(line) == wanted


@pytest.mark.parametrize("line", ["f32[] while(%x), condition=%add, body=%body", "unheard of"])
def test_what_cannot_be_counted_is_not_guessed(line):
    with pytest.raises(PatchjetError):
        counted(line)


def test_the_counted_program_is_the_full_size_recipes():
    programs = Programs(recipes.configure("pcam"), devices.split_over(jax.devices()))
    assert (programs.config.width, programs.seating.places, programs.seating.span) == (48, 64, 1)
    score, *given = programs.score()
    assert jax.eval_shape(score, *given)[0].shape[1] == 2


def test_without_the_plugin_the_suite_says_what_to_install(cli, tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if "cuda" in n else find(n))
    flags = "--suite=compiled", f"--output={tmp_path}/counts.json"
    assert "Install 'jax[cuda13]'" in cli("benchmark", *flags, status=2).err


def test_a_gpu_that_jax_does_not_use_is_not_timed(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "machine", lambda: {"hardware": {"gpus": ["NVIDIA H100"]}})
    flags = "--suite=gpu", f"--output={tmp_path}/times.json"
    assert "JAX finds no GPU" in cli("benchmark", *flags, status=2).err
    assert not (tmp_path / "times.json").exists()
