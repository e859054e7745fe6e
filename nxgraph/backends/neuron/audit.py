"""A quick check for instructions that neuronx-cc would take minutes to refuse, or would compute wrongly."""

from collections.abc import Mapping
from typing import Any

from nxgraph.errors import Error
from nxgraph.hlo import Module

# These are the opcodes that AWS's own libraries emit.
_OPCODES = """parameter constant iota tuple get-tuple-element copy convert broadcast reshape transpose slice
    concatenate pad reverse add subtract multiply divide remainder negate abs sign floor ceil maximum minimum
    clamp power exponential log sqrt rsqrt tanh logistic sine cosine compare select and or xor not dot reduce
    gather scatter all-reduce all-gather custom-call"""
_MAX_INDEX = 2**24  # float32 holds every integer up to this exactly.


def audit(module: Module) -> None:
    from nxgraph.hlo.schema import FLOAT_TYPES

    opcodes = set(_OPCODES.split())
    calls = {kernel.target for kernel in module.kernels}  # Any target that a lowering names is allowed.
    for computation in module.parsed().computations:
        by_id = {instruction.id: instruction for instruction in computation.instructions}
        for instruction in computation.instructions:
            if fault := _fault(instruction, by_id, opcodes, FLOAT_TYPES, calls):
                location = module.locations.get(instruction.id)
                where = f" at {location[0]}:{location[1]}" if location else ""
                raise Error(f"Neuron cannot run the {instruction.opcode}{where} in {module.name}: {fault}")


def _fault(
    instruction: Any, by_id: Mapping[int, Any], opcodes: set[str], floats: set[int], calls: set[str]
) -> str | None:
    opcode, shape = instruction.opcode, instruction.shape
    if opcode not in opcodes:
        return "it is not among the operations that neuronx-cc is known to accept"
    if opcode == "custom-call" and instruction.custom_call_target not in calls:
        return f"neuronx-cc knows no {instruction.custom_call_target!r}"
    if opcode in ("dot", "all-reduce") and shape.element_type not in floats:
        return "it would round these integers to float32; convert them with .astype"
    if opcode == "reduce" and len(instruction.operand_ids) != 2:
        return "it reduces one tensor at a time"
    is_empty = any(0 in part.dimensions for part in (shape, *shape.tuple_shapes))
    if is_empty and opcode in ("parameter", "tuple"):
        return "an input or an output is empty"
    if opcode in ("gather", "scatter"):
        axis = instruction.gather_dimension_numbers.start_index_map[0] if opcode == "gather" else 0
        if (size := by_id[instruction.operand_ids[0]].shape.dimensions[axis]) > _MAX_INDEX:
            return f"indices may pass through float32, which is exact up to {_MAX_INDEX}, not {size}"
    return None
