"""Compiles each kernel to a cubin, with the arguments that its launcher gives it.

The command's arguments are the architectures, such as 90 for sm_90.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from support import kernel_cases as cases
from vllm_ssd_kernels.coupled_accept_triton import coupled_accept_triton
from vllm_ssd_kernels.delta_net_triton import tree_conv_triton, tree_recurrence_triton
from vllm_ssd_kernels.gather_outcomes_triton import gather_outcomes_triton
from vllm_ssd_kernels.keep_paths_triton import keep_paths_triton
from vllm_ssd_kernels.lay_out_trees_triton import lay_out_trees_triton
from vllm_ssd_kernels.merge_drafts_triton import merge_drafts_triton
from vllm_ssd_kernels.noised_topk_triton import noised_topk_triton
from vllm_ssd_kernels.tree_attention_triton import tree_attention_triton


def compile_instead(kernel, *args, grid, warmup, **kwargs):
    options = {
        key: kwargs.pop(key) for key in ("num_warps", "num_stages") if key in kwargs
    }
    signature = {
        param.name: param.annotation_type or mangle_type(value)
        for param, value in zip(kernel.params, args, strict=False)
    }
    nones = {name: None for name, kind in signature.items() if kind == "constexpr"}
    kwargs |= nones
    source = ASTSource(kernel, signature | dict.fromkeys(kwargs, "constexpr"), kwargs)
    for sm in map(int, sys.argv[1:]):
        binary = triton.compile(source, GPUTarget("cuda", sm, 32), options)
        assert (
            binary.asm["cubin"] and binary.metadata.shared <= 163 * 1024
        )  # An A100's.
        print(kernel.__name__, f"sm_{sm}")


if __name__ == "__main__":
    JITFunction.run = compile_instead
    for seed, dtype, size, extras in (
        (0, torch.float32, 64, "sinks cap"),
        (5, torch.bfloat16, 256, "e4m3 query"),
        (5, torch.bfloat16, 512, ""),
    ):
        args = cases.attention(seed, dtype, size, "cpu")
        tree_attention_triton(*cases.with_extras(extras, *args), args[0].contiguous())
    inputs, *gates, net, layout = cases.delta_net(0, torch.bfloat16, "cpu")
    mixed = tree_conv_triton(inputs, net, layout)
    tree_recurrence_triton(mixed, *gates, net, layout, mixed)
    noised_topk_triton(*cases.topk(1, torch.bfloat16, "cpu"))
    coupled_accept_triton(*cases.accept(0, "cpu"))
    keep_paths_triton(*cases.keep(0, "cpu"))
    lay_out_trees_triton(*cases.trees(0, "cpu"))
    gather_outcomes_triton(*cases.outcomes(0, "cpu"))
    merge_drafts_triton(*cases.merge(7, "cpu"))
