"""Runs one module's forward and backward, and holds them against eager and against a wider type.

The exit status is 1 while the candidate is off by more than rounding, and 0 once it is not. With
--bisect, PyTorch's bisector looks for the part of Inductor that brings the fault in.
"""

import __future__

import ast
import copy
import io
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch._inductor.config
from torch.utils._pytree import tree_leaves, tree_map_only

SETTINGS: dict[str, Any] = {}

Results = dict[str, torch.Tensor]


def definitions_of(file: str, name: str, *, is_script: bool) -> ModuleType:
    """The classes of a file that trains when it is imported, or that imports an audit's tools."""
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = file
    for statement in ast.parse(Path(file).read_bytes()).body:
        defines = isinstance(statement, (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef))
        if defines or not (is_script and any(isinstance(n, ast.Call) for n in ast.walk(statement))):
            flags = __future__.annotations.compiler_flag
            with suppress(Exception):  # If the module needs it, its own error will say so.
                exec(compile(ast.Module([statement], []), file, "exec", flags), vars(module))
    return module


def load(side: str) -> dict[str, Any]:
    """The file is a pickle, so it is as safe as the one who sent it."""
    this = sys.modules["__main__"]
    for name, file in SETTINGS["files"][side].items():
        own_name = f"script_of_{side}" if name == "__main__" else name
        sys.modules[name] = definitions_of(file, own_name, is_script=name == "__main__")
    try:
        saved: dict[str, Any] = torch.load(
            Path(__file__).with_name(f"{side}.pt"), weights_only=False
        )
    finally:
        sys.modules["__main__"] = this
    return saved


def run(
    module: torch.nn.Module,
    saved: dict[str, Any],
    autocast: torch.dtype | None,
    prepare: Callable[[Any], Any] = lambda module: module,
    wide: torch.dtype | None = None,
) -> Results:
    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        dtype = wide if wide and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    module = copy.deepcopy(module).to(wide) if wide else copy.deepcopy(module)
    forward = prepare(module)
    results: Results = {}
    for number, call in enumerate(saved["calls"]):
        leaves = tree_map_only(torch.Tensor, fresh, copy.deepcopy(call["arguments"]))
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, leaves)  # It may write to them.
        torch.manual_seed(number)
        with torch.autocast(saved["device"], autocast, enabled=autocast is not None):
            outputs = [t for t in tree_leaves(forward(*args, **kwargs)) if torch.is_tensor(t)]
        results |= {f"call {number}, output {i}": t.detach().clone() for i, t in enumerate(outputs)}
        pairs = [(outputs[i], grad.to(outputs[i])) for i, grad in call["gradients"].items()]
        module.zero_grad()
        if pairs:
            torch.autograd.backward([output for output, _ in pairs], [grad for _, grad in pairs])
        inputs = [
            (f"input {i}", t) for i, t in enumerate(tree_leaves(leaves)) if torch.is_tensor(t)
        ]
        for name, tensor in [*inputs, *module.named_parameters()]:
            if tensor.grad is not None:
                results[f"call {number}, gradient of {name}"] = tensor.grad.to_dense().clone()
    return results


def errors(tensor: torch.Tensor, truth: torch.Tensor) -> list[float]:
    """Relative: of the whole, of its scale, of the worst row, and of the worst column."""
    truth, tensor = truth.double(), tensor.double()
    is_same = (tensor == truth) | (tensor.isnan() & truth.isnan())
    error, truth = (tensor - truth).where(~is_same, 0), truth.nan_to_num(0, 0, 0)
    error, truth = (
        torch.atleast_2d(t.movedim(1, -1) if t.dim() == 4 else t).flatten(0, -2)
        for t in (error, truth)
    )
    size = truth.norm().clamp_min(1e-150)
    shares = [error.norm() / size, (error * truth).sum().abs() / size**2]
    for axis in (1, 0):
        sizes = truth.norm(dim=axis)
        sizes += sizes.mean() / truth.shape[axis] ** 0.5 + 1e-300
        shares.append((error.norm(dim=axis) / sizes).max())
    return torch.stack(shares).nan_to_num(torch.inf).tolist()


def faults(got: Results, eager: Results, truth: Results, eps: float) -> list[str]:
    found = []
    for name in eager:
        if name not in got or got[name].shape != eager[name].shape:
            if eager[name].any():
                found.append(f"{name} is missing, or has another shape")
        elif eager[name].numel() > 0:
            chance = eager[name].numel() ** -0.5
            floor = max(0.42 * eps, 3e-5) * (1 + 4 * chance)
            usual = errors(eager[name], truth[name])
            limits = [max((1.8 + 8 * chance) * usual[0], floor)]
            limits += [max((1.8 + 8 * chance) * usual[1], floor, eps / 2, 4 * chance * limits[0])]
            limits += [max((4 + 16 * chance) * worst, 3 * floor) for worst in usual[2:]]
            parts = zip(
                ("", " in its scale", " in a row", " in a column"),
                errors(got[name], truth[name]),
                limits,
                strict=True,
            )
            found += [
                f"{name} is off by {error:.1e}{where}; rounding explains {limit:.1e}"
                for where, error, limit in parts
                if error > limit
            ][:1]
    return found


def judge(options: dict[str, Any] | None = None) -> list[str]:
    reference, candidate = LOADED["reference"], LOADED["candidate"]
    plain, module = reference["module"], candidate["module"]
    plain.load_state_dict(module.state_dict(), strict=False)
    torch.set_float32_matmul_precision(candidate["matmul_precision"])
    eager = run(plain, candidate, candidate["autocast"])
    types = {t.dtype for t in eager.values() if t.is_floating_point()} | {candidate["autocast"]}
    eps = max(torch.finfo(dtype).eps for dtype in types | {torch.float32} if dtype)
    truth = eager
    with suppress(RuntimeError):  # A kernel may refuse the wider type.
        truth = run(plain, candidate, None, wide=torch.float32 if eps > 1e-4 else torch.float64)

    def prepare(module: torch.nn.Module) -> Any:
        return (
            module if SETTINGS["compile"] is None else torch.compile(module, **SETTINGS["compile"])
        )

    torch.compiler.reset()
    with torch._inductor.config.patch(candidate["inductor"] | (options or {})):
        return faults(run(module, candidate, candidate["autocast"], prepare), eager, truth, eps)


def bisect() -> str:
    from torch._inductor.compiler_bisector import BACKENDS, CompilerBisector

    with redirect_stdout(io.StringIO()):
        found = CompilerBisector.do_bisect(lambda: not judge())
    if found is None or found.subsystem is None:
        return "PyTorch's bisector found no pass or option that brings it in"
    tries: list[dict[str, Any]] = [
        {part.config_field: part.config_value}
        for part in BACKENDS["inductor"]
        if part.name == found.subsystem
        and hasattr(part, "config_field")
        and hasattr(part, "config_value")
    ]
    place = found.subsystem
    if found.debug_info and found.debug_info != place:
        place += f", at {found.debug_info}"
    if found.subsystem.endswith("_passes"):
        tries += [{"disabled_passes": str(found.debug_info).upper()}, {"pattern_matcher": False}]
    for options in tries:
        if not judge(options):
            return (
                f"Inductor's {place} brings it in. It is gone with torch.compile(options={options})"
            )
    return f"PyTorch's bisector narrows it to {place}, and no option that was tried turns that off"


LOADED: dict[str, dict[str, Any]] = {}


def main() -> int:
    sys.path[1:1] = SETTINGS["folders"]
    LOADED.update({side: load(side) for side in ("reference", "candidate")})
    found = judge()
    print(f"{SETTINGS['module']}, with torch {torch.__version__}:")
    print("\n".join(found) or "it agrees with eager")
    if found and "--bisect" in sys.argv:
        print(bisect())
    return 1 if found else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception:
        traceback.print_exc()
        sys.exit(2)
