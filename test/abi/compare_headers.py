#!/usr/bin/env python3
"""compare_headers.py FERRULE_ROOT UCX_ROOT SCRATCH: compares our public headers with UCX's.

It lists what our headers declare, and writes a program that prints each constant's value, each
type's and field's layout, and each signature. That is built against both sets of headers. With
the UCX release whose API Ferrule implements, all must be equal. With an older one, only what that
release declares is compared.
"""

import os
import pathlib
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

Tokens = list[Any]  # strings, and nested Tokens for bracketed runs

FERRULE_ROOT, UCX_ROOT, SCRATCH = map(pathlib.Path, sys.argv[1:])
COMPILER = os.environ.get("CXX", "c++").split()

# Helpers of our inline code, which no binary depends on.
PRIVATE_HELPERS = {"ucs_cpu_assign"}
# What UCX itself changes from release to release.
RELEASE_DEPENDENT = re.compile(
    r"_LAST$|^size |VERNO|_API(_MINOR|_VERSION)?$|^UCS_MEMORY_TYPE_UNKNOWN$|^ucs_callbackq_t: priv$"
)

PRELUDE = """
#include <cstddef>
#include <cstdio>
#include <type_traits>
#include <typeinfo>
template <class T> void value(const char *name, T x) {
    if constexpr (std::is_same_v<T, const char *>) printf("%s\\t%s\\n", name, x);
    else printf("%s\\t%ld\\n", name, (long)x);
}
#define TYPE(label, T) printf("type %s\\t%s\\n", label, typeid(T *).name());
#define SIZE(T) []<class U>(U *) { if constexpr (requires { sizeof(U); }) \\
    printf("size %s\\t%zu %zu\\n", #T, sizeof(U), alignof(U)); }((T *)0);
#define FIELD(T, path) []<class U>(U *p) { if constexpr (requires { p->path; }) \\
    printf("%s: %s\\t%zu %s\\n", #T, #path, offsetof(U, path), typeid(p->path).name()); }((T *)0);
"""

# Macros with arguments have no value of their own, so each is tried on some.
STATUSES = [-100, -99, -89, -80, -60, -59, -40, -39, -1, 0, 1]
SAMPLES: dict[str, list[Any]] = {
    "UCS_BIT": [0, 63],
    "UCS_MASK": [0, 3, 63],
    "UCS_STATUS_IS_ERR": STATUSES,
    "UCS_STATUS_PTR": STATUSES,
    "UCS_IS_LINK_ERROR": STATUSES,
    "UCS_IS_ENDPOINT_ERROR": STATUSES,
    "UCS_PTR_IS_ERR": [f"(void *){n}L" for n in [*STATUSES, 4096]],
    "UCS_PTR_IS_PTR": [f"(void *){n}L" for n in [*STATUSES, 4096]],
    "UCS_PTR_STATUS": [f"(void *){n}L" for n in [*STATUSES, 4096]],
    "UCP_VERSION": ["1, 9"],
    "UCT_VERSION": ["1, 9"],
    "ucp_dt_make_contig": [0, 1, 1 << 40],
    "ucp_dt_make_iov": [""],
}


def run_command(*command: object, text: str | None = None) -> str:
    return subprocess.run(
        list(map(str, command)), input=text, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def preprocess(root: pathlib.Path, includes: str) -> str:
    """The declarations and macros that come from files under the root's uc? directories."""
    kept, inside = [], False
    for line in run_command(
        *COMPILER, "-xc", "-E", "-dD", f"-I{root}", "-", text=includes
    ).splitlines():
        if line.startswith("# "):
            inside = bool(re.search(r'/uc[mpst]/[^"]*\.h"', line))
        elif inside:
            kept.append(line)
    return "\n".join(kept)


def nest_tokens(tokens: Iterator[str]) -> Tokens:
    """A bracketed run of tokens becomes a list that starts with its bracket."""
    items: Tokens = []
    for token in tokens:
        if token in ")]}":
            break
        items.append([token, *nest_tokens(tokens)] if token in "([{" else token)
        if items[-2:-1] == ["__attribute__"]:
            del items[-2:]
    return items


def split_tokens(items: Tokens, separator: str) -> Iterator[Tokens]:
    part: Tokens = []
    for item in items:
        if item != separator:
            part.append(item)
        ends_function = item[0] == "{" and len(part) > 1 and part[-2][0] == "("
        if item == separator or ends_function:
            yield part
            part = []
    if part:
        yield part


def get_declared_name(declaration: Tokens) -> str | None:
    for index, item in enumerate(declaration):
        if item[0] == "(" and item[1:2] == ["*"]:
            return str(item[2])
        if item[0] in "([":
            return str(declaration[index - 1])
    return declaration[-1] if isinstance(declaration[-1], str) else None


def get_body(declaration: Tokens) -> Tokens | None:
    return next((item[1:] for item in declaration if item[0] == "{"), None)


def list_fields(body: Tokens, prefix: str = "") -> Iterator[str]:
    for member in split_tokens(body, ";"):
        inner = get_body(member)
        for name in map(get_declared_name, split_tokens(member, ",")):
            if inner is None:
                yield f"{prefix}{name}"
            else:
                yield from list_fields(inner, f"{prefix}{name}." if name else prefix)


def generate_probes(text: str) -> Iterator[tuple[str, str]]:
    """Yields an identifier of the headers, and a statement that prints its properties."""
    for name, body in re.findall(r"^#define (\w+) (.+)", text, re.MULTILINE):
        if "__attribute__" not in body:
            yield name, f'value("{name}", {name});'
    for name, samples in SAMPLES.items():
        yield from ((name, f'value("{name}({each})", {name}({each}));') for each in samples)

    code = re.sub(r"^#.*", "", text, flags=re.MULTILINE)
    for declaration in split_tokens(nest_tokens(iter(re.findall(r"\w+|\S", code))), ";"):
        name, body = get_declared_name(declaration), get_body(declaration)
        is_typedef = declaration[0] == "typedef"
        kind, tag = declaration[is_typedef : is_typedef + 2]
        is_definition = body is not None and kind in ("struct", "union", "enum")
        if is_definition:
            is_definition = declaration[-1][0] != "{" or declaration[-2][0] != "("
        if is_typedef:
            yield name, f'TYPE("{name}", {name})'
        elif not is_definition and declaration != [kind, tag]:
            yield name, f'TYPE("{name}", std::decay_t<decltype({name})>)'
        if not is_definition:
            continue

        identifier, spelled = (name, name) if is_typedef else (tag, f"{kind} {tag}")
        if isinstance(identifier, str):
            yield identifier, f"SIZE({spelled})"
        if kind == "enum":
            yield from (
                (each[0], f'value("{each[0]}", {each[0]});') for each in split_tokens(body, ",")
            )
        else:
            yield from ((identifier, f"FIELD({spelled}, {path})") for path in list_fields(body))


def collect_properties(root: pathlib.Path, includes: str, statements: list[str]) -> dict[str, str]:
    program = SCRATCH / "probe"
    source = f"{includes}{PRELUDE}int main() {{\n" + "\n".join(statements) + "}"
    run_command(
        *COMPILER, "-xc++", "-std=gnu++20", "-w", f"-I{root}", "-o", program, "-", text=source
    )
    return dict(line.split("\t") for line in run_command(program).splitlines())


def main() -> int:
    public = (
        each for each in FERRULE_ROOT.glob("uc?/**/*.h") if each.read_text().startswith("/** @file")
    )
    # Some of UCX's come only through the main ones.
    names = [
        "uct/api/uct.h",
        "ucp/api/ucp.h",
        *sorted(str(h.relative_to(FERRULE_ROOT)) for h in public),
    ]
    includes = "".join(f"#include <{name}>\n" for name in names if (UCX_ROOT / name).exists())
    known = set(re.findall(r"\w+", preprocess(UCX_ROOT, includes)))
    listed = [
        each
        for each in generate_probes(preprocess(FERRULE_ROOT, includes))
        if each[0] not in PRIVATE_HELPERS
    ]

    actual = collect_properties(FERRULE_ROOT, includes, [statement for _, statement in listed])
    expected = collect_properties(
        UCX_ROOT, includes, [statement for identifier, statement in listed if identifier in known]
    )
    if actual["UCP_API_MINOR"] != expected["UCP_API_MINOR"]:
        actual = {name: actual[name] for name in expected if not RELEASE_DEPENDENT.search(name)}

    mismatches = [name for name in actual if actual[name] != expected.get(name)]
    for name in mismatches:
        print(f"{name}\n    ours:  {actual[name]}\n    UCX's: {expected.get(name, 'absent')}")
    version = f"1.{expected['UCP_API_MINOR']}"
    print(f"{len(mismatches)} of {len(actual)} properties differ from UCX {version}")
    return bool(mismatches)


sys.exit(main())
