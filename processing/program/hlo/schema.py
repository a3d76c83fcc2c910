"""The HLO messages. Field numbers are those of `hlo.proto` and `xla_data.proto` in openxla/xla."""

from nnxprof.processing.base.protos import declare

_classes = declare(
    "hlo",
    {
        "Hlo": "Module module 1",
        "Wrapper": "bytes module 1",
        "Module": """string name 1, repeated Computation computations 3, int64 entry_id 6,
            Schedule schedule 7, FrameIndex frame_index 17, repeated bytes payloads 22""",
        "Computation": "string name 1, repeated bytes instructions 2, int64 id 5, int64 root_id 6",
        # Any number of instructions; see `read.Columns`. Opcodes, shapes and metadata repeat, so
        # they stay bytes and each is decoded once.
        "Columns": """repeated bytes name 1, repeated bytes opcode 2, repeated bytes shape 3,
            repeated bytes metadata 7, repeated int64 parameter_number 9,
            repeated int64 tuple_index 13, repeated int64 id 35, repeated int64 operand_ids 36,
            repeated int64 called_ids 38""",
        # Parts of one instruction, decoded only for the few whose attributes are asked for.
        "Outline": "Shape shape 3, Metadata metadata 7",
        "Details": """bytes literal 8, string fusion_kind 11,
            repeated int64 dimensions 14, Window window 15,
            ConvolutionDimensions convolution 16, repeated Slice slices 17,
            repeated int64 dynamic_slice_sizes 20, Padding padding 21,
            string custom_call_target 28, DotDimensions dot 30, int32 fft_type 31,
            repeated int64 fft_length 32, repeated int64 slice_sizes 34, bytes backend_config 43,
            bool is_host_transfer 47, int64 channel_id 26,
            repeated Group replica_groups 49, repeated Pair pairs 52, Groups listed_groups 87,
            IotaGroups iota_groups 92, MeshGroups mesh_groups 93,
            int64 feature_group_count 50, int64 batch_group_count 58, string direction 63,
            Precision precision 51, int64 k 81, RaggedDotDimensions ragged_dot 90,
            bool unique_indices 69, Payload backend_payload 99""",
        "Precision": "repeated int32 operands 1, int32 algorithm 2",
        "Group": "repeated int64 ids 1",
        "Pair": "int64 source 1, int64 target 2",
        "Groups": "repeated Group groups 1",
        "IotaGroups": "int64 size 2, repeated int64 dims 3, repeated int32 order 4",
        "MeshGroups": "Mesh mesh 1, repeated AxisRef axes 2",
        "Mesh": "repeated MeshAxis axes 1, repeated int64 ids 2, Iota iota 3",
        "MeshAxis": "string name 1, int64 size 2",
        "Iota": "repeated int64 dims 1, repeated int64 order 2",
        "AxisRef": "int64 axis 1, SubAxis part 2",
        "SubAxis": "int64 before 1, int64 size 2",
        "Schedule": "repeated ScheduleEntry sequences 1",
        "ScheduleEntry": "int64 key 1, Sequence value 2",
        "Sequence": "repeated int64 ids 1",
        "FrameIndex": """repeated string files 1, repeated string functions 2,
            repeated Location locations 3, repeated Frame frames 4""",
        "Location": "int32 file 1, int32 function 2, int32 line 3",
        "Frame": "int32 location 1, int32 parent 2",
        # XLA may cut a name in the middle of a character, which a string field would refuse.
        "Metadata": """bytes op_name 2, bytes file 3, int32 line 4, string deduplicated_name 12,
            int32 frame 15""",
        "Shape": """int32 dtype 2, repeated int64 dims 3, repeated Shape elements 4,
            Layout layout 5""",
        "Layout": "repeated int64 minor_to_major 1, repeated Tile tiles 6, int64 memory_space 8",
        "Tile": "repeated int64 dims 1",
        "Literal": """repeated bool preds 2, repeated int32 s32s 4, repeated int64 s64s 5,
            repeated uint64 u32s 6, repeated uint64 u64s 7, bytes f32s 8, repeated double f64s 9,
            bytes f16s 11, bytes bf16s 13""",
        # A constant's elements as raw bytes, which are in the order of the array's layout.
        "Constant": "Elements literal 8",
        "Elements": "Shape shape 1, bytes pred 2, bytes f32 8, bytes f16 11, bytes bf16 13",
        "Window": "repeated WindowDimension dimensions 1",
        "WindowDimension": """int64 size 1, int64 stride 2, int64 low 3, int64 high 4,
            int64 rhs_dilation 5, int64 lhs_dilation 6""",
        "ConvolutionDimensions": """int64 kernel_input 3, int64 kernel_output 4,
            repeated int64 kernel_spatial 6, int64 input_batch 7, int64 input_feature 8,
            int64 output_batch 9, int64 output_feature 10, repeated int64 input_spatial 11,
            repeated int64 output_spatial 12""",
        "DotDimensions": """repeated int64 lhs_contracting_dims 1,
            repeated int64 rhs_contracting_dims 2, repeated int64 lhs_batch_dims 3,
            repeated int64 rhs_batch_dims 4""",
        "RaggedDotDimensions": "DotDimensions dot 1, repeated int64 rhs_group_dims 3",
        "Slice": "int64 start 1, int64 limit 2, int64 stride 3",
        "Padding": "repeated PaddingDimension dimensions 1",
        "PaddingDimension": "int64 low 1, int64 high 2, int64 interior 3",
        "Payload": "oneof bytes inline 1, oneof int64 id 2",
    },
)
HloMessage = _classes["Hlo"]
WrapperMessage = _classes["Wrapper"]
ColumnsMessage = _classes["Columns"]
OutlineMessage = _classes["Outline"]
ConstantMessage = _classes["Constant"]
DetailsMessage = _classes["Details"]
LiteralMessage = _classes["Literal"]
MetadataMessage = _classes["Metadata"]
ShapeMessage = _classes["Shape"]

TUPLE = 13
HOST_SPACE = 5
# By the numbers in `PrecisionConfig`, as a library call's backend config spells them.
PRECISIONS = dict(enumerate(("DEFAULT", "HIGH", "HIGHEST")))
ALGORITHMS = dict(
    enumerate(
        """UNSET ANY_F8_ANY_F8_F32 ANY_F8_ANY_F8_F32_FAST_ACCUM F16_F16_F16 F16_F16_F32
        BF16_BF16_BF16 BF16_BF16_F32 BF16_BF16_F32_X3 BF16_BF16_F32_X6 TF32_TF32_F32
        TF32_TF32_F32_X3 F32_F32_F32 F64_F64_F64 BF16_BF16_F32_X9""".split()  # noqa: SIM905
    )
)
# By `PrimitiveType`.
DTYPES = dict(
    enumerate(
        """invalid pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 tuple opaque c64 bf16 token c128
        f8e5m2 f8e4m3fn s4 u4 f8e4m3b11fnuz f8e5m2fnuz f8e4m3fnuz s2 u2 f8e4m3 f8e3m4 s1 u1
        f4e2m1fn f8e8m0fnu buffer f6e3m2fn f6e2m3fn""".split()  # noqa: SIM905
    )
)
