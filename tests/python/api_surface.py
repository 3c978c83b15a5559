"""Describes the public interfaces as lines of text, one for each fact that users may rely on."""

import ast
import re
import subprocess
from pathlib import Path

from command_support import command, command_names

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "python" / "waypost"
HEADER = (ROOT / "include" / "waypost.h").read_text()
# Of their members, only `run` is for users. The rest belongs to the framework.
ADAPTERS = ("waypost.keras", "waypost.lightning", "waypost.transformers")
MADE_FROM_FIELDS = ("Best", "PerRank", "Rule")


def c_code():
    return re.sub(r"/\*.*?\*/", "", HEADER, flags=re.DOTALL)


def c_functions():
    """Each function's prototype by its name, without the names of its parameters."""
    found = re.findall(r"^WP_API ([^(;]*?)(wp_\w+)(\([^)]*\))", c_code(), re.MULTILINE)
    return {
        name: result + name + re.sub(r"(?: |(?<=\*))\w+(?=[,)\[])", "", " ".join(rest.split()))
        for result, name, rest in found
    }


def c_constants():
    yield from re.findall(r"#define (WP_MAX_\w+|WP_FORMAT_VERSION)", HEADER)
    for body in re.findall(r"\benum \w* ?\{(.*?)\}", c_code(), re.DOTALL):
        yield from re.findall(r"WP_\w+", body)


def c_fields():
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", c_code(), re.DOTALL):
        for field in body.split(";")[:-1]:
            found = re.search(r"\(\*(\w+)\)", field) or re.search(r"(\w+)(\[\w+\])?$", field)
            yield f"{name}.{found[1]}"


def c_surface(folder):
    """The compiler gives the constants' values."""
    prints = "".join(f'printf("{each} = %ld\\n", (long){each});' for each in c_constants())
    source = f"#include <stdio.h>\n#include <waypost.h>\nint main(void) {{ {prints} }}"
    compiler = ["cc", "-x", "c", f"-I{ROOT}/include", "-"]
    subprocess.run(compiler, input=source, text=True, cwd=folder, check=True)
    values = subprocess.check_output([folder / "a.out"], text=True)
    return [*c_functions().values(), *values.splitlines(), *c_fields()]


def statements(path):
    return ast.parse(path.read_text()).body


def public_names():
    """Each module's name, file and public name. Reading the source spares importing frameworks."""
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        for node in statements(path) if "._" not in module else []:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                yield from ((module, path, name) for name in ast.literal_eval(node.value))


def definition(path, name):
    """The file and node that define a name, or None if it is from outside the package."""
    for node in statements(path):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return path, node
        for alias in node.names if isinstance(node, ast.ImportFrom) and node.level else []:
            if (alias.asname or alias.name) == name:
                source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                file = source / "__init__.py" if source.is_dir() else source.with_suffix(".py")
                return definition(file, alias.name)
    return None


def parameters(label, arguments):
    def spell(argument, default):
        return argument.arg + (f"={ast.unparse(default)}" if default else "")

    ordered = [each for each in arguments.posonlyargs + arguments.args if each.arg != "self"]
    defaults = [None] * (len(ordered) - len(arguments.defaults)) + arguments.defaults
    for position, (argument, default) in enumerate(zip(ordered, defaults, strict=True), 1):
        only = ", /" * (argument in arguments.posonlyargs)
        yield f"{label}({position}: {spell(argument, default)}{only})"
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        yield f"{label}(*, {spell(argument, default)})"
    for stars, argument in (("*", arguments.vararg), ("**", arguments.kwarg)):
        if argument:
            yield f"{label}({stars}{argument.arg})"


def members(label, path, cls):
    fields = [node for node in cls.body if isinstance(node, ast.AnnAssign)]
    for node in cls.body:
        if node in fields and not node.target.id.startswith("_"):
            yield f"{label}.{node.target.id}"
            if cls.name in MADE_FROM_FIELDS:
                default = f"={ast.unparse(node.value)}" if node.value else ""
                yield f"{label}(field {fields.index(node) + 1}: {node.target.id}{default})"
        elif isinstance(node, ast.FunctionDef) and node.name == "__init__":
            for target in ast.walk(node):
                stored = isinstance(target, ast.Attribute) and isinstance(target.ctx, ast.Store)
                if stored and ast.unparse(target.value) == "self" and target.attr[0] != "_":
                    yield f"{label}.{target.attr}"
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            is_property = any(ast.unparse(each) == "property" for each in node.decorator_list)
            yield f"{label}.{node.name}" + "()" * (not is_property)
            yield from parameters(f"{label}.{node.name}", node.args)
    for base in cls.bases:
        name = ast.unparse(base).partition("[")[0]
        if name.endswith(("Error", "Warning", "Exception")):
            yield f"{label} derives from {name}"
        elif found := definition(path, name):
            yield from members(label, *found)


def python_surface():
    for module, path, name in public_names():
        label, (file, node) = f"{module}.{name}", definition(path, name)
        yield label
        if isinstance(node, ast.FunctionDef):
            yield from parameters(label, node.args)
            continue
        for method in node.body if name not in ("Entry", "Reader") else []:  # made only by `open`
            if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                yield from parameters(label, method.args)
        if module in ADAPTERS:
            yield from (each for each in members(label, file, node) if each == f"{label}.run")
        else:
            yield from members(label, file, node)


def command_surface():
    for name in command_names():
        text = command(name, "--help").stdout
        yield text.splitlines()[0].removeprefix("Usage: ").replace(" [OPTION]...", "")
        for option in re.findall(r"^  (--[a-z-]+(?: [A-Z[]\S*)?)", text, re.MULTILINE):
            yield f"waypost {name} {option}"
