"""The package structure matches docs/architecture.md."""

import ast
import collections
from graphlib import TopologicalSorter
from pathlib import Path

from jaxgd._solvers.checkpoint.stored_keys import CLASS_TAGS, FIELD_KEYS

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "jaxgd"
SOURCE_PATHS = sorted(PACKAGE_DIRECTORY.rglob("*.py"))

# A module may import from its own layer and from earlier ones. It belongs to the first layer that contains it.
LAYERS = (
    "jaxgd._backend.platform",
    "jaxgd._backend.promotion",
    "jaxgd._backend.precision",
    "jaxgd._utils",
    "jaxgd._backend",
    "jaxgd._jaxpr",
    "jaxgd._linalg",
    "jaxgd._prox",
    "jaxgd.sets",
    "jaxgd.penalties",
    "jaxgd._problem",
    "jaxgd._certificate",
    "jaxgd._results",
    "jaxgd._data",
    "jaxgd.methods",
    "jaxgd.transforms",
    "jaxgd.check",
    "jaxgd._solvers",
    "jaxgd._api",
    "jaxgd.__init__",
    "jaxgd._demo",
    "jaxgd.__main__",
)


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)


def is_within(name, package):
    return name == package or name.startswith(f"{package}.")


def get_layer_index(name):
    """Returns the index in LAYERS of a module, or of a name imported from one."""
    if name == "jaxgd":
        name = "jaxgd.__init__"
    for index, layer in enumerate(LAYERS):
        if is_within(name, layer):
            return index
    raise AssertionError(f"{name} is in no layer. Add its package to LAYERS and to docs/architecture.md.")


def iterate_imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_follow_layer_order():
    violations = []
    for path in SOURCE_PATHS:
        module_name = get_module_name(path)
        layer_index = get_layer_index(module_name)
        for name in iterate_imports(path):
            if is_within(name, "jaxgd") and get_layer_index(name) > layer_index:
                violations.append(f"{module_name} imports {name}")
    assert not violations, "\n".join(violations)


def test_jax_internals_are_confined_to_jaxpr_and_backend():
    violations = []
    for path in SOURCE_PATHS:
        if path.parent.name in ("_jaxpr", "_backend"):
            continue
        for name in iterate_imports(path):
            if is_within(name, "jax.extend") or is_within(name, "jax.interpreters"):
                violations.append(f"{get_module_name(path)} imports {name}")
        if ".primitive" in path.read_text("utf-8"):
            violations.append(f"{get_module_name(path)} reads the primitive of an equation")
    assert not violations, "\n".join(violations)


def test_set_modules_have_no_import_cycle():
    def get_imported_set_modules(path):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        return [f"{module}.__init__".split(".")[2] for module in modules if module.startswith("jaxgd.sets")]

    graph = {path.stem: get_imported_set_modules(path) for path in (PACKAGE_DIRECTORY / "sets").glob("*.py")}
    TopologicalSorter(graph).prepare()  # Raises CycleError.


def list_class_definitions():
    trees = (ast.parse(path.read_text("utf-8")) for path in SOURCE_PATHS)
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def test_class_names_are_unique():
    """The tables of stored keys refer to classes by name."""
    counts = collections.Counter(definition.name for definition in list_class_definitions())
    assert [name for name, count in counts.items() if count > 1] == []


def test_stored_keys_refer_to_existing_classes_and_fields():
    definitions = {definition.name: definition for definition in list_class_definitions()}
    assert set(CLASS_TAGS) - set(definitions) == set()
    for name, keys in FIELD_KEYS.items():
        fields = {node.target.id for node in definitions[name].body if isinstance(node, ast.AnnAssign)}
        assert set(keys) <= fields, name
