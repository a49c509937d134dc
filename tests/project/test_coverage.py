"""Every primitive of JAX's is handled or listed here."""

import subprocess
import sys

import jax_primitives

from jax2tf.decompose import BUILT_IN
from jax2tf.frontend import compat, importer
from jax2tf.frontend.unsupported import UNSUPPORTED_PRIMITIVES
from jax2tf.ir import ops
from jax2tf.passes.canonical import CANONICAL

NOT_HANDLED = {
    "removed with refs and high-level types before import": """
        accum_grad_in_ref addupdate empty_ref free_ref freeze get new_ref swap box_get box_set
        new_box new_log log_extend log_read call_hi_primitive call_hi_primitive_linearized""",
    "left out, with a warning": "debug_callback",
    "resolved at import": "platform_index random_wrap random_unwrap random_clone",
    "opaque: StableHLO in xla and native modes, refused in plain": """
        call_exported pallas_call core_map mpmd_map select_and_scatter tpu_custom_call
        dot_general_ext dynamic_update_slice_async_start dynamic_update_slice_async_done""",
    "occurs only inside a Pallas kernel": """
        delay get_global jaxpr_call masked_load masked_swap num_programs program_id reciprocal
        run_scoped semaphore_read semaphore_signal semaphore_wait""",
    "communicates between several devices, so only within a StableHLO module": """
        all_gather_done all_gather_reduced_start all_gather_start all_to_all_done all_to_all_start
        pbroadcast_done pbroadcast_dynamic pbroadcast_start ppermute_done ppermute_start precv psend
        psum_done psum_invariant_start psum_start ragged_all_to_all reduce_scatter_done
        reduce_scatter_start unreduced_psum_start unreduced_reduce_scatter_start""",
    "moves arrays between hosts": """
        global_array_to_host_local_array host_local_array_to_global_array""",
    "calls cuDNN or cuSPARSE, which TensorFlow cannot": """
        coo_spmm coo_spmv csr_spmm csr_spmv cudnn_fusion dot_product_attention_bwd
        dot_product_attention_fp8_bwd dot_product_attention_fp8_fwd dot_product_attention_fwd
        scaled_matmul""",
    "a step of JAX's transformations that JAX cannot run either": """
        custom_jvp_call_jaxpr custom_lin unreachable""",
    "makes extended dtypes other than keys, which have no tensor form": "from_edtype to_edtype",
}


def listed(table):
    return {name for names in table.values() for name in names.split()}


def jaxs_primitives():
    """Only those of a fresh process, so that it does not matter what other tests have imported."""
    names = subprocess.check_output([sys.executable, jax_primitives.__file__], text=True).split()
    known = jax_primitives.by_name()
    return {name: known[name] for name in names}


def test_every_primitive_is_handled_or_listed():
    primitives = jaxs_primitives()
    assert len(primitives) > 250
    handled = {*ops.KERNELS, *BUILT_IN.ops}
    handled |= {*importer.STRUCTURAL, *UNSUPPORTED_PRIMITIVES}
    for_any_op = CANONICAL["no such op"]
    assert not [
        name
        for name, primitive in primitives.items()
        if name not in handled | listed(NOT_HANDLED)
        and CANONICAL[name] == for_any_op
        and not compat.lowering_in_jax(primitive)
    ]
