"""The long-stable part of XLA's hlo.proto and xla_data.proto.

With a schema of our own, the bytes do not depend on jaxlib's version and the older XLA in Neuron's tools
reads them. Enums are declared as integers, and a map as its entries: the wire format is the same.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from nxgraph.graph import dtypes

# Each field is "type name number"; [] marks a repeated one.
_MESSAGES = {
    "Module": """string name 1, string entry_computation_name 2, Computation[] computations 3,
        ProgramShape host_program_shape 4, int64 entry_computation_id 6, Aliases input_output_alias 8""",
    "Aliases": "Alias[] entries 1",
    "Alias": "int64[] output_shape_index 1, int64 parameter_number 2, int32 kind 4",
    "Computation": """string name 1, Instruction[] instructions 2, ProgramShape program_shape 4,
        int64 id 5, int64 root_id 6""",
    "Instruction": """string name 1, string opcode 2, Shape shape 3, Metadata metadata 7, Literal literal 8,
        int64 parameter_number 9, int64 tuple_index 13, int64[] dimensions 14, Slice[] slice_dimensions 17,
        Padding padding_config 21, string custom_call_target 28, DotNumbers dot_dimension_numbers 30,
        GatherNumbers gather_dimension_numbers 33, int64[] gather_slice_sizes 34, int64 id 35,
        int64[] operand_ids 36, int64[] called_computation_ids 38, bytes backend_config 43,
        ScatterNumbers scatter_dimension_numbers 48, ReplicaGroup[] replica_groups 49,
        Precision precision_config 51, bool constrain_layout 56, Shape[] operand_shapes_with_layout 57,
        string comparison_direction 63, Attributes frontend_attributes 68,
        OperandAlias[] output_operand_aliasing 74, int32 custom_call_api_version 77,
        int64 k 81, bool largest 85""",
    "Shape": """int32 element_type 2, int64[] dimensions 3, Shape[] tuple_shapes 4, Layout layout 5,
        bool[] is_dynamic_dimension 6""",
    "Layout": "int64[] minor_to_major 1",
    "ProgramShape": "Shape[] parameters 1, Shape result 2, string[] parameter_names 3",
    "Metadata": "string op_name 2, string source_file 3, int32 source_line 4",
    "Literal": """Shape shape 1, bool[] preds 2, bytes u8s 3, int32[] s32s 4, uint32[] u32s 6, float[] f32s 8,
        bytes f16s 11, bytes bf16s 13, bytes s8s 15, bytes u16s 16""",
    "Slice": "int64 start 1, int64 limit 2, int64 stride 3",
    "Padding": "Edges[] dimensions 1",
    "Edges": "int64 edge_padding_low 1, int64 edge_padding_high 2",
    "DotNumbers": """int64[] lhs_contracting_dimensions 1, int64[] rhs_contracting_dimensions 2,
        int64[] lhs_batch_dimensions 3, int64[] rhs_batch_dimensions 4""",
    "GatherNumbers": """int64[] offset_dims 1, int64[] collapsed_slice_dims 2, int64[] start_index_map 3,
        int64 index_vector_dim 4""",
    "ScatterNumbers": """int64[] update_window_dims 1, int64[] inserted_window_dims 2,
        int64[] scatter_dims_to_operand_dims 3, int64 index_vector_dim 4""",
    "ReplicaGroup": "int64[] replica_ids 1",
    "Precision": "int32[] operand_precision 1",
    "Attributes": "Attribute[] map 1",
    "Attribute": "string key 1, string value 2",
    "OperandAlias": "int64[] output_shape_index 1, int64 operand_index 2",
}

TUPLE = 13
MAY_ALIAS = 1  # must-alias fails on newer jaxlibs, and a buffer donor is copied silently
HIGHEST_PRECISION = 2  # or a GPU multiplies float32 in TF32
TYPED_FFI = 4

# XLA's number for each type, and the field of a literal that holds it.
ELEMENT_TYPES = {
    dtypes.bool_: (1, "preds"),
    dtypes.int8: (2, "s8s"),
    dtypes.int32: (4, "s32s"),
    dtypes.uint8: (6, "u8s"),
    dtypes.uint16: (7, "u16s"),
    dtypes.uint32: (8, "u32s"),
    dtypes.float16: (10, "f16s"),
    dtypes.float32: (11, "f32s"),
    dtypes.bfloat16: (16, "bf16s"),
}
FLOAT_TYPES = {ELEMENT_TYPES[dtype][0] for dtype in dtypes.FLOATS}


def _message_classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="nxgraph.proto", package="nxgraph", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for kind, name, number in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
            kind = kind.removesuffix("[]")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".nxgraph.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(f"nxgraph.{name}")) for name in names]


ModuleProto, ShapeProto = _message_classes("Module", "Shape")
