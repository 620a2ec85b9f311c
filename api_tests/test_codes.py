"""Every error and finding code in the source is named in a test and listed in docs/codes.md."""

import ast
import re

import pytest

from api_tests.support.paths import ROOT

CODE_PATTERN = "[a-z][a-z0-9_]*"


def parse_nodes(directory, pattern):
    trees = (ast.parse(path.read_text()) for path in (ROOT / directory).rglob(pattern))
    return [node for tree in trees for node in ast.walk(tree)]


def get_unqualified_name(node):
    return ast.unparse(node).rpartition(".")[2]


def find_error_classes(nodes):
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    names = set()
    subclasses = {"EvalsvcError"}
    while subclasses - names:
        names |= subclasses
        subclasses = {
            node.name for node in classes if names & set(map(get_unqualified_name, node.bases))
        }
    return names


def find_code_parameters(nodes):
    """Return (callable name, index) for each positional parameter named `code`.

    Functions in different modules may share a name, so a name may have several indices.
    """
    parameters = {(name, 0) for name in find_error_classes(nodes)}
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name != "__init__":
            positional = [*node.args.posonlyargs, *node.args.args]
            names = [each.arg for each in positional if each.arg not in ("self", "cls")]
            if "code" in names:
                parameters.add((node.name, names.index("code")))
    return parameters


def find_constants(nodes):
    """Return (name, value node) for each assignment to an upper-case name."""
    return [
        (target.id, node.value)
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign)
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if isinstance(target, ast.Name) and target.id.isupper()
    ]


def resolve_codes(node, constants):
    """Return the codes that the expression `node` can evaluate to."""
    match node:
        case ast.Constant(value=str(text)) if re.fullmatch(CODE_PATTERN, text):
            return [text]
        case ast.IfExp():
            alternatives = [node.body, node.orelse]
        case ast.Subscript():
            alternatives = [node.value]
        case ast.Dict():
            alternatives = node.values
        case ast.Name():
            alternatives = [value for name, value in constants if name == node.id]
        case ast.JoinedStr() if " " not in ast.unparse(node):
            return [ast.unparse(node)]  # matches no documented code, so the tests fail
        case _:
            return []
    return [code for each in alternatives for code in resolve_codes(each, constants)]


def find_codes(nodes):
    parameters = find_code_parameters(nodes)
    constants = find_constants(nodes)
    arguments = []
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name = get_unqualified_name(call.func)
        arguments += [each.value for each in call.keywords if each.arg == "code"]
        arguments += [each for index, each in enumerate(call.args) if (name, index) in parameters]
    return {code for argument in arguments for code in resolve_codes(argument, constants)}


@pytest.fixture(scope="module")
def source_codes():
    codes = find_codes(parse_nodes("evalsvc", "*.py"))
    assert len(codes) > 100
    return codes


def test_find_codes_detects_each_call_form():
    source = """
class ParseError(errors.EvalsvcError): ...
class SizeError(ParseError): ...
def raise_if_any(is_invalid, code, describe): ...
class Rows:
    def check_rows(self, code, problem): ...
_CODES = {"image": "sixth", "category": "base64"}
errors.SizeError("first", "detail")
Finding(code="second" if flag else f"third_{kind}", message="text")
raise_if_any(is_invalid, "fourth", describe)
rows.check_rows("fifth", "text")
ParseError(_CODES[kind], "detail")
ValueError("unrelated")
"""
    expected = {"first", "second", "f'third_{kind}'", "fourth", "fifth", "sixth", "base64"}
    assert find_codes(list(ast.walk(ast.parse(source)))) == expected


def test_every_code_is_named_in_a_test(source_codes):
    nodes = parse_nodes("api_tests", "test_*.py")
    literals = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert source_codes - literals == set()


def test_codes_page_lists_each_source_code_once(source_codes):
    page = (ROOT / "docs" / "codes.md").read_text()
    status = r"(?:[45]\d\d|finding)"
    row = rf"^\| `({CODE_PATTERN})` \| {status}(?:, {status})* \| .+ \|$"
    assert sorted(re.findall(row, page, re.MULTILINE)) == sorted(source_codes)
