"""The fields that each node's HLO instruction needs, beyond its opcode, shape and operands."""

from typing import Any

from nxgraph.graph import dtypes
from nxgraph.graph.node import Node, Spec
from nxgraph.hlo import schema


def shape_fields(type: Spec | list[Spec]) -> dict[str, Any]:
    if isinstance(type, list):
        return {"element_type": schema.TUPLE, "tuple_shapes": [shape_fields(spec) for spec in type]}
    return {
        "element_type": schema.ELEMENT_TYPES[type.dtype][0],
        "dimensions": type.shape,
        "is_dynamic_dimension": [False] * len(type.shape),
        "layout": {"minor_to_major": list(reversed(range(len(type.shape))))},
    }


def instruction_fields(node: Node, tp: int) -> dict[str, Any]:
    attrs = node.attrs
    match node.op:
        case "broadcast" | "concatenate" | "iota" | "reduce" | "reverse" | "transpose":
            return {"dimensions": attrs["dimensions"]}
        case "compare":
            return {"comparison_direction": attrs["direction"]}
        case "constant":
            value, field = attrs["value"], schema.ELEMENT_TYPES[node.dtype][1]
            listed = node.dtype.itemsize == 4 or node.dtype == dtypes.bool_
            data = value.ravel().tolist() if listed else value.tobytes()
            return {"literal": {"shape": shape_fields(node.spec), field: data}}
        case "get-tuple-element":
            return {"tuple_index": attrs["index"]}
        case "slice":
            return {
                "slice_dimensions": [{"start": a, "limit": b, "stride": c} for a, b, c in attrs["bounds"]]
            }
        case "pad":
            edges = [{"edge_padding_low": low, "edge_padding_high": high} for low, high in attrs["widths"]]
            return {"padding_config": {"dimensions": edges}}
        case "all-reduce" | "all-gather":
            return {"replica_groups": [{"replica_ids": range(tp)}], "dimensions": attrs.get("dimensions", [])}
        case "dot":
            return _dot(node)
        case "gather":
            return _gather(node)
        case "scatter":
            numbers = {
                "update_window_dims": range(1, len(node.shape)),
                "inserted_window_dims": [0],
                "scatter_dims_to_operand_dims": [0],
                "index_vector_dim": 1,
            }
            return {"scatter_dimension_numbers": numbers}
        case "custom-call":
            return _custom_call(node)
    return {}


def _dot(node: Node) -> dict[str, Any]:
    numbers = {
        f"{side}_{kind}_dimensions": node.attrs[kind][n]
        for kind in ("contracting", "batch")
        for n, side in enumerate(("lhs", "rhs"))
    }
    precision = schema.HIGHEST_PRECISION if node.operands[0].dtype == dtypes.float32 else 0
    return {"dot_dimension_numbers": numbers, "precision_config": {"operand_precision": [precision] * 2}}


def _gather(node: Node) -> dict[str, Any]:
    axis, (table, indices) = node.attrs["axis"], node.operands
    index_axes = len(indices.shape) - 1
    return {
        "gather_slice_sizes": [1 if n == axis else size for n, size in enumerate(table.shape)],
        "gather_dimension_numbers": {
            "offset_dims": [*range(axis), *range(axis + index_axes, len(node.shape))],
            "collapsed_slice_dims": [axis],
            "start_index_map": [axis],
            "index_vector_dim": index_axes,
        },
    }


def _custom_call(node: Node) -> dict[str, Any]:
    """Attributes: `target`; `config`, a string; `ffi`, for a typed call; `aliases`, result to operand."""
    attrs = node.attrs
    fields = {"custom_call_target": attrs["target"], "backend_config": attrs.get("config", "").encode()}
    if not attrs.get("ffi"):
        return fields | {"custom_call_api_version": 1}
    return fields | {
        "custom_call_api_version": schema.TYPED_FFI,
        "constrain_layout": True,
        "operand_shapes_with_layout": [shape_fields(operand.spec) for operand in node.operands],
        "output_operand_aliasing": [
            {"output_shape_index": [result] if isinstance(node.type, list) else [], "operand_index": operand}
            for result, operand in attrs.get("aliases", {}).items()
        ],
    }
