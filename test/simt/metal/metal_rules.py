"""What Metal rejects and clang on a CPU would not see, even with address spaces as types.

The patterns lean on clang-format: it writes `T* name` and `a * b`, and indents no namespace.
"""

import re

_SPACE = r"\b(?:device|constant|threadgroup|thread)\b"
_TYPE = r"[\w:]+(?:<[^<>;]*>)?"

_RULES = {
    "a lambda needs Metal 3.2": r"(?<![\w\])\[])\[[&=\w, ]*\] ?[({]",
    "Metal has no derived classes": r"\b(?:struct|class) \w+ ?:(?!:)",
    "Metal has no long long": r"\blong long\b|\b\d+[uU]?(?:ll|LL)\b",
    "a literal without f is a double here and a float in Metal": (
        r"(?<![\w.])(?:\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+)(?![\w.])"
    ),
    "a variable at program scope must be constant": (
        r"^(?!typedef|using|struct|enum|template|namespace|constant|#)\w[\w:<>, ]* \w+"
        r"(?:\[.*\])?(?: =|;|\{)"
    ),
    "a static variable must be constant": r"\bstatic (?!constant)[\w:<>, ]+(?:\[.*\])?(?: =|;)",
    "Metal has no such header": r"#include <(?!metal_stdlib>|c10/metal/error\.h>)",
}
_POINTER = re.compile(rf"((?:\b(?:const|typename|{_SPACE}) )*){_TYPE}(?:[*&](?=[ >,)])| \(&)")
_KERNEL = re.compile(r"^kernel void (\w+)\((.*?)\) \{", re.M | re.S)
_PARAMETER = re.compile(r"(.+?) (\w+) \[\[(\w+)(?:\((\d+)\))?\]\]", re.S)
THREADGROUP_ARRAY = re.compile(r"^ +threadgroup ([\w:]+) (\w+)((?:\[[^\]]+\])+);", re.M)
_MAX_BUFFERS = 31


def without_comments(source):
    return re.sub(r"//.*", "", source)


def kernel_of(source):
    """Its name, and each parameter as (type, attribute, index)."""
    (name, parameters), *others = _KERNEL.findall(source)
    assert not others, "a shader has one kernel"
    found = [_PARAMETER.fullmatch(" ".join(text.split())) for text in parameters.split(",")]
    if not all(found):
        raise SyntaxError(f"every parameter of {name} needs an attribute")
    return name, [(match[1], match[3], match[4]) for match in found]


def _kernel_faults(source):
    _, parameters = kernel_of(source)
    buffers = [(type, index) for type, attribute, index in parameters if attribute == "buffer"]
    if [index for _, index in buffers] != [str(i) for i in range(min(len(buffers), _MAX_BUFFERS))]:
        yield f"torch binds up to {_MAX_BUFFERS} buffers, in order from 0"
    if not all(re.search(r"\b(device|constant)\b.*[*&]$", type) for type, _ in buffers):
        yield "a buffer must be a device or constant pointer or reference"
    if any(name.endswith("position_in_grid") and type != "uint3" for type, name, _ in parameters):
        yield "the positions of a grid with three dimensions must be uint3"
    start = _KERNEL.search(source).start()
    if [array.start() > start for array in THREADGROUP_ARRAY.finditer(source)] not in ([], [True]):
        yield "threadgroup memory must be one array, declared in the kernel function"


def check(source):
    """Raises SyntaxError, as torch does for a shader that does not compile."""
    source = without_comments(source)
    faults = [
        f"{reason}: {match[0]}"
        for reason, pattern in _RULES.items()
        for match in re.finditer(pattern, source, re.M)
    ]
    faults += [
        f"a pointer or reference needs an address space: {match[0]}"
        for match in _POINTER.finditer(source)
        if not re.search(_SPACE, match[1])
    ]
    faults += _kernel_faults(source)
    if faults:
        raise SyntaxError("\n".join(faults))
