"""Compiled graphs and printed reports. EXPECTTEST_ACCEPT=1 rewrites them."""

import pytest
import torch
from support import quant_linear
from torch._dynamo.testing import AotEagerAndRecordGraphs

import torchqkern as tq

expect = pytest.importorskip("expecttest").assert_expected_inline


def calls(graph_module):
    """The ops of a graph with their constants, free of the names that differ between releases."""

    def text(argument):
        return "_" if isinstance(argument, torch.fx.Node) else repr(argument)

    nodes = [n for n in graph_module.graph.nodes if isinstance(n.target, torch._ops.OpOverload)]
    return "\n".join(f"{n.target}({', '.join(map(text, n.args))})" for n in nodes)


def test_compiled_graphs_never_dequantize():
    torch.compiler.reset()
    model = torch.nn.Sequential(quant_linear("q4_0"), quant_linear("fp5", in_features=40))
    backend = AotEagerAndRecordGraphs()
    x = torch.randn(3, 64, requires_grad=True)
    torch.compile(model, backend=backend, fullgraph=True)(x).sum().backward()
    expect(calls(backend.fw_graphs[0]), """\
torchqkern.linear.default(_, _, _, _, 'q4_0', 40, 64)
torchqkern.linear.default(_, _, _, _, 'fp5_e2m2', 40, 40)""")
    expect(calls(backend.bw_graphs[0]), """\
torchqkern._linear_backward.default(_, _, _, 'fp5_e2m2', 40, 40, None)
aten.sum.dim_IntList(_, [0], True)
aten.view.default(_, [40])
torchqkern._linear_backward.default(_, _, _, 'q4_0', 40, 64, None)
aten.sum.dim_IntList(_, [0], True)
aten.view.default(_, [40])""")


def test_an_exported_graph():
    layer = quant_linear("fp6")
    layer.activations = "int8"
    program = torch.export.export(layer, (torch.randn(3, 64),)).run_decompositions()
    expect(calls(program.graph_module), """torchqkern.linear.default(_, _, _, _, 'fp6_e3m2', 40, 64, 'int8')""")


def test_the_report():
    widths = [512, 512, 512, 576, 100, 4]
    model = torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:]))
    expect(str(tq.quantize_(model, "q4_k")), """\
parameters: 3.5 MB -> 513.6 kB
  q4_k: 0 and 2 more
  q5_0: 3 (q4_k needs in_features to be a multiple of 256, got 576)
  float: 4 (q4_k needs in_features to be a multiple of 256, got 100; FPx formats fit)""")
    expect(str(tq.quantize_(torch.nn.LayerNorm(64), "q4_k")), """\
parameters: 0.5 kB -> 0.5 kB
  no layer to quantize was found""")
