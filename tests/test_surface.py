"""The public names and their arguments."""

import ast
import inspect

import streamscale as ss
import streamscale.accumulators
import streamscale.sklearn
from streamscale import extend, migrate
from tests.support import ROOT

# Those that docs/extending.md describes.
METHODS = {
    ss.Step: ["accepts", "build", "outputs", "statistics", "suits"],
    extend.Statistic: ["merge", "of", "recounted"],
    extend.Found: ["groups"],
}


def describe_surface():
    def call(name, function):
        signature = inspect.signature(function)
        bare = [
            p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
        ]
        return f"{name}{inspect.Signature(bare)}"

    lines = []
    for name in ss.__all__:
        member = getattr(ss, name)
        is_called = (
            callable(member)
            and name not in ("History", "Scaler", "Step")
            and not name.endswith(("Error", "Warning"))
        )
        lines.append(call(name, member) if is_called else name)
    for name, member in sorted(vars(ss.Scaler).items()):
        if not name.startswith("_"):
            lines.append(call(f"Scaler.{name}", member) if callable(member) else f"Scaler.{name}")
    lines += [call(f"History.{name}", getattr(ss.History, name)) for name in ("observe", "save")]
    lines += [f"accumulators.{name}" for name in streamscale.accumulators.__all__]
    lines += [f"extend.{name}" for name in extend.__all__]
    lines += [f"extend.stats.{name}" for name in extend.stats.__all__]
    lines += [f"migrate.{name}" for name in migrate.__all__]
    lines.append(call("sklearn.Transformer", streamscale.sklearn.Transformer))
    for owner, names in METHODS.items():
        lines += [call(f"{owner.__name__}.{name}", getattr(owner, name)) for name in names]
    return lines + describe_torch()


def describe_torch():
    """Read the module's source, so that PyTorch need not be installed."""
    lines = []
    for node in ast.parse((ROOT / "streamscale/torch.py").read_text()).body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            for method in (x for x in node.body if isinstance(x, ast.FunctionDef)):
                for argument in ast.walk(method.args):
                    argument.annotation = None
                if method.name == "__init__" or not method.name.startswith("_"):
                    lines.append(f"torch.{node.name}.{method.name}({ast.unparse(method.args)})")
    return lines


def test_the_public_surface_is_the_listed_one():
    """Lines may be added to the list, and arguments to a line. None may be removed or changed."""
    assert (
        describe_surface() == (ROOT / "tests/fixtures/public-surface.txt").read_text().splitlines()
    )
